// Under SAM each rank's first sweep has its own gradient, and the second sweep's is shared. GlobalSAM shares both.
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
using torch::nn::Linear;

namespace {

double spread(ls::World& world, const torch::Tensor& tensor) {
  const auto all = world.gather(tensor);
  return (torch::stack(all) - all[0]).abs().max().item<double>();
}

template <class Policy>
void show(ls::World& world, const char* name) {
  torch::manual_seed(world.rank());
  Linear net(torch::nn::LinearOptions(256, 256).bias(false));
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  ls::Trainer<Linear, Policy> trainer(world, net, optimizer, Policy{.rho = 1});

  // The second sweep runs at the weights plus the first sweep's gradient, scaled to length rho.
  const torch::Tensor start = net->weight.detach().clone();
  torch::Tensor first_gradient;
  const auto before = world.traffic().bytes;
  trainer.step(torch::randn({8, 256}), [&](Linear& model, const torch::Tensor& x) {
    first_gradient = model->weight.detach() - start;
    return model(x).square().mean();
  });
  const double sent = static_cast<double>(world.traffic().bytes - before) / static_cast<double>(start.nbytes());

  const double first = spread(world, first_gradient), second = spread(world, net->weight.grad());
  if (world.rank() == 0)
    std::printf("%-9s  first differs by %.4f  second by %.4f  sent %.1f gradients\n", name, first, second, sent);
}

}  // namespace

int main(int argc, char** argv) {
  const auto body = [](ls::World& world) {
    show<ls::SAM>(world, "SAM");
    show<ls::GlobalSAM>(world, "GlobalSAM");
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
