// What a run shows and logs.
#pragma once

#include <optional>

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/loop/log_file.hpp"
#include "lockstep/loop/metrics_log.hpp"
#include "lockstep/loop/progress.hpp"
#include "lockstep/loop/scores.hpp"
#include "lockstep/loop/tensorboard.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Reporter {
 public:
  Reporter(Runner& runner, const FitOptions& options, const char* unit)
      : runner_(runner), options_(options), unit_(unit) {}

  /// For rank 0. What an earlier start logged beyond `mark` will be logged again, and is dropped.
  void open(LogMark mark) {
    if (!options_.log.empty()) {
      rewind_log(options_.log, mark);
      log_.emplace(runner_.world(), options_.log);
    }
    if (options_.tensorboard.empty()) return;
    train_events_.emplace(runner_.world(), options_.tensorboard + "/train", mark.steps);
    const std::int64_t evaluated_up_to = mark.evaluated ? mark.steps : mark.steps - 1;
    if (options_.evaluate)
      evaluation_events_.emplace(runner_.world(), options_.tensorboard + "/evaluate", evaluated_up_to);
  }

  /// Starts the bar, given the batches that are left in the pass of `epoch`, and those in each later one.
  void plan(std::int64_t batches, std::int64_t later_batches, std::int64_t epoch) {
    if (!options_.progress || progress_) return;
    const auto steps_in = [&](std::int64_t count) {
      return static_cast<double>(divide_up(count, runner_.window_size()));
    };
    const double last = static_cast<double>(runner_.steps()) + steps_in(batches) +
                        static_cast<double>(options_.epochs - epoch - 1) * steps_in(later_batches);
    const std::int64_t by_epochs = batches > 0 && last < 1e15 ? static_cast<std::int64_t>(last) : 0;
    progress_.emplace(runner_.world(), options_.steps > 0 ? options_.steps : by_epochs, unit_);
  }

  /// A mean loss counts 1 for a whole batch, so throughput goes by the sampler.
  void step(StepResult result, std::int64_t samples, std::optional<double> rate) {
    std::map<std::string, double> more;
    if (rate) more["lr"] = *rate;
    write([&] {
      if (log_) log_->write(runner_.steps(), result, "train", more);
      if (train_events_) train_events_->write(runner_.steps(), result, more);
    });
    result.count = static_cast<double>(samples);
    result.ranks = runner_.world().size();
    if (progress_) progress_->update(runner_.steps(), result, rate);
  }

  void evaluation(const StepResult& result, Position position) {
    write([&] {
      if (log_) log_->write(runner_.steps(), result, "evaluate");
      if (evaluation_events_) evaluation_events_->write(runner_.steps(), result);
    });
    if (!options_.progress || runner_.world().rank() != 0) return;
    const bool by_epochs = options_.steps == 0 && options_.evaluate_every == 0;
    const std::string when = by_epochs
                                 ? text({"epoch ", std::min(position.epoch, options_.epochs), "/", options_.epochs})
                                 : text({"evaluation at step ", runner_.steps()});
    print(text({when, ": ", scores_in_words(result)}));
  }

  void print(const std::string& line) {
    if (!options_.progress) return;
    if (progress_) return progress_->print(line);
    Progress(runner_.world()).print(line);
  }

  void finish() { progress_.reset(); }

  bool has_failed() const { return !failure_.empty(); }

  void throw_failure() const {
    if (has_failed()) fail({failure_, ". The run has been saved at step ", runner_.steps()});
  }

 private:
  /// A run with a folder saves before it reports a log that cannot be written.
  void write(c10::function_ref<void()> to_logs) {
    try {
      if (!has_failed()) to_logs();
    } catch (const Error&) {
      if (options_.checkpoint.empty()) throw;
      failure_ = current_cause();
    }
  }

  Runner& runner_;
  const FitOptions& options_;
  const char* unit_;
  std::string failure_;
  std::optional<Progress> progress_;
  std::optional<MetricsLog> log_;
  std::optional<TensorBoardLog> train_events_;
  std::optional<TensorBoardLog> evaluation_events_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
