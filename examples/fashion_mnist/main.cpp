// Classifies Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research) under any sync policy.
#include <lockstep/lockstep.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "../common/recipe.hpp"
#include "../common/report.hpp"
#include "idx.hpp"
#include "model.hpp"

namespace fashion { namespace {

namespace ls = lockstep;
using examples::fixed;
using examples::say;

struct Options {
  std::string data = "/usr/share/datasets/fashion-mnist";
  int ranks = 2;
  std::int64_t epochs = 3;
  std::int64_t batch = 64;
  std::uint64_t seed = 0;
  examples::Recipe recipe;
};

/// Returns nothing if help was asked for.
std::optional<Options> parse_options(int argc, char** argv) {
  Options options;
  examples::Flags flags(
      "usage: fashion_mnist [FLAG]...\n\n"
      "Trains a two-convolution net on Zalando Research's Fashion-MNIST, and prints its test accuracy.");
  flags.string("--data", "DIR", options.data, "the four IDX files, gzipped or not");
  flags.number("--ranks", options.ranks, 1, "processes to start, unless LOCKSTEP_RANKS or a launcher says");
  flags.number("--epochs", options.epochs, 1, "passes over the training images");
  flags.number("--batch", options.batch, 1, "images in one rank's batch");
  flags.number("--seed", options.seed, 0, "the seed of weights and shuffling");
  options.recipe.add_to(flags);
  if (!flags.parse(argc, argv)) return std::nullopt;
  options.recipe.check();
  return options;
}

std::int64_t divide_up(std::int64_t total, std::int64_t part) { return (total + part - 1) / part; }

void run(ls::World& world, const Options& options, const Split& training, const Split& test) {
  torch::manual_seed(options.seed);
  Cnn cnn;
  cnn->to(world.device());

  const auto loss = [device = world.device()](Cnn& model, const std::array<torch::Tensor, 2>& batch) {
    const auto logits = model(batch[0].to(device) / 255.0);
    const auto labels = batch[1].to(device);
    const std::int64_t count = labels.size(0);
    return ls::LossSum{torch::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum),
                       count,
                       {{"accuracy", logits.argmax(1).eq(labels).sum(), count}}};
  };

  const std::int64_t images = training.labels.size(0);
  const std::int64_t steps =
      options.epochs * divide_up(images, options.batch * options.recipe.accumulate * world.size());
  ls::Sampler shuffled(world, images, {.batch_size = options.batch, .seed = options.seed});
  ls::Sampler in_order(world, test.labels.size(0), {.batch_size = options.batch, .shuffle = false});
  say(world, "data: ", images, " images to train on, ", test.labels.size(0), " to test; ", examples::describe(world));

  options.recipe.with_trainer(world, cnn, steps, [&](auto& trainer, auto& optimizer) {
    say(world, '\n', trainer.describe());
    const examples::Meter meter(world);
    {
      ls::Progress progress(world, steps, "images");
      for (std::int64_t epoch = 0; epoch < options.epochs; ++epoch) {
        for (auto&& window : trainer.windows(shuffled.batches(training.images, training.labels))) {
          const ls::StepResult result = trainer.step(window, loss);
          progress.update(trainer.steps(), result, examples::current_rate(optimizer));
        }
      }
    }
    examples::with_final_weights(trainer, [&] {
      meter.report(options.epochs * images, "images");
      const ls::StepResult result = trainer.evaluate(in_order.batches(test.images, test.labels), loss);
      say(world, "test loss: ", fixed(result.loss.item<double>(), 4));
      say(world, "test accuracy: ", fixed(result.metrics.at("accuracy").item<double>(), 4));
    });
  });
}

}}  // namespace fashion

int main(int argc, char** argv) {
  return examples::report_errors("fashion_mnist", [&] {
    const auto options = fashion::parse_options(argc, argv);
    if (!options) return 0;
    // Read before the launch, so that a bad file is reported once and not by every rank.
    const fashion::Split training = fashion::read_split(options->data, "train");
    const fashion::Split test = fashion::read_split(options->data, "t10k");
    const auto body = [&](lockstep::World& world) { fashion::run(world, *options, training, test); };
    return lockstep::launch(argc, argv, body, options->ranks);
  });
}
