// Where a call of `fit` starts: from the trainer as it is, or from the checkpoint that belongs to this call.
#pragma once

#include <optional>
#include <string>

#include "lockstep/checkpoint/fit_history.hpp"
#include "lockstep/loop/fit_checks.hpp"
#include "lockstep/loop/fit_folder.hpp"
#include "lockstep/support/generators.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One call, as a part of its program. Its methods are collectives, but for `end`.
class ProgramCall : Immovable {
 public:
  using Kind = CallStart::Kind;

  ProgramCall(Runner& runner, Checkpointer& checkpointer, Sampler& sampler, const FitOptions& options)
      : runner_(runner),
        checkpointer_(checkpointer),
        sampler_(sampler),
        options_(options),
        history_(FitHistories::of_process().of(checkpointer.model())) {}

  /// A call that throws does not count, so the program may make it again.
  ~ProgramCall() { checkpointer_.end_fit(has_returned_); }

  /// Returns the state to go on from.
  FitState begin(FitFolder& folder, c10::function_ref<double()> sum_of_data) {
    std::optional<Checkpointer::Loaded> loaded = checkpointer_.take_loaded();
    if (loaded && loaded->steps != runner_.steps()) loaded.reset();
    FitState state = state_of_program();
    runner_.run_on_all_ranks("the start of fit()", [&] { state.facts.data = sum_of_data(); });
    state.facts.loaded_steps = loaded ? loaded->steps : -1;
    state.facts.settings = static_cast<std::int64_t>(checkpointer_.begin_fit(history_.passed_over));
    call_ = state.facts.call();
    if (!history_.interrupted.empty() && history_.interrupted != call_)
      fail({"a signal has stopped the last fit() unfinished, so the program must end, or make that call again"});
    if (options_.checkpoint.empty()) return state;

    FitHistory::FolderUse& use = history_.folders[FitHistory::key_of(options_.checkpoint)];
    use.as_it_was.clear();
    publish_history();
    keep_stopped_call();
    start_ = folder.open(use.last_call + 1, state.facts, loaded ? loaded->generation : "");
    state.call = start_.number;
    if (start_.kind == Kind::afresh) {
      checkpointer_.note_start();
      return state;
    }
    const Values extra = start_.kind == Kind::resumed_by_hand ? take_generators(loaded->extra) : load();
    return resumed(FitState::load(extra, runner_.world().device()), state);
  }

  Kind kind() const { return start_.kind; }
  bool is_behind_folder() const { return kind() == Kind::earlier || kind() == Kind::passed_over; }
  /// Whether the checkpoint was trained on other data, as far as that shows.
  bool data_has_changed() const { return data_has_changed_; }

  Values load() {
    Values extra = checkpointer_.load(start_.checkpoint);
    checkpointer_.take_loaded();
    return extra;
  }

  /// The generators go with it, since a program may seed them between its own load and `fit`.
  Values extra_of(FitState& state) const {
    Values extra = state.save();
    add_with_prefix(extra, generators_prefix, Generators::read(runner_.device()).save());
    return extra;
  }

  enum class Ending : std::uint8_t { finished, stopped, interrupted };

  void end(Ending ending, const FitState& state) {
    has_returned_ = ending != Ending::interrupted;
    history_.interrupted = has_returned_ ? "" : call_;
    if (has_returned_ && !options_.checkpoint.empty()) {
      const std::string key = FitHistory::key_of(options_.checkpoint);
      FitHistory::FolderUse& use = history_.folders[key];
      // A checkpoint that names no call, and lies beyond this one's end, belongs to a later call too.
      if (!(names_no_call_ && overshoots(state))) use.last_call = start_.number;
      if (kind() == Kind::earlier)
        use.as_it_was = Series(std::filesystem::absolute(options_.checkpoint)).folder_of_call(start_.number);
      history_.stopped_in = ending == Ending::stopped ? key : "";
      history_.passed_over = kind() == Kind::passed_over;
    }
    publish_history();
  }

 private:
  static constexpr const char* generators_prefix = "fit/random/";

  void publish_history() { FitHistories::of_process().set(checkpointer_.model(), history_); }

  FitState state_of_program() {
    const SamplerState& sampler = state_of(sampler_);
    FitState state;
    state.facts.limit = options_.steps > 0 ? text({options_.steps, " steps"}) : text({options_.epochs, " epochs"});
    state.facts.order = pack_strings(order_facts(sampler));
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

  /// A restart takes a stopped call up again, unless the program has gone on from it, as it now does.
  void keep_stopped_call() {
    const std::string root = std::exchange(history_.stopped_in, {});
    if (root.empty() || root == FitHistory::key_of(options_.checkpoint)) return;
    runner_.run_on_all_ranks("the start of fit()", [&] {
      const std::int64_t number = history_.folders[root].last_call;
      if (runner_.world().rank() == 0 && path_exists(root) && !path_exists(Series(root).folder_of_call(number)))
        Series(root).keep_as_call(number);
    });
  }

  Values take_generators(const Values& extra) {
    const Values generators = under_prefix(extra, generators_prefix);
    if (!generators.empty() && extra.at("fit/ranks").toInt() == runner_.world().size())
      Generators::load(generators).write(runner_.device());
    return extra;
  }

  bool overshoots(const FitState& state) const {
    if (options_.steps > 0) return runner_.steps() > options_.steps;
    return state.position.epoch >= options_.epochs && state.position != Position{options_.epochs, 0};
  }

  /// The saved progress, under what the program says now.
  FitState resumed(const FitState& saved, FitState state) {
    names_no_call_ = saved.facts.limit.empty();
    const bool comparable = !names_no_call_ && saved.ranks == state.ranks;
    data_has_changed_ = runner_.any(comparable && !saved.facts.same_data(state.facts), "the start of fit()");
    state.facts.loaded_steps = saved.facts.loaded_steps;
    state.trained = saved.trained && (names_no_call_ || saved.facts.limit == state.facts.limit);
    state.position = saved.position;
    state.pass = saved.pass;
    state.result = saved.result;
    state.evaluated = saved.evaluated;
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
    if (regrouped) state.pass = {.seed = saved.ranks == state.ranks ? saved.pass.seed : 0, .over = saved.pass.over};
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
  FitHistory history_;
  std::string call_;
  CallStart start_;
  bool names_no_call_ = false;
  bool data_has_changed_ = false;
  bool has_returned_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
