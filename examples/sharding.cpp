// Sharded optimizer state follows a model that changes type after the trainer is built, and a layer that thaws.
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
namespace nn = torch::nn;

namespace {

std::int64_t state_bytes(const torch::optim::AdamW& optimizer) {
  std::int64_t bytes = 0;
  for (const auto& [key, state] : optimizer.state()) {
    const auto& adam = static_cast<const torch::optim::AdamWParamState&>(*state);
    bytes += static_cast<std::int64_t>(adam.exp_avg().nbytes() + adam.exp_avg_sq().nbytes());
  }
  return bytes;
}

void train(ls::World& world) {
  torch::manual_seed(world.rank());
  nn::Embedding table(3000, 16);
  nn::Sequential net(table, nn::Linear(16, 12));
  table->weight.requires_grad_(false);
  torch::optim::AdamW optimizer(net->parameters());
  ls::Trainer<nn::Sequential, ls::Sharded> trainer(world, net, optimizer);

  const auto step = [&](const char* after) {
    trainer.step(torch::randint(3000, {8}),
                 [](nn::Sequential& model, const torch::Tensor& x) { return model->forward(x).square().mean(); });
    trainer.verify();
    const auto bytes = world.gather(state_bytes(optimizer));
    if (world.rank() > 0) return;
    std::printf("%-22s", after);
    for (const std::int64_t theirs : bytes) std::printf(" %8ld", theirs);
    std::printf("\n");
  };
  if (world.rank() == 0) std::printf("bytes of state on each rank\n");
  step("the head alone:");
  net->to(torch::kFloat64);
  step("moved to float64:");
  table->weight.requires_grad_(true);
  step("the embedding thawed:");
}

}  // namespace

int main(int argc, char** argv) { return ls::launch(argc, argv, train, /*default_ranks=*/3); }
