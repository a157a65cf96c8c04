// Trains a byte-level GPT on text files, and survives being stopped.
#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>
#include <string>
#include <vector>

#include "../common/report.hpp"
#include "corpus.hpp"
#include "model.hpp"
#include "options.hpp"

namespace gpt { namespace {

namespace ls = lockstep;
using examples::fixed;
using examples::say;

// Agreeing to stop takes a collective, which local steps would otherwise not have.
constexpr std::int64_t steps_between_stop_checks = 16;

volatile std::sig_atomic_t stop_requested = 0;

void stop_on_signals() {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { stop_requested = 1; });
}

ls::LossSum next_byte_loss(Gpt& model, const torch::Tensor& batch) {
  const auto rows = batch.to(model->device(), torch::kLong);
  const auto logits = model(rows.slice(1, 0, -1)).flatten(0, 1).to(torch::kFloat32);
  const auto targets = rows.slice(1, 1).flatten();
  return {torch::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum), targets.numel()};
}

/// A model may put out any byte, and a terminal would act on some.
std::string printable(std::string bytes) {
  const auto is_control = [](unsigned char byte) { return std::iscntrl(byte) != 0 && byte != '\n' && byte != '\t'; };
  std::ranges::replace_if(bytes, is_control, '?');
  return bytes;
}

class Run {
 public:
  Run(ls::World& world, const Options& options, const Corpus& corpus, const std::string& command)
      : world_(world), options_(options), corpus_(corpus), model_(options.shape), checkpoint_(options.checkpoint) {
    model_->to(world.device(), options.master_weights ? torch::kBFloat16 : torch::kFloat32);
    if (options.recompute) model_->recompute_blocks();
    // Each command has a folder of its own, so it never meets the checkpoint of another.
    if (checkpoint_.empty()) {
      const auto job = examples::text(command, ' ', corpus.fingerprint(), ' ', world.size());
      checkpoint_ = fs::path(GPT_CHECKPOINTS) / examples::text(std::hex, fingerprint(job));
    }
  }

  /// Returns the exit status, which for a stopped run is that of SIGTERM, so that a scheduler starts it again.
  int operator()() {
    const examples::Recipe& recipe = options_.recipe;
    const std::vector<torch::Tensor> matrices =
        options_.muon ? model_->hidden_matrices() : std::vector<torch::Tensor>();
    std::vector<torch::Tensor> others = ls::parameters(model_);
    for (const torch::Tensor& matrix : matrices)
      std::erase_if(others, [&](const torch::Tensor& weight) { return weight.is_same(matrix); });
    torch::optim::AdamW adamw(others, recipe.adamw_options());
    ls::Muon muon(matrices, ls::MuonOptions(recipe.lr).adjust_lr_fn("match_rms_adamw"));
    const ls::Optimizers optimizers = options_.muon ? ls::optimizers(adamw, muon) : ls::optimizers(adamw);

    int status = 0;
    const auto run = [&](auto& trainer, auto& optimizer) {
      introduce(trainer.describe());
      if (const auto saved = trainer.resume(checkpoint_)) accept(*saved, trainer.steps());
      if (trainer.steps() < options_.steps && !train(trainer, optimizer)) {
        say(world_, "stopped at step ", trainer.steps(), "; run the same command to go on from ", checkpoint_);
        status = 128 + SIGTERM;
        return;
      }
      examples::with_final_weights(trainer, [&] {
        const auto held_out = corpus_.held_out_batches(options_.batch, world_.rank(), world_.size());
        conclude(trainer.evaluate(held_out, next_byte_loss));
      });
    };
    if (!options_.master_weights) {
      recipe.with_trainer(world_, model_, optimizers, options_.steps, run);
    } else if (recipe.sharded) {
      recipe.with_policies(world_, model_, optimizers, options_.steps, run, ls::MasterWeights{}, ls::Sharded{});
    } else {
      recipe.with_policies(world_, model_, optimizers, options_.steps, run, ls::MasterWeights{});
    }
    return status;
  }

 private:
  auto batches_from(std::int64_t step) const {
    const std::int64_t accumulate = options_.recipe.accumulate;
    return ranges::views::iota(step * accumulate, options_.steps * accumulate) |
           ranges::views::transform([this](std::int64_t index) {
             const auto place = examples::text(options_.seed, ' ', index * world_.size() + world_.rank());
             return corpus_.random_batch(options_.batch, fingerprint(place));
           });
  }

  /// Returns false if it was stopped before the last step.
  bool train(auto& trainer, torch::optim::Optimizer& optimizer) {
    const std::int64_t first = trainer.steps();
    const examples::Meter meter(world_);
    {
      ls::Progress progress(world_, options_.steps, "tokens");
      std::optional<ls::MetricsLog> log;
      if (!options_.metrics.empty()) log.emplace(world_, options_.metrics);
      if (log) log->rewind(first);

      for (auto&& window : trainer.windows(batches_from(first))) {
        const ls::StepResult result = trainer.step(window, next_byte_loss);
        const std::int64_t step = trainer.steps();
        progress.update(step, result, examples::current_rate(optimizer));
        if (log) log->write(step, result);

        const bool stop = step % steps_between_stop_checks == 0 && world_.any(stop_requested != 0);
        const bool keep = step == options_.steps && !options_.checkpoint.empty();
        if (stop || keep || step % options_.save_every == 0) trainer.save(checkpoint_, {{"text", text_id()}});
        if (stop) break;
      }
    }
    const std::int64_t batches = (trainer.steps() - first) * options_.recipe.accumulate * world_.size();
    meter.report(batches * options_.batch * options_.shape.context, "tokens");
    say(world_, trainer.timing().summary());
    return trainer.steps() == options_.steps;
  }

  std::int64_t text_id() const { return static_cast<std::int64_t>(corpus_.fingerprint()); }

  void introduce(const std::string& plan) const {
    std::int64_t parameters = 0;
    for (const torch::Tensor& weight : model_->parameters()) parameters += weight.numel();
    say(world_, "text: ", corpus_.training_bytes(), " bytes to train on, ", corpus_.held_out_bytes(), " held out");
    say(world_, "model: ", parameters, " parameters; ", examples::describe(world_), "\n\n", plan);
  }

  void accept(const ls::Values& saved, std::int64_t step) const {
    if (!saved.contains("text") || saved.at("text").toInt() != text_id()) {
      examples::fail("the checkpoint in ", checkpoint_, " was trained on other text; give --checkpoint a new folder");
    }
    say(world_, "resumed at step ", step, " of ", options_.steps, " from ", checkpoint_);
    if (step >= options_.steps) say(world_, "nothing is left to train; raise --steps to go on");
  }

  void conclude(const ls::StepResult& held_out) {
    if (world_.rank() != 0) return;
    if (options_.checkpoint.empty()) fs::remove_all(checkpoint_);
    const auto loss = held_out.loss.item<double>();
    if (!std::isfinite(loss)) examples::fail("training diverged: the held-out loss is ", loss, "; try a lower --lr");
    say(world_, "held-out loss: ", fixed(loss, 4),
        " nats a byte; byte-frequency baseline: ", fixed(corpus_.baseline_loss(), 4));
    if (options_.sample > 0) {
      say(world_, "\nsample:\n", printable(model_->sample(corpus_.prompt(), options_.sample, /*temperature=*/0.7)));
    }
  }

  ls::World& world_;
  const Options& options_;
  const Corpus& corpus_;
  Gpt model_;
  fs::path checkpoint_;
};

}}  // namespace gpt

int main(int argc, char** argv) {
  return examples::report_errors("gpt", [&] {
    const auto options = gpt::parse_options(argc, argv);
    if (!options) return 0;
    // Read before the launch, so that bad input is reported once and not by every rank.
    const gpt::Corpus corpus(gpt::read_text(options->paths), options->shape.context);
    std::string command;
    for (int i = 1; i < argc; ++i) command += examples::text(argv[i], '\n');

    const auto body = [&](lockstep::World& world) {
      gpt::stop_on_signals();
      torch::manual_seed(options->seed);
      return gpt::Run(world, *options, corpus, command)();
    };
    return lockstep::launch(argc, argv, body, options->ranks);
  });
}
