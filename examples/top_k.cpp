// Trains with top-k compression and error feedback, beside the exact gradient.
#include "policies/top_k.hpp"

#include <cstdio>

namespace ls = lockstep;
using torch::nn::Linear;

template <class Policy>
void train(ls::World& world, const char* name, const Policy& policy) {
  ls::seed(world, 0);
  Linear net(256, 4);
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  ls::Trainer<Linear, Policy> trainer(world, net, optimizer, policy);

  const auto loss = [](Linear& model, const torch::Tensor& x) { return torch::mse_loss(model(x), x.slice(1, 0, 4)); };
  const std::int64_t before = world.traffic().bytes;
  ls::StepResult result;
  while (trainer.steps() < 200) result = trainer.step(torch::randn({64, 256}), loss);
  const long long bytes = (world.traffic().bytes - before) / trainer.steps();
  if (world.rank() == 0)
    std::printf("%-5s  %lld bytes a step  final loss %.6f\n", name, bytes, result.loss.item<double>());
}

int main(int argc, char** argv) {
  const auto body = [](ls::World& world) {
    train(world, "exact", ls::SyncEvery{});
    train(world, "TopK", TopK{.density = 0.03});
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
