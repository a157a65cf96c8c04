// Ending a run that has diverged or trains nothing, rather than let it use up its time.
#pragma once

#include <cmath>
#include "lockstep/checkpoint/checkpointer.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/loop/fit_state.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class TrainingCheck {
 public:
  /// `state` is the loop's.
  TrainingCheck(Runner& runner, Checkpointer& checkpointer, FitState& state)
      : runner_(runner), checkpointer_(checkpointer), state_(state) {}

  /// Whether this call has taken a step.
  bool has_stepped() const { return steps_taken_ > 0; }

  // The rest are collectives.
  void after_step(const StepResult& result) {
    if (++steps_taken_ == most_idle_steps) require_training();
    if (result.ranks != runner_.world().size() || result.skipped || result.count == 0) return;
    const bool reads_loss = result.loss.is_cpu() || runner_.steps() % steps_between_reads == 0;
    if (reads_loss && !std::isfinite(result.loss.item<double>())) checkpointer_.check_finite();
  }

  /// Once it is true, it no longer communicates.
  bool has_trained() {
    known_trained_ = known_trained_ || runner_.any(state_.trained, "fit()'s check that it trains");
    return state_.trained = known_trained_;
  }

  void require_training() {
    if (has_trained()) return;
    fail({"fit() has trained nothing up to step ", runner_.steps(), ": each step had a learning rate of 0, or a loss ",
          "that counted nothing. If a schedule has run down to 0, give the trainer a new one"});
  }

 private:
  /// A run that has trained nothing in so many steps is not warming up.
  static constexpr std::int64_t most_idle_steps = 100;
  /// A loss on a GPU is read so seldom.
  static constexpr std::int64_t steps_between_reads = 100;

  Runner& runner_;
  Checkpointer& checkpointer_;
  FitState& state_;
  std::int64_t steps_taken_ = 0;
  bool known_trained_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
