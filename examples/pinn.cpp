// A physics-informed network (Raissi et al., 2019) for u'' = -pi^2 sin(pi x) with u(-1) = u(1) = 0, trained with Adam
// and then LBFGS. The ranks divide the points, and get what one process would.
#include <lockstep/lockstep.hpp>

#include <numbers>

#include "common/report.hpp"

namespace ls = lockstep;
namespace nn = torch::nn;
using std::numbers::pi;
using torch::Tensor;

Tensor derivative(const Tensor& y, const Tensor& x) {
  return torch::autograd::grad({y.sum()}, {x}, {}, /*retain_graph=*/true, /*create_graph=*/true)[0];
}

ls::LossSum residual(nn::Sequential& net, const Tensor& points) {
  const Tensor x = points.detach().requires_grad_();
  const Tensor u = (1 - x.square()) * net->forward(x);
  return {(derivative(derivative(u, x), x) + pi * pi * torch::sin(pi * x)).square().sum(), x.size(0)};
}

int main(int argc, char** argv) {
  const auto body = [](ls::World& world) {
    ls::seed(world, 0);
    nn::Sequential net(nn::Linear(1, 16), nn::Tanh(), nn::Linear(16, 16), nn::Tanh(), nn::Linear(16, 1));
    net->to(torch::kFloat64);
    const auto own_of = [&](std::int64_t count) {
      return torch::linspace(-1, 1, count, torch::kFloat64).unsqueeze(1).tensor_split(world.size())[world.rank()];
    };
    Tensor points = own_of(64), held_out = own_of(301);

    const auto train = [&](const char* name, auto&& optimizer, std::int64_t steps) {
      ls::Trainer<nn::Sequential> trainer(world, net, optimizer);
      const auto evaluate = [&] { return trainer.evaluate(std::array{held_out}, residual, {.gradients = true}); };
      const ls::StepResult result =
          trainer.fit([&] { return points; }, residual, {.evaluate = evaluate, .progress = false, .steps = steps});
      examples::say(world, "residual after ", name, ": ", std::setprecision(12), result.loss.item<double>());
    };
    train("Adam", torch::optim::Adam(net->parameters(), 1e-3), 200);
    train("LBFGS", torch::optim::LBFGS(net->parameters(), torch::optim::LBFGSOptions().line_search_fn("strong_wolfe")),
          20);
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
