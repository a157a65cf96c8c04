// A GAN: two trainers share two models, and each freezes the other's.
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;

namespace {

void train(ls::World& world) {
  torch::manual_seed(world.rank());
  nn::Linear generator(1, 1);
  nn::Sequential critic(nn::Linear(1, 32), nn::Tanh(), nn::Linear(32, 1));
  const auto options = torch::optim::AdamOptions(1e-2).betas({0.5, 0.9});
  torch::optim::Adam generator_optimizer(generator->parameters(), options),
      critic_optimizer(critic->parameters(), options);

  constexpr int steps = 1000;
  const ls::Schedule decay{ls::linear(steps)};
  ls::Trainer<ls::Wrapped<nn::Linear, ls::Frozen<nn::Sequential>>, ls::Schedule> forger(world, {generator, critic},
                                                                                        generator_optimizer, decay);
  ls::Trainer<ls::Wrapped<ls::Frozen<nn::Linear>, nn::Sequential>, ls::Schedule> judge(world, {generator, critic},
                                                                                       critic_optimizer, decay);

  const auto judge_loss = [](nn::Linear& g, nn::Sequential& d, const Tensor& real) {
    return (torch::softplus(-d->forward(real)) + torch::softplus(d->forward(g(torch::randn_like(real))))).mean();
  };
  const auto forger_loss = [](nn::Linear& g, nn::Sequential& d, const Tensor& noise) {
    return torch::softplus(-d->forward(g(noise))).mean();
  };
  for (int step = 0; step < steps; ++step) {
    judge.step(2 + 0.5 * torch::randn({128, 1}), judge_loss);
    forger.step(torch::randn({128, 1}), forger_loss);
  }
  forger.verify();
  judge.verify();

  if (world.rank() > 0) return;
  std::printf("real:      mean 2.00, deviation 0.50\n");
  std::printf("generated: mean %.2f, deviation %.2f\n", generator->bias.item<double>(),
              generator->weight.abs().item<double>());
}

}  // namespace

int main(int argc, char** argv) { return ls::launch(argc, argv, train, /*default_ranks=*/2); }
