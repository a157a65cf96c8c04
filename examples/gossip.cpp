// Trains with gossip averaging, and shows how far apart the ranks are before and after synchronize().
#include "policies/gossip.hpp"

#include <cstdio>

namespace ls = lockstep;
using torch::nn::Linear;

int main(int argc, char** argv) {
  const auto body = [](ls::World& world) {
    ls::seed(world, 0);
    Linear net(8, 1);
    torch::optim::SGD optimizer(net->parameters(), 0.05);
    ls::Trainer<Linear, Gossip> trainer(world, net, optimizer);

    const auto loss = [](Linear& model, const torch::Tensor& x) { return torch::mse_loss(model(x), x.sum(1, true)); };
    const auto report = [&](const char* when) {
      const double apart = torch::stack(world.gather(net->weight.detach())).std(0).max().item<double>();
      const auto held_out = trainer.evaluate(torch::randn({4, 32, 8}).unbind(), loss).loss.item<double>();
      if (world.rank() == 0) std::printf("%-12s  apart by %.6f  loss %.6f\n", when, apart, held_out);
    };
    trainer.fit(torch::randn({40, 32, 8}).unbind(), loss);
    report("gossiping");
    trainer.synchronize();
    report("synchronized");
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/4);
}
