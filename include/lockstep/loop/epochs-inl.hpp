// The order of events in a run. After a step come the log, an evaluation, the callback and a save, in that order, so a
// checkpoint holds all that belongs to its step. Every decision rests on the step number or on agreed values.
#pragma once

#include <bit>

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/epochs.hpp"
#include "lockstep/loop/fit_checks.hpp"
#include "lockstep/loop/fit_folder.hpp"
#include "lockstep/loop/fit_state.hpp"
#include "lockstep/loop/reporter.hpp"
#include "lockstep/loop/stop_signals.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class FitLoop final : PassListener {
 public:
  FitLoop(Runner& runner, Checkpointer& checkpointer, Sampler& sampler, const FitOptions& options,
          const FitCalls& calls)
      : runner_(runner),
        checkpointer_(checkpointer),
        sampler_(sampler),
        options_(options),
        calls_(calls),
        signals_(options.save_on_signal),
        folder_(runner, options),
        reporter_(runner, options) {}

  StepResult run() {
    start();
    if (finished()) {
      revisit_finished_run();
    } else {
      while (!finished() && !stopping()) run_pass();
    }
    if (options_.save.background) checkpointer_.wait_for_save();
    folder_.prune(/*in_background=*/false);
    if (listens()) ask_for_requests("the end of fit()");
    move_sampler();
    state_of(sampler_).fit_result = state_.result;
    if (out_of_patience()) {
      reporter_.print(text({"stopped early at step ", runner_.steps(), ": ", printable(options_.monitor),
                            " has not improved in ", state_.evaluations_since_best, " evaluations"}));
    }
    reporter_.finish();
    if ((agreed_ & signal_request) != 0) end_on_signal();
    return state_.result;
  }

 private:
  void start() {
    runner_.enter("trainer.fit()");
    check_fit_options(runner_, options_, sampler_);
    const bool portable = check_samplers_for_fit(runner_, sampler_);
    state_.position = sampler_.position();
    state_.result = state_of(sampler_).fit_result;
    state_.order = pack_strings(order_facts(state_of(sampler_)));
    state_.bound_to_ranks = portable ? 0 : runner_.world().size();
    state_.goal = text({options_.maximize ? "max " : "min ", options_.monitor});

    std::optional<Values> extra;
    if (!options_.checkpoint.empty()) {
      const std::string newest = folder_.open();
      extra = checkpointer_.resume(newest);
      if (extra) runner_.run_on_all_ranks("fit()", [&] { state_.load(*extra, newest, runner_.world(), sampler_); });
    }
    resumed_ = extra.has_value();
    in_mid_epoch_ = runner_.any(state_.position.sample > 0, "the start of fit()");
    if (resumed_ && options_.keep_best) folder_.claim_best();
    if (!resumed_ && runner_.world().rank() == 0) warn_of_lost_training(runner_.steps(), sampler_, options_);
    if (!finished()) folder_.reserve();
    runner_.run_on_all_ranks("opening the logs of fit()", [&] {
      if (runner_.world().rank() == 0)
        reporter_.open(resumed_ ? 0 : folder_.log_start(), !resumed_ || state_.evaluated);
    });
  }

  /// The program goes on as if the run had finished, unless it has been written to tell.
  void end_on_signal() {
    signals_.acknowledge();
    if (!finished() && runner_.world().rank() == 0) {
      warn({"fit() has stopped unfinished on a signal. The next start goes on from step ", runner_.steps(), ", in ",
            options_.checkpoint});
    }
    if (options_.on_signal) options_.on_signal();
  }

  bool out_of_patience() const { return options_.patience > 0 && state_.evaluations_since_best >= options_.patience; }

  bool finished() const {
    if (out_of_patience()) return true;
    return options_.steps > 0 ? runner_.steps() >= options_.steps : state_.position.epoch >= options_.epochs;
  }

  bool stopping() const { return (agreed_ & stop_request) != 0; }
  bool listens() const { return options_.save_on_signal || options_.on_step; }

  void move_sampler() {
    sampler_.seek(state_.position);
    state_of(sampler_).generator_epoch = state_.position.epoch;
  }

  void run_pass() {
    move_sampler();
    pass_start_ = state_.position;
    batches_ = 0;
    if (!in_mid_epoch_) state_.evaluated = false;
    calls_.pass(*this);

    if (finished()) return conclude();
    if (stopping()) return;
    if (!in_mid_epoch_ && options_.steps > 0)
      fail({"fit()'s data has no batches, so it cannot reach ", options_.steps, " steps"});
    if (batches_ < expected_batches_) warn_of_inexact_resume("has fewer batches than its sampler");
    state_.position = {pass_start_.epoch + 1, 0};
    in_mid_epoch_ = false;
    synchronize_and_evaluate();
    if (listens() && !finished()) ask_for_requests("the end of an epoch");
    // Short epochs would push the checkpoints that were asked for out of a series.
    const bool saves_by_steps = options_.steps > 0 && options_.save_every > 0;
    if (!saves_by_steps || finished() || save_wanted()) save();
  }

  /// At the end of an epoch or of the run.
  void synchronize_and_evaluate() {
    calls_.synchronize();
    if (options_.evaluate && !state_.evaluated && (options_.evaluate_every == 0 || finished())) evaluate();
  }

  void conclude() {
    synchronize_and_evaluate();
    save();
  }

  void revisit_finished_run() {
    if (resumed_ && !state_.evaluated && options_.evaluate) return conclude();
    if (resumed_ && in_mid_epoch_) calls_.synchronize();
    if (!options_.evaluate) return;
    state_.result = call_evaluate();
    reporter_.evaluation(state_.result, state_.position, /*logged_already=*/resumed_);
  }

  std::int64_t begin_pass(LoaderTraits loader, std::optional<std::int64_t> size) override {
    const SamplerState& state = state_of(sampler_);
    const auto batches_from = [&](Position start) {
      const std::int64_t samples = state.shard_size(state.rank, start);
      return loader.drop_last ? samples / state.options.batch_size : divide_up(samples, state.options.batch_size);
    };
    expected_batches_ = batches_from(pass_start_);
    if (!loader.ordered) warn_of_inexact_resume("is a loader without enforce_ordering");
    if (size && *size != expected_batches_) warn_of_inexact_resume("does not have one batch for each of its sampler's");
    reporter_.plan(size.value_or(expected_batches_), size && pass_start_.sample == 0 ? *size : batches_from({}),
                   pass_start_.epoch);
    return expected_batches_;
  }

  void before_step() override {
    if (sampler_.position() == pass_start_)
      fail({"fit()'s data does not draw from its sampler; build the loader or the batches with it"});
    if (!listens()) return;
    ranks_meet_ = runner_.steps_to_meeting() == 1;
    runner_.raise_requests(own_requests());
  }

  bool after_step(StepResult result, std::int64_t batches) override {
    if (listens()) collect_requests();
    const std::int64_t steps = runner_.steps();
    const Position before = std::exchange(state_.position, sampler_.position_after(batches));
    batches_ = batches;
    in_mid_epoch_ = true;
    state_.evaluated = false;
    reporter_.step(result, state_.position.sample - before.sample);
    // A step on which this rank's group had no batch has no loss.
    if (result.count > 0 || !state_.result.loss.defined()) state_.result = result;

    if (options_.evaluate_every > 0 && steps % options_.evaluate_every == 0) {
      calls_.synchronize();
      evaluate();
    }
    if (options_.on_step) {
      const SamplerLoan loan(state_of(sampler_));
      FitStep step(steps, state_.position, result, agreed_, requested_);
      options_.on_step(step);
    }
    if (finished()) return false;
    if (save_wanted() || (options_.save_every > 0 && steps % options_.save_every == 0)) save();
    prepare_save(result);
    return !stopping();
  }

  /// Once, after the first update, since the optimizer has no state before that.
  void prepare_save(const StepResult& result) {
    if (save_prepared_ || !options_.save.background || options_.checkpoint.empty()) return;
    if (runner_.any(result.skipped, "fit()'s preparation for background saves")) return;
    checkpointer_.prepare_save(options_.save);
    save_prepared_ = true;
  }

  void note_unused_batches() override {
    warn_once(
        warned_of_unused_batches_,
        "fit()'s data has more batches than its sampler and no size(), so each epoch ends before the rest of them");
  }

  bool save_wanted() const { return agreed_ != 0 || best_unsaved_; }

  unsigned own_requests() const { return requested_ | (signals_.received() ? stop_request | signal_request : 0); }

  /// A local step's counts reach only its own group, so after an averaging the ranks have to ask.
  void collect_requests() {
    if (const auto requests = runner_.agreed_requests()) {
      agreed_ |= *requests;
      requested_ = 0;
    } else if (ranks_meet_) {
      ask_for_requests("the check of fit() for requests to save or stop");
    }
  }

  void ask_for_requests(const char* purpose) {
    for (const std::int64_t theirs : runner_.gather(own_requests(), purpose)) agreed_ |= static_cast<unsigned>(theirs);
    requested_ = 0;
  }

  /// The evaluation may use the training sampler, and then gets a whole pass.
  StepResult call_evaluate() {
    const SamplerLoan loan(state_of(sampler_));
    sampler_.seek({state_.position.epoch + (state_.position.sample > 0 ? 1 : 0), 0});
    return options_.evaluate();
  }

  void evaluate() {
    state_.result = call_evaluate();
    state_.evaluated = true;
    reporter_.evaluation(state_.result, state_.position, /*logged_already=*/false);
    if (!options_.keep_best && options_.patience == 0) return;

    const double value = agree_on_monitored_value();
    const bool improved = state_.record(options_.maximize ? -value : value, options_.min_delta);
    best_unsaved_ = improved && options_.keep_best;
  }

  /// Rank 0's value decides, since the user's function need not return the same on all ranks.
  double agree_on_monitored_value() {
    double value = 0;
    try {
      runner_.run_on_all_ranks("fit()'s monitor", [&] {
        if (runner_.world().rank() == 0) value = monitored_value(state_.result, options_.monitor);
      });
    } catch (const Error&) {
      // A wrong name shows only now, maybe hours into the run. A finished run evaluates again at its next start.
      state_.evaluated = !finished();
      save();
      if (options_.save.background) checkpointer_.wait_for_save();
      throw;
    }
    return std::bit_cast<double>(runner_.gather(std::bit_cast<std::int64_t>(value), "fit()'s monitor")[0]);
  }

  /// The latest checkpoint goes along with the best, so that a resumed run knows what it has to beat.
  void save() {
    const bool asked = (std::exchange(agreed_, agreed_ & ~save_request) & save_request) != 0;
    if (options_.checkpoint.empty()) {
      if (asked) warn_once(warned_of_lost_save_, "fit() has no checkpoint folder, so on_step's saves do nothing");
      return;
    }
    Strings folders;
    if (std::exchange(best_unsaved_, false)) folders.push_back(folder_.best());
    folders.push_back(folder_.prepare_next());
    checkpointer_.save(folders, state_.save(), options_.save);
    save_prepared_ = true;
    folder_.prune(options_.save.background);
  }

  void warn_of_inexact_resume(const char* cause) {
    const bool may_save_in_mid_epoch = options_.save_every > 0 || options_.steps > 0 || listens();
    if (options_.checkpoint.empty() || !may_save_in_mid_epoch) return;
    warn_once(warned_of_inexact_resume_,
              text({"fit()'s data ", cause, ", so a run that resumes in mid-epoch may repeat or miss samples"}));
  }

  void warn_once(bool& warned, const std::string& words) const {
    if (!std::exchange(warned, true) && runner_.world().rank() == 0) warn({words});
  }

  Runner& runner_;
  Checkpointer& checkpointer_;
  Sampler& sampler_;
  const FitOptions& options_;
  const FitCalls& calls_;
  StopSignals signals_;
  FitFolder folder_;
  Reporter reporter_;
  FitState state_;

  Position pass_start_;
  std::int64_t expected_batches_ = 0;
  std::int64_t batches_ = 0;
  unsigned requested_ = 0;  // By this rank, and not yet known to the others.
  unsigned agreed_ = 0;
  bool ranks_meet_ = false;    // In the step that is running.
  bool in_mid_epoch_ = false;  // The same on all ranks. A position is not: a rank without samples stays at 0.
  bool resumed_ = false;
  bool best_unsaved_ = false;
  bool save_prepared_ = false;
  bool warned_of_inexact_resume_ = false;
  bool warned_of_unused_batches_ = false;
  bool warned_of_lost_save_ = false;
};

LOCKSTEP_INLINE StepResult run_fit(Runner& runner, Checkpointer& checkpointer, Sampler& sampler,
                                   const FitOptions& options, const FitCalls& calls) {
  return FitLoop(runner, checkpointer, sampler, options, calls).run();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
