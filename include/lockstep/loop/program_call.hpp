// Where a call of `fit` starts: from the trainer as it is, or from the checkpoint that belongs to this call.
#pragma once

#include <unistd.h>

#include <optional>
#include <string>

#include "lockstep/checkpoint/fit_history.hpp"
#include "lockstep/loop/epochs.hpp"
#include "lockstep/loop/fit_checks.hpp"
#include "lockstep/loop/fit_folder.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One call, as a part of its program. Its methods are collectives, but for `end`.
class ProgramCall : Immovable {
 public:
  using Kind = CallStart::Kind;

  ProgramCall(Runner& runner, Checkpointer& checkpointer, Sampler& sampler, const FitOptions& options,
              const FitCalls& calls)
      : runner_(runner),
        checkpointer_(checkpointer),
        sampler_(sampler),
        options_(options),
        calls_(calls),
        history_(FitHistories::of_process().of(checkpointer.model())) {}

  /// A call that throws does not count, so the program may make it again.
  ~ProgramCall() { checkpointer_.end_fit(has_returned_); }

  /// Returns the state to go on from.
  FitState begin(FitFolder& folder) {
    loaded_ = checkpointer_.take_loaded();
    if (loaded_ && loaded_->steps != runner_.steps()) loaded_.reset();
    FitState state = state_of_program();
    runner_.run_on_all_ranks("the start of fit()", [&] {
      calls_.visit_samples([&](const at::Tensor& tensor) { state.facts.data += sum_and_margin(tensor); });
    });
    if (loaded_) state.facts.loaded = name_of(*loaded_);
    state.facts.settings = static_cast<std::int64_t>(checkpointer_.begin_fit());
    call_ = state.facts.call();
    if (!history_.interrupted.empty() && history_.interrupted != call_)
      fail({"a signal has stopped the last fit(), so the program must end, or make that call again"});
    if (options_.checkpoint.empty()) return state;

    FitHistory::FolderUse& use = history_.folders[FitHistory::key_of(options_.checkpoint)];
    use.as_it_was.clear();
    if (!history_.passed_over) use.open_weights.reset();  // This call makes that subfolder, once it has the lock.
    close_earlier_calls();
    publish_history();
    start_ = folder.open(use.last_call + 1, state.facts, history_.passed_over);
    state.call = start_.number;
    if (start_.kind == Kind::afresh) {
      checkpointer_.note_start();
      return state;
    }
    const Values extra = checkpointer_.load_for_fit(start_.checkpoint, loaded_, [] {});
    if (runner_.any(!FitState::is_in(extra), "the start of fit()")) {
      fail({"the checkpoint in ", start_.checkpoint, " was not written by fit(), and has no position in the data for ",
            "some of these ranks; load() it and give fit() another folder"});
    }
    const FitState saved = FitState::load(extra, runner_.world().device());
    compare_with(saved, state);
    return resumed(saved, state);
  }

  Kind kind() const { return start_.kind; }
  bool is_behind_folder() const { return kind() == Kind::earlier || is_passed_over_; }
  /// Whether the checkpoint does not say yet that this call, as it is now, has returned.
  bool needs_last_save() const { return needs_last_save_; }

  /// For a call that has nothing left to train.
  void report_finished() const {
    const std::string cause =
        text({"fit() has nothing to do, since call ", start_.number, " in ", options_.checkpoint, " has finished"});
    if (data_has_changed_)
      fail({cause, ", on other data or in another order than this call's. Give this call another folder"});
    if (runner_.world().rank() == 0) warn({cause, ". The model now has the weights of step ", runner_.steps()});
  }

  void load_again_after(c10::function_ref<void()> work) {
    checkpointer_.load_for_fit(start_.checkpoint, loaded_, work);
  }

  void end(bool interrupted) {
    has_returned_ = !interrupted;
    history_.interrupted = interrupted ? call_ : "";
    if (has_returned_ && !options_.checkpoint.empty()) {
      const std::string key = FitHistory::key_of(options_.checkpoint);
      FitHistory::FolderUse& use = history_.folders[key];
      use.last_call = start_.number;
      if (kind() == Kind::earlier && start_.folder_has_gone_on)
        use.as_it_was = Series(key).folder_of_call(start_.number);
      if (kind() != Kind::earlier) use.open_weights.emplace(checkpointer_.trained_weights());
      history_.passed_over = is_passed_over_;
    }
    publish_history();
  }

 private:
  void publish_history() { FitHistories::of_process().set(checkpointer_.model(), history_); }

  /// The folder's newest checkpoint has no name, since the call would load that anyway.
  std::string name_of(const Checkpointer::Loaded& loaded) const {
    const std::string root = FitHistory::key_of(options_.checkpoint.empty() ? "." : options_.checkpoint);
    const std::string folder = FitHistory::key_of(loaded.folder);
    if (folder == root || folder == root + "last/") return "";
    if (!folder.starts_with(root)) return CallFacts::name_elsewhere(loaded.steps);
    return folder == root + "best/" ? "best" : text({loaded.steps, " steps"});
  }

  FitState state_of_program() {
    const SamplerState& sampler = state_of(sampler_);
    FitState state;
    state.facts.limit = options_.steps > 0 ? text({options_.steps, " steps"}) : text({options_.epochs, " epochs"});
    state.facts.order = pack_strings(order_facts(sampler));
    state.facts.steps = runner_.steps();
    state.trained = false;
    state.evaluated = true;  // There is nothing new to evaluate before the first step.
    state.position = sampler.cursor.sought;
    state.pass = sampler.cursor.fit_pass;
    state.ranks = runner_.world().size();
    state.batch_size = sampler.options.batch_size;
    state.bound_to_ranks = check_samplers_for_fit(runner_, sampler_) ? 0 : state.ranks;
    state.goal = text({options_.maximize ? "max " : "min ", options_.monitor});
    return state;
  }

  /// A restart may not take a call further once another goes on from what it has trained.
  void close_earlier_calls() {
    runner_.run_on_all_ranks("the start of fit()", [&] {
      for (auto& [root, use] : history_.folders) {
        if (!use.open_weights || use.open_weights->shared_with(checkpointer_.model()) == 0) continue;
        use.open_weights.reset();
        if (runner_.world().rank() == 0 && ::access(root.c_str(), W_OK) == 0) Series(root).keep_as_call(use.last_call);
      }
    });
  }

  bool overshoots(const FitState& state) const {
    if (options_.steps > 0) return runner_.steps() > options_.steps;
    return state.position.epoch >= options_.epochs && state.position != Position{options_.epochs, 0};
  }

  /// A call that has returned cannot be undone, nor taken further once another rests on its end.
  void compare_with(const FitState& saved, const FitState& own) {
    const auto refuse_limit = [&](const std::string& saved_limit) {
      fail({"this fit() is for ", own.facts.limit, ", but in the program that wrote ", options_.checkpoint, " call ",
            start_.number, " was for ", saved_limit, ", and the run has gone on from there. To go on with the ",
            "changed program, load() a checkpoint and give fit() another folder"});
    };
    const bool is_beyond = runner_.any(saved.returned && overshoots(saved), "the start of fit()");
    // A checkpoint that names no call, and lies beyond this one's end, belongs to a later call.
    is_passed_over_ = saved.facts.limit.empty() && is_beyond;
    const bool falls_short =
        options_.steps > 0 ? runner_.steps() < options_.steps : saved.position.epoch < options_.epochs;
    if (saved.facts.limit.empty() && kind() == Kind::earlier && falls_short && options_.patience == 0)
      refuse_limit("fewer");
    if (saved.facts.limit.empty()) return;
    const bool other_limit = saved.facts.limit != own.facts.limit;
    if (other_limit && (kind() == Kind::earlier || is_beyond)) refuse_limit(saved.facts.limit);
    needs_last_save_ = other_limit || !saved.returned;
    data_has_changed_ =
        runner_.any(saved.ranks == own.ranks && !saved.facts.same_data(own.facts), "the start of fit()");
  }

  /// The saved progress, under what the program says now.
  FitState resumed(const FitState& saved, FitState state) {
    state.facts.loaded = saved.facts.loaded;
    state.facts.steps = saved.facts.steps;
    state.trained = saved.trained && (saved.facts.limit.empty() || saved.facts.limit == state.facts.limit);
    state.position = saved.position;
    state.pass = saved.pass;
    state.earlier_batches = saved.earlier_batches;
    state.result = saved.result;
    state.evaluated = saved.evaluated;
    state.step_is_open = saved.step_is_open;
    state.rate = saved.rate;
    state.log_start = saved.log_start;
    if (saved.goal == state.goal) {
      state.best = saved.best;
      state.evaluations_since_best = saved.evaluations_since_best;
    }
    const bool regrouped = saved.ranks != state.ranks || saved.batch_size != state.batch_size;
    const bool any_regrouped = runner_.any(regrouped, "the start of fit()");
    runner_.run_on_all_ranks("fit()", [&] { carry_position_over(saved, state, any_regrouped); });
    return state;
  }

  /// A position in mid-epoch holds for one order of samples, and a pass that is read again for one division of them.
  void carry_position_over(const FitState& saved, FitState& state, bool regrouped) const {
    const Strings before = unpack_strings(saved.facts.order), now = unpack_strings(state.facts.order);
    const auto [was, is] = std::mismatch(before.begin(), before.end(), now.begin(), now.end());
    const bool reordered = was != before.end() && is != now.end();
    const bool unbound = saved.bound_to_ranks == 0 || saved.bound_to_ranks == state.ranks;
    if (saved.ranks != state.ranks) state.pass.seed = 0;
    // A generator has no samples to divide anew, so each rank's goes on after as many batches as before.
    regrouped = regrouped && calls_.stream != StreamKind::generator;
    if (regrouped) state.pass = {.seed = state.pass.seed, .over = saved.pass.over};
    if (saved.position.sample == 0) return;

    const bool at_last_sample = !before.empty() && before[0] == text({saved.position.sample, " samples"});
    if (saved.pass.over || (reordered && (at_last_sample || is_behind_folder()))) {
      if (reordered) state.position.sample = sampler_.samples();
      state.pass.over = true;
    } else if (!is_behind_folder()) {
      const std::string middle = text({"the checkpoint in ", start_.checkpoint, " stands in the middle of an epoch "});
      if (reordered) {
        fail({middle, "of a sampler with ", *was, ", but this one has ", *is,
              "; to train on other data, load() it and give fit() another folder"});
      }
      if (!unbound) {
        fail({middle, "in which its ", saved.bound_to_ranks,
              " ranks had samplers or batch sizes of their own, so it resumes only on that many"});
      }
      if (regrouped && calls_.stream != StreamKind::none)
        fail({middle, "of each rank's own range, so it resumes only on ", saved.ranks, " ranks"});
      if (regrouped && !saved.pass.follows_sampler) {
        fail({middle, "whose data regroups the sampler's batches, so it resumes only on ", saved.ranks,
              " ranks with batches of ", saved.batch_size});
      }
    }
    Sampler(0, 1, sampler_.samples()).seek(state.position);  // Refuses a position that a checkpoint has made up.
  }

  Runner& runner_;
  Checkpointer& checkpointer_;
  Sampler& sampler_;
  const FitOptions& options_;
  const FitCalls& calls_;
  FitHistory history_;
  std::string call_;
  std::optional<Checkpointer::Loaded> loaded_;
  CallStart start_;
  bool is_passed_over_ = false;
  bool needs_last_save_ = false;
  bool data_has_changed_ = false;
  bool has_returned_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
