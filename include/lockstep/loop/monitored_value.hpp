// Following an evaluation's monitored value, for `patience` and `keep_best`.
#pragma once

#include "lockstep/loop/fit_folder.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/loop/fit_state.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Less is better. Rank 0's value decides, since the user's function need not return the same on all ranks.
class MonitoredValue {
 public:
  /// `state` is the loop's.
  MonitoredValue(Runner& runner, const FitOptions& options, FitState& state)
      : runner_(runner), options_(options), state_(state) {}

  /// The value that the folder's best checkpoint has, or is being given.
  double of_kept_best = 0;

  bool is_wanted() const { return options_.keep_best || options_.patience > 0; }
  bool out_of_patience() const { return options_.patience > 0 && state_.evaluations_since_best >= options_.patience; }

  // These are collectives.
  void read_kept_best(FitFolder& folder) {
    if (options_.keep_best) of_kept_best = from_rank_0([&] { return folder.value_of_best(state_.goal); });
  }

  /// After an evaluation. Returns whether the best checkpoint is to be replaced.
  bool follow() {
    const double value =
        from_rank_0([&] { return monitored_value(state_.result, options_.monitor, options_.maximize); });
    const bool improved = value < state_.best - options_.min_delta;
    if (improved) state_.best = value;
    state_.evaluations_since_best = improved ? 0 : state_.evaluations_since_best + 1;
    if (!options_.keep_best || !(value < of_kept_best - options_.min_delta)) return false;
    of_kept_best = value;
    return true;
  }

 private:
  double from_rank_0(c10::function_ref<double()> value) {
    return parse_number<double>(runner_.from_rank_0("fit()'s monitor", [&] { return text({value()}); })).value();
  }

  Runner& runner_;
  const FitOptions& options_;
  FitState& state_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
