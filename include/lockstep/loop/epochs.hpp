// The usual job: epochs, with evaluation, checkpoints and a progress bar.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "lockstep/data/sampler.hpp"
#include "lockstep/loop/metrics_log.hpp"
#include "lockstep/loop/progress.hpp"
#include "lockstep/loop/windows.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct FitOptions {
  std::int64_t epochs = 1;
  std::string checkpoint = {};                // A folder to resume from, and to save to after each epoch.
  std::int64_t save_every = 0;                // Also save after every so many steps.
  std::function<StepResult()> evaluate = {};  // Called on every rank after each epoch.
  std::string log = {};                       // A file for JSON Lines.
  bool progress = true;
};

namespace detail {

/// What an epochs' run shows and logs.
class Reporter {
 public:
  [[gnu::cold]] Reporter(Runner& runner, const Sampler& sampler, const FitOptions& options)
      : runner_(runner), epochs_(options.epochs) {
    if (!options.log.empty()) log_.emplace(runner.world(), options.log);
    if (!options.progress) return;
    // Rank 0, which prints, has the most batches.
    const auto steps_in = [&](std::int64_t batches) {
      return (batches + runner.window_size() - 1) / runner.window_size();
    };
    const std::int64_t whole = Sampler(runner.world(), sampler.samples(), sampler.options()).batches_left();
    const std::int64_t later = options.epochs - sampler.position().epoch - 1;
    progress_.emplace(runner.world(), runner.steps() + steps_in(sampler.batches_left()) + later * steps_in(whole));
  }

  /// A mean loss counts 1 for a whole batch, so throughput goes by the sampler.
  void step(StepResult result, std::int64_t samples) {
    const auto rate = runner_.learning_rate();
    if (log_)
      log_->write(runner_.steps(), result, "train",
                  rate ? std::map<std::string, double>{{"lr", *rate}} : std::map<std::string, double>{});
    result.count = static_cast<double>(samples);
    result.ranks = runner_.world().size();
    if (progress_) progress_->update(runner_.steps(), result, rate);
  }

  [[gnu::cold]] void evaluation(std::int64_t epoch, const StepResult& result) {
    if (log_) log_->write(runner_.steps(), result, "evaluate");
    if (progress_) progress_->print(text({"epoch ", epoch + 1, "/", epochs_, ": ", scores_in_words(result)}));
  }

 private:
  Runner& runner_;
  std::int64_t epochs_;
  std::optional<Progress> progress_;
  std::optional<MetricsLog> log_;
};

[[gnu::cold]] inline Position saved_position(const Values& extra, const std::string& folder) {
  if (!extra.contains("epoch") || !extra.contains("sample") || !extra.at("epoch").isInt() ||
      !extra.at("sample").isInt()) {
    fail({"the checkpoint in ", folder, " was not written by fit(), and has no position in the data"});
  }
  return {extra.at("epoch").toInt(), extra.at("sample").toInt()};
}

/// Returns the last evaluation, or else the last step's result.
StepResult fit_epochs(auto& trainer, Runner& runner, Sampler& sampler, auto& data, auto& loss,
                      const FitOptions& options) {
  if (options.epochs < 0 || options.save_every < 0) fail({"fit()'s epochs and save_every cannot be negative"});
  if (options.save_every > 0 && options.checkpoint.empty()) fail({"fit()'s save_every needs a checkpoint folder"});
  const auto save = [&](Position position) {
    if (!options.checkpoint.empty())
      trainer.save(options.checkpoint, {{"epoch", position.epoch}, {"sample", position.sample}});
  };
  if (const auto extra = options.checkpoint.empty() ? std::nullopt : trainer.resume(options.checkpoint)) {
    sampler.seek(saved_position(*extra, options.checkpoint));
  }

  Reporter reporter(runner, sampler, options);
  StepResult result;
  if (sampler.position().epoch >= options.epochs && options.evaluate) {
    result = options.evaluate();
    reporter.evaluation(options.epochs - 1, result);
  }
  for (Position start = sampler.position(); start.epoch < options.epochs; start = {start.epoch + 1, 0}) {
    sampler.seek(start);
    const std::int64_t count = sampler.batches_left();
    std::int64_t batches = 0;
    for (auto&& window : Windows<decltype(pass_over(sampler, data))>(runner, pass_over(sampler, data), count)) {
      if (sampler.position() == start)
        fail({"fit()'s data does not draw from its sampler; build the loader or the batches with it"});
      const Position before = sampler.position_after(batches);
      const Position after = sampler.position_after(batches += runner.window_size());
      result = trainer.step(window, loss);
      reporter.step(result, after.sample - before.sample);
      if (options.save_every > 0 && runner.steps() % options.save_every == 0) save(after);
    }
    trainer.synchronize();
    if (options.evaluate) reporter.evaluation(start.epoch, result = options.evaluate());
    save({start.epoch + 1, 0});
  }
  return result;
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
