// The order of events in a run. After a step come the log, an evaluation, the callback and a save, in that order, so a
// checkpoint holds all that belongs to its step. Every decision rests on the step number or on agreed values.
#pragma once

#include <cmath>

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/data_generators.hpp"
#include "lockstep/loop/epochs.hpp"
#include "lockstep/loop/monitored_value.hpp"
#include "lockstep/loop/program_call.hpp"
#include "lockstep/loop/reporter.hpp"
#include "lockstep/loop/requests.hpp"
#include "lockstep/loop/rescue.hpp"
#include "lockstep/loop/stream_replay.hpp"
#include "lockstep/loop/training_check.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class FitLoop {
 public:
  FitLoop(Runner& runner, Checkpointer& checkpointer, Sampler& sampler, const FitOptions& options,
          const FitCalls& calls)
      : runner_(runner),
        checkpointer_(checkpointer),
        sampler_(sampler),
        options_(options),
        calls_(calls),
        requests_(runner, options),
        folder_(runner, checkpointer, options),
        call_(runner, checkpointer, sampler, options, calls),
        reporter_(runner, options, calls.stream == StreamKind::none ? "samples" : "batches") {}

  /// An error of the library's own refuses the run as it is, so no checkpoint is made of it.
  StepResult run() {
    try {
      train();
      end();
    } catch (const JobFailure&) {
      const std::string outcome = rescue_.attempt();
      throw JobFailure(text({current_cause(), outcome.empty() ? "" : ". ", outcome}));
    } catch (const Error&) {
      rescue_.give_up();
      throw;
    } catch (...) {
      if (const std::string outcome = rescue_.attempt(); !outcome.empty())
        warn({"fit() ends in an exception on rank ", runner_.world().rank(), ". ", outcome});
      throw;
    }
    if (requests_.has(signal_requests)) end_on_signal();
    return state_.result;
  }

 private:
  bool has_folder() const { return !options_.checkpoint.empty(); }
  bool finished() const {
    if (monitored_.out_of_patience()) return true;
    return options_.steps > 0 ? runner_.steps() >= options_.steps : state_.position.epoch >= options_.epochs;
  }

  void train() {
    state_ = call_.begin(folder_);
    if (replay_.is_generator()) seed_data();
    in_mid_epoch_ = runner_.any(state_.position.sample > 0, "the start of fit()");
    state_.pass.over = !runner_.any(!state_.pass.over, "the start of fit()");
    if (state_.step_is_open && !call_.is_behind_folder()) close_rescued_step();
    const bool has_ended = call_.is_behind_folder() || finished() || requests_.stop_the_run();
    if (call_.kind() != CallStart::Kind::afresh) replay_.skip_ended_passes(has_ended);
    if (call_.is_behind_folder()) return call_.report_finished();
    if (finished()) return revisit_finished_run();
    prepare();
    while (!finished() && !requests_.stop_the_run()) run_pass();
    if (finished()) conclude();
  }

  void seed_data() {
    if (state_.pass.seed == 0) state_.pass.seed = DataGenerators::draw_seed(runner_.steps());
  }

  void close_rescued_step() {
    prepare();
    state_.step_is_open = false;
    move_sampler(state_.position);
    const StepResult result = state_.result;
    reporter_.step(result, 0, std::isnan(state_.rate) ? std::nullopt : std::optional(state_.rate));
    close_step(result);
  }

  void prepare() {
    if (std::exchange(prepared_, true)) return;
    const bool afresh = call_.kind() == CallStart::Kind::afresh;
    monitored_.read_kept_best(folder_);
    if (has_folder()) folder_.begin_start();
    runner_.run_on_all_ranks("the start of fit()", [&] {
      if (runner_.world().rank() != 0) return;

      if (afresh && has_folder()) folder_.make_room();
      // If the call gets a log only at a later start, its lines begin at that log's end.
      if (afresh) state_.log_start = options_.log.empty() ? INT64_MAX : folder_.log_start();
      if (!options_.log.empty()) state_.log_start = std::min(state_.log_start, size_of_regular_file(options_.log));
      // An open step is logged again, since rank 0 may not have got that far.
      const bool open = state_.step_is_open;
      reporter_.open({.steps = runner_.steps() - (open ? 1 : 0),
                      .evaluated = state_.evaluated || open,
                      .first_byte = state_.log_start,
                      .first_step = state_.facts.steps});
    });
    if (has_folder() && options_.rescue) rescue_.arm();
  }

  /// The logs stay as they are, since other runs may have gone on in them.
  void revisit_finished_run() {
    if (call_.kind() == CallStart::Kind::afresh) refuse_finished_call(runner_.steps(), state_.position, options_);
    call_.report_finished();
    state_.trained = true;
    if (call_.needs_last_save() || (options_.evaluate && !state_.evaluated)) {
      prepare();
      return conclude();
    }
    if (options_.evaluate) {
      // The checkpoint has what the evaluation does to the run, such as `ReduceOnPlateau::observe`, already.
      call_.load_again_after([&] { state_.result = call_evaluate(); });
      reporter_.evaluation(state_.result, state_.position);
    }
    if (!runner_.in_sync()) runner_.synchronize();
  }

  void end() {
    runner_.confirm_replays();
    if (has_folder()) {
      checkpointer_.wait_for_save();
      if (has_saved_) folder_.prune(/*in_background=*/false);
    }
    rescue_.disarm({});
    requests_.ask("the end of fit()");
    move_sampler(state_.position);
    state_of(sampler_).cursor.fit_pass = state_.pass;
    if (monitored_.out_of_patience()) {
      reporter_.print(text({"stopped early at step ", runner_.steps(), ": ", printable(options_.monitor),
                            " has not improved in ", state_.evaluations_since_best, " evaluations"}));
    }
    reporter_.finish();
    runner_.run_on_all_ranks("the end of fit()", [&] { reporter_.throw_failure(); });
    call_.end(requests_.has(signal_requests));
  }

  /// Unless the program has been written to tell, what follows `fit` would take the run for finished.
  void end_on_signal() {
    if (runner_.world().rank() == 0)
      warn({"fit() has stopped on a signal. The next start goes on from the checkpoint in ", options_.checkpoint});
    if (!options_.on_signal) requests_.signals().end_process(requests_.has(sigterm_request) ? SIGTERM : SIGUSR1);
    requests_.signals().acknowledge();
    options_.on_signal();
  }

  void move_sampler(Position position) {
    sampler_.seek(position);
    state_of(sampler_).generator_epoch = position.epoch;
  }

  void run_pass() {
    if (!state_.pass.over) train_on_pass();
    if (finished() || requests_.stop_the_run()) return;
    if (!in_mid_epoch_ && training_.has_stepped()) save();
    if (!in_mid_epoch_) refuse_empty_pass(state_of(sampler_), calls_.stream, runner_.steps());

    state_.position = {state_.position.epoch + 1, 0};
    state_.earlier_batches += state_.pass.count.batches;
    state_.pass = {.seed = replay_.is_generator() ? state_.pass.seed : 0};
    in_mid_epoch_ = false;
    if (finished()) return;
    if (options_.evaluate && options_.evaluate_every == 0 && !state_.evaluated) evaluate();
    if (finished()) return;
    requests_.ask("the end of an epoch");
    // Short epochs would push the checkpoints that were asked for out of a series.
    const bool saves_by_steps = options_.steps > 0 && options_.save_every > 0;
    if (!saves_by_steps || save_wanted()) save();
  }

  /// A pass goes on in mid-epoch from the sampler's position, unless only reading it again can find that place.
  void train_on_pass() {
    PassProgress& progress = state_.pass;
    seed_data();
    if (!progress.replays) progress = {.start = state_.position.sample, .seed = progress.seed};
    const Position start{state_.position.epoch, progress.start};
    move_sampler(start);

    DataGenerators generators(replay_.is_generator() ? 0 : progress.seed, runner_.device());
    generators.enter();
    calls_.open_pass([&](const DataPass& pass) {
      begin_pass(pass, start);
      replay_.skip(pass, progress.count.batches, generators);
      pass.end.resume(progress.count);
      // A loader without `prefetch` draws between the steps, so the checkpoint's generators are right for it.
      if (!progress.replays) generators.leave();
      while (replay_.read_window(pass)) {
        generators.leave();
        if (sampler_.position() == start)
          fail({"fit()'s data does not draw from its sampler; build the loader or the batches with it"});
        if (!step(pass)) return;
        if (progress.replays) generators.enter();
      }
    });
  }

  void begin_pass(const DataPass& pass, Position start) {
    if (!pass.source.ordered && has_folder())
      fail({"fit() cannot resume a loader without enforce_ordering; turn that on, or give fit() no checkpoint folder"});
    if (pass.source.stateful && (has_folder() || calls_.stream == StreamKind::none)) {
      fail({"fit() cannot tell which samples a stateful data set, such as a ChunkDataset, has given; pass its loader ",
            "as a stream, with neither a sampler nor a checkpoint folder, or use ls::Dataset"});
    }
    // A function may have made other passes before the one that it returns. A loader's own has not begun yet.
    const bool begins_at_start =
        (pass.source.is_loader ? sampler_.position() : state_of(sampler_).cursor.pass) == start;
    state_.pass.replays = state_.pass.replays || !pass.source.seekable || !begins_at_start;
    const std::int64_t batches = pass.end.longest().value_or(0);
    const bool whole = start.sample == 0;
    reporter_.plan(batches - state_.pass.count.batches,
                   whole ? batches : expected_length(sampler_, {start.epoch, 0}, pass.source).batches.value_or(0),
                   start.epoch);
  }

  /// Returns whether the pass goes on.
  bool step(const DataPass& pass) {
    if (reporter_.has_failed()) requests_.own |= failure_request;
    const std::int64_t samples = advance(pass);
    const StepResult result = rescue_.take_step(pass.step, {.requests = requests_.before_step()});
    requests_.after_step(result);
    // A step on which this rank's group had no batch has no loss.
    if (result.count > 0 || !state_.result.loss.defined()) state_.result = result;
    state_.trained = state_.trained || (result.count > 0 && runner_.had_learning_rate());
    rescue_.after_step(result);
    reporter_.step(result, samples, runner_.learning_rate());
    training_.after_step(result);
    return close_step(result);
  }

  bool close_step(const StepResult& result) {
    const std::int64_t steps = runner_.steps();
    if (options_.evaluate_every > 0 && steps % options_.evaluate_every == 0) evaluate();
    if (options_.on_step) {
      const SamplerLoan loan(state_of(sampler_));
      FitStep step(steps, state_.position, result, requests_.agreed, requests_.own);
      rescue_.before_callback();
      options_.on_step(step);
      rescue_.after_callback(!requests_.stop_the_run());
    }
    if (requests_.has(save_request) && !has_folder())
      fail({"on_step asks for a save, but fit() has no checkpoint folder"});
    if (finished()) return false;
    if (save_wanted() || (options_.save_every > 0 && steps % options_.save_every == 0)) save();
    prepare_save(result);
    return !requests_.stop_the_run();
  }

  /// Returns how many samples the next step moves the position on.
  std::int64_t advance(const DataPass& pass) {
    PassProgress& progress = state_.pass;
    progress.count = pass.end.count();
    progress.over = pass.end.reached();
    // However many passes the data makes with the sampler, they are one epoch.
    const Position start{state_.position.epoch, progress.start};
    const SamplerState& sampler = state_of(sampler_);
    const bool regroups =
        progress.replays && !pass.source.is_loader && !sampler.has_given(progress.count.batches, pass.source);
    if (regroups || sampler.cursor.pass != start) progress.follows_sampler = false;
    const Position before = std::exchange(state_.position, sampler.position_after(start, progress.count.batches));
    in_mid_epoch_ = true;
    state_.evaluated = false;
    return state_.position.sample - before.sample;
  }

  void conclude() {
    if (training_.has_stepped() || call_.kind() == CallStart::Kind::afresh) training_.require_training();
    runner_.synchronize();
    runner_.check_replicas();
    checkpointer_.check_finite();
    if (options_.evaluate && !state_.evaluated) evaluate();
    save();
  }

  /// The evaluation may use the training sampler, and then gets a whole pass.
  StepResult call_evaluate() {
    const SamplerLoan loan(state_of(sampler_));
    const LoanOfAllSamplers others;
    sampler_.seek({state_.position.epoch + (state_.position.sample > 0 ? 1 : 0), 0});
    StepResult result;
    runner_.with_synchronized_weights([&] { result = options_.evaluate(); });
    return result;
  }

  void evaluate() {
    state_.result = call_evaluate();
    state_.evaluated = true;
    reporter_.evaluation(state_.result, state_.position);
    if (!monitored_.is_wanted() || !follow_monitored_value()) return;
    best_unsaved_ = true;
    // The best holds the weights that were evaluated. Where the latest will hold the same, one copy serves both.
    if (runner_.in_sync() && !options_.on_step) return;
    runner_.with_synchronized_weights([&] { save_to({folder_.best()}); });
    best_unsaved_ = false;
    requests_.agreed |= save_request;
  }

  bool follow_monitored_value() {
    try {
      return monitored_.follow();
    } catch (const Error&) {
      // A wrong name shows only now, maybe hours into the run. A finished run evaluates again at its next start.
      state_.evaluated = !finished();
      save();
      checkpointer_.wait_for_save();
      throw;
    }
  }

  bool save_wanted() const { return requests_.agreed != 0 || best_unsaved_; }

  /// The best goes first, so that the latest never gets ahead of it. A run that may yet be refused for training nothing
  /// saves only on request.
  void save() {
    if (!has_folder() || (!save_wanted() && !training_.has_trained())) return;
    Strings folders;
    if (std::exchange(best_unsaved_, false)) folders.push_back(folder_.best());
    folders.push_back(folder_.prepare_next());
    save_to(folders);
    requests_.note_save();
    folder_.prune(options_.save.background);
  }

  void save_to(const Strings& folders) {
    training_.has_trained();
    state_.pass.follows_sampler = !runner_.any(!state_.pass.follows_sampler, "a save of fit()");
    state_.pass.over = !runner_.any(!state_.pass.over, "a save of fit()");
    state_.returned = finished() || (requests_.stop_the_run() && !requests_.has(signal_requests | failure_request));
    checkpointer_.save_all(folders, state_.save(), options_.save);
    has_saved_ = true;
  }

  /// Once, after the first update, since the optimizer has no state before that.
  void prepare_save(const StepResult& result) {
    if (has_saved_ || save_prepared_ || !options_.save.background || !has_folder()) return;
    if (runner_.any(result.skipped, "fit()'s preparation for background saves")) return;
    checkpointer_.prepare_save(options_.save);
    save_prepared_ = true;
  }

  Runner& runner_;
  Checkpointer& checkpointer_;
  Sampler& sampler_;
  const FitOptions& options_;
  const FitCalls& calls_;
  Requests requests_;
  FitFolder folder_;
  ProgramCall call_;
  Reporter reporter_;
  FitState state_;

  StreamReplay replay_{runner_, checkpointer_, calls_, state_};
  TrainingCheck training_{runner_, checkpointer_, state_};
  MonitoredValue monitored_{runner_, options_, state_};
  Rescue rescue_{runner_, checkpointer_, folder_, options_, state_, monitored_.of_kept_best};
  bool prepared_ = false;
  bool in_mid_epoch_ = false;  // The same on all ranks. A position is not: a rank without samples stays at 0.

  bool best_unsaved_ = false;
  bool has_saved_ = false;
  bool save_prepared_ = false;
};

LOCKSTEP_INLINE StepResult run_fit(Runner& runner, Checkpointer& checkpointer, Sampler& sampler,
                                   const FitOptions& options, const FitCalls& calls) {
  runner.enter("trainer.fit()");
  check_fit_options(runner, options, sampler);
  if (calls.generator_is_read_ahead && !options.checkpoint.empty() && !checkpointer.rank_states().empty()) {
    fail({"fit() cannot resume a prefetched function or generator from the state given to checkpoint_with(), which is ",
          "a batch ahead of the training; leave prefetch() out, and move each batch to the device in the function"});
  }
  if (options.epochs > 0 || options.steps > 0) return FitLoop(runner, checkpointer, sampler, options, calls).run();

  // A call for no epochs only evaluates, and that is the folder's run if the program has not been there yet.
  const FitHistory history = FitHistories::of_process().of(checkpointer.model());
  if (!options.checkpoint.empty() && !history.folders.contains(FitHistory::key_of(options.checkpoint)))
    checkpointer.resume(options.checkpoint);
  return options.evaluate ? options.evaluate() : StepResult{};
}

LOCKSTEP_INLINE PassLength expected_length(const Sampler& sampler, Position start, SourceTraits source) {
  const SamplerState& state = state_of(sampler);
  std::int64_t batches = state.batches(state.rank, start);
  const auto is_short = [&](const BatchSamples& last) { return std::ssize(last.samples) < state.options.batch_size; };
  if (source.drop_last && batches > 0 && is_short(state.batch(state.rank, start, batches - 1))) --batches;
  return {batches, source.is_loader || source.endless};
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
