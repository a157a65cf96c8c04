// Gaussian splatting, whose model grows and shrinks as it trains. `splatting [FOLDER [STEPS]]` writes
// FOLDER/learnt.ppm.
#include <lockstep/lockstep.hpp>

#include <filesystem>
#include <fstream>

#include "../common/report.hpp"
#include "splats.hpp"

namespace ls = lockstep;
using torch::Tensor;
constexpr std::int64_t side = 64;

/// A sun over waves.
Tensor picture_at(const Tensor& points) {
  const Tensor y = points.select(1, 0), x = points.select(1, 1);
  const Tensor sun = torch::hypot(x - 0.65, y - 0.3) < 0.16, sea = y > 0.65 + 0.05 * torch::sin(14 * x);
  const Tensor sky = torch::stack({0.3 + y, 0.5 + 0.2 * y, 0.9 - 0.6 * y}, 1);
  return torch::where(sea.unsqueeze(1), torch::tensor({0.05, 0.2, 0.45}),
                      torch::where(sun.unsqueeze(1), torch::tensor({1.0, 0.9, 0.3}), sky));
}

void write_ppm(const Tensor& pixels, const std::filesystem::path& path) {
  const Tensor bytes = (255 * pixels.clamp(0, 1)).round().to(torch::kByte);
  std::ofstream file(path, std::ios::binary);
  file << "P6 " << side << ' ' << side << " 255\n";
  if (!file.write(static_cast<const char*>(bytes.data_ptr()), bytes.numel()).flush())
    examples::fail("cannot write ", path.string());
}

int main(int argc, char** argv) {
  const auto body = [&](ls::World& world) {
    const std::filesystem::path folder = argc > 1 ? argv[1] : "splatting-run";
    const Tensor line = torch::linspace(0, 1, side), points = torch::cartesian_prod({line, line});
    const Tensor picture = picture_at(points);
    ls::seed(world, 0);
    Splats splats(SplatsImpl::at(torch::rand({32, 2}), torch::rand({32, 3})));
    torch::optim::Adam adam(splats->parameters(), 0.02);
    ls::Trainer<Splats, ls::Sharded, ls::Ema> trainer(world, splats, adam, ls::Ema{.decay = 0.95});

    ls::Sampler order(world, side * side, {.batch_size = 256});
    const auto render = [&] {
      return trainer.predict(order, points, [](Splats& model, const auto& batch) { return model(batch[0]); });
    };
    const auto densify_and_prune = [&](const ls::FitStep& step) {
      if (step.steps() % 50 != 0 || step.steps() > 400) return;
      const Tensor missing = picture - render(), worst = torch::multinomial(missing.square().sum(1), 16);
      const std::vector<Tensor> added = SplatsImpl::at(points.index({worst}), missing.index({worst}) / 2);
      const Tensor keep = splats->masses() > 1e-4;
      for (std::size_t i = 0; i < added.size(); ++i) trainer.edit_rows(splats->parameters()[i], keep, added[i]);
      examples::say(world, "step ", step.steps(), ": pruned ", (~keep).sum().item(), ", now ", splats->angles.numel());
    };
    const auto loss = [](Splats& model, const std::array<Tensor, 2>& b) { return torch::mse_loss(model(b[0]), b[1]); };
    trainer.fit(order, std::array{points, picture}, loss,
                {.checkpoint = folder,
                 .save_every = 100,
                 .steps = argc > 2 ? std::stoll(argv[2]) : 600,
                 .on_step = densify_and_prune});

    const auto averages = trainer.policy<ls::Ema>().swap_in();
    const Tensor learnt = render();
    examples::say(world, "PSNR ", examples::fixed(-10 * torch::mse_loss(learnt, picture).log10().item<double>(), 2));
    if (world.rank() == 0) write_ppm(learnt, folder / "learnt.ppm");
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
