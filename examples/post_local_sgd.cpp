// Post-local SGD on four ranks in two groups: what each step sends, and how far each rank is from rank 0.
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
using torch::nn::Linear;

int main(int argc, char** argv) {
  const auto body = [](ls::World& world) {
    torch::manual_seed(world.rank());
    Linear net(64, 64);
    torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
    using Sync = ls::PostLocalSGD</*period=*/4, /*warmup=*/2>;
    ls::Trainer<Linear, Sync> trainer(world, net, optimizer, Sync{.group_size = 2});

    if (world.rank() == 0) std::printf("step  sharing  averaged  bytes  distance from rank 0\n");
    while (trainer.steps() < 11) {
      const auto before = world.traffic().bytes;
      const auto result = trainer.step(
          torch::randn({8, 64}), [](Linear& model, const torch::Tensor& x) { return torch::mse_loss(model(x), x); });
      const auto bytes = world.traffic().bytes - before;

      const auto weights = world.gather(net->weight);
      if (world.rank() > 0) continue;
      std::printf("%4ld  %7d  %8s  %5ld ", trainer.steps(), result.ranks, result.averaged ? "yes" : "no", bytes);
      for (const torch::Tensor& theirs : weights) std::printf(" %.4f", (theirs - weights[0]).norm().item<double>());
      std::printf("\n");
    }
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/4);
}
