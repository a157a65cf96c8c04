// Trains with two optimizers that are written as a user would, sharded and not. `own_optimizers FOLDER` exports the
// weights at the start and after each run.
#include <lockstep/lockstep.hpp>

#include <filesystem>

#include "common/report.hpp"
#include "optimizers/prodigy.hpp"
#include "optimizers/schedule_free.hpp"

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;

ls::LossSum loss(nn::Sequential& net, const Tensor& x) {
  return {(net->forward(x) - x.prod(1, true)).square().sum(), x.size(0)};
}

template <class Optimizer, class... Policies>
void train(ls::World& world, const std::filesystem::path& path, const auto&... settings) {
  torch::manual_seed(0);
  nn::Sequential net(nn::Linear(3, 15), nn::Tanh(), nn::Linear(15, 1));
  net->to(torch::kFloat64);
  Optimizer optimizer(net->parameters(), settings...);
  ls::Trainer<nn::Sequential, Policies...> trainer(world, net, optimizer);
  if (world.rank() == 0) ls::export_weights(net, path.parent_path() / "start.pt");

  const Tensor rows = torch::arange(300, torch::kFloat64).square().sin().view({100, 3});
  Tensor own = rows.tensor_split(world.size())[world.rank()];
  const auto evaluate = [&] { return trainer.evaluate(std::array{own}, loss); };
  const auto result = trainer.fit([&] { return own; }, loss, {.evaluate = evaluate, .progress = false, .steps = 100});
  examples::say(world, path.stem().string(), ": loss ", std::setprecision(12), result.loss.template item<double>());
  trainer.with_offered_weights([&] {
    if (world.rank() == 0) ls::export_weights(net, path);
  });
}

int main(int argc, char** argv) {
  const auto body = [&](ls::World& world) {
    const std::filesystem::path folder = argc > 1 ? argv[1] : ".";
    const auto with_rate = [](double rate) { return torch::optim::AdamWOptions(rate).weight_decay(0.01); };
    train<ScheduleFreeAdamW>(world, folder / "schedule-free.pt", with_rate(0.05), /*warmup=*/10);
    train<ScheduleFreeAdamW, ls::Sharded>(world, folder / "schedule-free-sharded.pt", with_rate(0.05), /*warmup=*/10);
    train<Prodigy>(world, folder / "prodigy.pt", with_rate(1));
    train<Prodigy, ls::Sharded>(world, folder / "prodigy-sharded.pt", with_rate(1));
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
