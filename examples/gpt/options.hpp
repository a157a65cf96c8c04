// The GPT example's command line.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "../common/flags.hpp"
#include "../common/recipe.hpp"
#include "model.hpp"

namespace gpt {

struct Options {
  std::vector<std::string> paths;
  int ranks = 2;
  std::int64_t steps = 2000;
  std::int64_t batch = 8;
  std::int64_t seed = 0;
  std::int64_t sample = 400;
  std::int64_t save_every = 200;
  std::string checkpoint;
  std::string metrics;
  bool muon = false;
  bool master_weights = false;
  bool recompute = false;
  Shape shape;
  examples::Recipe recipe{.lr = 2e-3};
};

/// Returns nothing if help was asked for.
inline std::optional<Options> parse_options(int argc, char** argv) {
  Options options;
  examples::Flags flags(
      "usage: gpt [FLAG]... [FILE | FOLDER]...\n\n"
      "Trains a byte-level GPT on the given text, by default lockstep's own source.\n"
      "Ctrl-C or SIGTERM saves a checkpoint and stops; the same command then goes on from there.");
  flags.operands(options.paths);
  flags.number("--ranks", options.ranks, 1, "processes to start, unless LOCKSTEP_RANKS or a launcher says");
  flags.number("--steps", options.steps, 1, "steps to train for");
  flags.number("--batch", options.batch, 1, "sequences in one rank's batch");
  flags.number("--layers", options.shape.layers, 1, "transformer blocks");
  flags.number("--width", options.shape.width, head_width, "the model's width, a multiple of 32");
  flags.number("--context", options.shape.context, 1, "bytes in a sequence");
  flags.number("--seed", options.seed, 0, "the seed of weights and batches");
  flags.number("--sample", options.sample, 0, "bytes to generate at the end");
  flags.string("--checkpoint", "DIR", options.checkpoint,
               "keep the checkpoint here; otherwise it lies in the build folder until the run ends");
  flags.number("--save-every", options.save_every, 1, "steps between checkpoints");
  flags.string("--metrics", "FILE", options.metrics, "log each step as JSON Lines");
  flags.toggle("--muon", options.muon, "update the blocks' matrices with Muon, at AdamW's rate");
  flags.toggle("--master-weights", options.master_weights, "hold the weights in bf16, and update 32-bit copies");
  flags.toggle("--recompute", options.recompute, "keep no activations of the blocks, and run them again in backward");
  options.recipe.add_to(flags);
  if (!flags.parse(argc, argv)) return std::nullopt;

  options.recipe.check();
  if (const std::string mix = options.recipe.mix(); options.master_weights && !mix.empty() && mix != " --sharded")
    examples::fail("this program has no trainer for --master-weights", mix, "; it combines that with --sharded only");
  if (options.shape.width % head_width != 0) examples::fail("--width must be a multiple of ", head_width);
  if (options.paths.empty()) options.paths = {GPT_DEFAULT_TEXT};
  return options;
}

}  // namespace gpt
