// A policy of one's own: it vetoes an update whose gradient is far larger than the recent ones.
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
using torch::nn::Linear;

struct SkipSpikes {
  static constexpr ls::Hooks hooks{.before_update = true, .save = true, .load = true};
  double factor = 10;
  double usual = 0;

  bool before_update(const ls::Step& step) {
    double squares = 0;
    for (const auto& [name, gradient] : step.gradients()) squares += gradient.square().sum().item<double>();
    const double norm = std::sqrt(squares);
    if (usual > 0 && norm > factor * usual) return false;
    usual = usual > 0 ? 0.9 * usual + 0.1 * norm : norm;
    return true;
  }

  ls::Values save(const ls::Step&) const { return {{"usual", usual}}; }
  void load(const ls::Step&, const ls::Values& values) { usual = values.at("usual").toDouble(); }
};

template <class Policy>
void train(ls::World& world, const char* name) {
  torch::manual_seed(world.rank());
  Linear net(4, 1);
  torch::optim::SGD optimizer(net->parameters(), 0.05);
  ls::Trainer<Linear, Policy> trainer(world, net, optimizer);

  const auto loss = [](Linear& model, const torch::Tensor& x) { return torch::mse_loss(model(x), x.sum(1, true)); };
  int skipped = 0;
  ls::StepResult result;
  while (trainer.steps() < 40) {
    const bool corrupt = trainer.steps() == 30 && world.rank() == world.size() - 1;
    result = trainer.step(torch::randn({32, 4}) * (corrupt ? 1000 : 1), loss);
    skipped += result.skipped ? 1 : 0;
  }
  if (world.rank() == 0) std::printf("%-10s  skipped %d  final loss %.4g\n", name, skipped, result.loss.item<double>());
}

int main(int argc, char** argv) {
  const auto body = [](ls::World& world) {
    train<ls::None>(world, "plain");
    train<SkipSpikes>(world, "SkipSpikes");
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
