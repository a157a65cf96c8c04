// A text encoder and a denoiser train together under accumulation, in the latent space of a frozen autoencoder, with an
// average of their weights. One guard covers all three models.
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;

namespace {

struct Batch {
  Tensor captions, images, noise, level;
};

/// A caption is one of ten words, and each word has its picture.
std::vector<Batch> make_batches(const Tensor& pictures, int count) {
  std::vector<Batch> batches;
  for (int i = 0; i < count; ++i) {
    const Tensor captions = torch::randint(10, {16});
    batches.push_back(
        {captions, pictures.index_select(0, captions), torch::randn({16, 4}), 0.3 + 0.7 * torch::rand({16, 1})});
  }
  return batches;
}

Tensor loss(nn::Embedding& text, nn::Sequential& denoiser, nn::Linear& autoencoder, const Batch& b) {
  const Tensor noisy = autoencoder(b.images) + b.level * b.noise;
  return torch::mse_loss(denoiser->forward(torch::cat({noisy, b.level, text(b.captions)}, 1)), b.noise);
}

void train(ls::World& world) {
  torch::manual_seed(0);  // As if every rank had loaded the same pretrained autoencoder.
  nn::Linear autoencoder(32, 4);
  const Tensor pictures = torch::randn({10, 32}), pretrained = autoencoder->weight.detach().clone();
  torch::manual_seed(1 + world.rank());
  nn::Embedding text(10, 8);
  nn::Sequential denoiser(nn::Linear(4 + 1 + 8, 64), nn::SiLU(), nn::Linear(64, 4));

  torch::optim::AdamW optimizer(ls::parameters(text, denoiser), 1e-2);
  ls::Trainer<ls::Wrapped<nn::Embedding, nn::Sequential, ls::Frozen<nn::Linear>>, ls::Accumulate<4>, ls::Ema> trainer(
      world, {text, denoiser, autoencoder}, optimizer, ls::Ema{.decay = 0.95});

  const auto held_out = make_batches(pictures, 20);
  const auto score = [&] { return trainer.evaluate(held_out, loss).loss.item<double>(); };
  const double before = score();
  trainer.fit(make_batches(pictures, 1200), loss);
  trainer.verify();
  const double after = score();
  const auto averages = trainer.policy<ls::Ema>().swap_in();
  const double averaged = score();

  if (world.rank() > 0) return;
  std::printf("held-out loss: %.4f before, %.4f after, %.4f with the average\n", before, after, averaged);
  const bool untouched = autoencoder->weight.equal(pretrained) && !autoencoder->weight.grad().defined();
  std::printf("both models are identical on all ranks; the autoencoder is %s\n", untouched ? "untouched" : "changed");
}

}  // namespace

int main(int argc, char** argv) { return ls::launch(argc, argv, train, /*default_ranks=*/2); }
