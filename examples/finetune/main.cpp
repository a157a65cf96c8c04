// Fine-tunes a language model from Hugging Face, in a folder that lockstep-prepare has filled.
#include <lockstep/lockstep.hpp>

#include <filesystem>
#include <regex>
#include <string>
#include <vector>

#include "../common/report.hpp"

namespace {

namespace fs = std::filesystem;
namespace ls = lockstep;

struct Options {
  fs::path job, output;
  std::int64_t epochs = 3, steps = 0, evaluate_every = 0;
  std::int64_t tokens = 1024, rows = 0, pack = 0, accumulate = 1, seed = 0;
  double rate = 0;
  bool in_order = false;
};

/// The model returns the summed loss of the tokens at `places`, and computes no logits for the others.
ls::LossSum loss(ls::Exported& model, const ls::Rows& batch, torch::Device device) {
  const auto moved = [&](const torch::Tensor& tensor) { return tensor.to(device, tensor.scalar_type(), true); };
  const torch::Tensor total = model(moved(batch["input_ids"]), moved(batch.positions("input_ids")),
                                    moved(batch["targets"]), moved(batch.places("targets")));
  const std::int64_t room = batch["input_ids"].numel();
  return {total, batch.count("targets"), {{"padding", room - batch.count("input_ids"), room}}};
}

ls::Dataset open(const fs::path& path) { return ls::Dataset(path, {.pad = {{"input_ids", 0}, {"targets", -100}}}); }

ls::Sampler sampler_for(ls::World& world, const ls::Dataset& data, const Options& options) {
  return {world,
          data,
          {.batch_size = std::max<std::int64_t>(options.rows, 1),
           .seed = static_cast<std::uint64_t>(options.seed),
           .shuffle = !options.in_order},
          {.group = !options.in_order, .tokens = options.rows > 0 ? 0 : options.tokens, .pack = options.pack}};
}

/// Adds the weights to the tokenizer and the settings, under the names that transformers or peft looks for.
void write_result(const ls::Exported& model, const Options& options, bool lora) {
  fs::copy(options.job / "pretrained", options.output,
           fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  if (!lora) return ls::export_weights(model, options.output / "model.safetensors");
  const auto as_in_peft = [adapter = std::regex(R"(\.default\.)")](const std::string& name) {
    return "base_model.model." + std::regex_replace(name, adapter, ".");
  };
  ls::export_weights(model, options.output / "adapter_model.safetensors",
                     {.trainable_only = true, .rename = as_in_peft});
}

void finetune(ls::World& world, const Options& options) {
  const ls::Dataset train = open(options.job / "train.safetensors"), held_out = open(options.job / "eval.safetensors");
  ls::Sampler order = sampler_for(world, train, options), evaluation_order = sampler_for(world, held_out, options);
  const std::int64_t epoch = (world.broadcast(order.batches_left()) - 1) / options.accumulate + 1;
  const std::int64_t steps = options.steps > 0 ? options.steps : options.epochs * epoch;

  ls::seed(world, options.seed);
  ls::Exported model(options.job / "model.lockstep", world.device());
  const bool lora = fs::exists(options.job / "pretrained/adapter_config.json");
  const double usual_rate = lora ? 2e-4 : 2e-5;
  torch::optim::AdamW adamw(model->parameters(),
                            torch::optim::AdamWOptions(options.rate > 0 ? options.rate : usual_rate).weight_decay(0));
  using Accumulate = ls::Accumulate<ls::dynamic>;
  ls::Trainer<ls::Exported, Accumulate, ls::Sharded, ls::ClipNorm, ls::Schedule> trainer(
      world, model, adamw, Accumulate{options.accumulate}, ls::ClipNorm{.max_norm = 1},
      ls::Schedule{ls::linear(steps)});

  const auto on_device = [&](ls::Exported& net, const ls::Rows& batch) { return loss(net, batch, world.device()); };
  examples::say(world, "training for ", steps, " steps, of which ", epoch, " make an epoch, with ",
                examples::describe(world));
  trainer.fit(order, train, on_device,
              {.checkpoint = options.output / "checkpoint",
               .evaluate = [&] { return trainer.evaluate(evaluation_order.batches(held_out), on_device); },
               .log = options.output / "log.jsonl",
               .steps = steps,
               .evaluate_every = options.evaluate_every > 0 ? options.evaluate_every : epoch});
  if (world.rank() == 0) write_result(model, options, lora);
  examples::say(world, "from_pretrained loads the result from ", options.output.string());
}

}  // namespace

int main(int argc, char** argv) {
  return examples::report_errors("finetune", [&] {
    Options options;
    std::vector<std::string> folders;
    examples::Flags flags(
        "usage: finetune JOB OUTPUT [FLAG]...\n\n"
        "Trains what lockstep-prepare has put in JOB. If it is stopped, the same command goes on.");
    flags.operands(folders);
    flags.number("--epochs", options.epochs, 1, "passes over the data");
    flags.number("--steps", options.steps, 0, "if given, in place of the epochs");
    flags.number("--lr", options.rate, 0, "AdamW's rate, which falls to 0; 0 means 2e-5, or 2e-4 with LoRA");
    flags.number("--tokens", options.tokens, 1, "the most in one rank's batch, padding included");
    flags.number("--rows", options.rows, 0, "if given, the sequences in one rank's batch, in place of --tokens");
    flags.number("--pack", options.pack, 0, "if given, pack the rows into sequences of this length");
    flags.number("--accumulate", options.accumulate, 1, "batches in one rank's step");
    flags.number("--evaluate-every", options.evaluate_every, 0, "steps between evaluations; 0 means an epoch");
    flags.number("--seed", options.seed, 0, "of the order and the dropout");
    flags.toggle("--in-order", options.in_order, "neither shuffle the rows nor group them by length");
    if (!flags.parse(argc, argv)) return 0;
    if (folders.size() != 2) examples::fail("give the folder of lockstep-prepare and one for the result; see --help");
    options.job = folders[0];
    options.output = folders[1];
    return ls::launch(argc, argv, [&](ls::World& world) { finetune(world, options); }, /*default_ranks=*/2);
  });
}
