// What any rank may ask of a run, and how the others come to know of it.
#pragma once

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/loop/stop_signals.hpp"
#include "lockstep/step/runner.hpp"
#include "lockstep/support/clock.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Requests travel with a step's counts. They come from the callback, from signals, from the clock and from the logs.
class Requests {
 public:
  Requests(Runner& runner, const FitOptions& options)
      : runner_(runner),
        listens_(!options.checkpoint.empty() || options.on_step),
        signals_(!options.checkpoint.empty() && options.save_on_signal),
        seconds_to_save_(options.checkpoint.empty() ? 0 : options.save_every_seconds) {}

  unsigned own = 0;     // This rank's, which the others do not know of yet.
  unsigned agreed = 0;  // The same on all ranks.

  bool has(unsigned requests) const { return (agreed & requests) != 0; }
  bool stop_the_run() const { return (agreed & ~save_request) != 0; }
  StopSignals& signals() { return signals_; }

  /// Returns this rank's flags, for the step to carry.
  RequestFlags* before_step() {
    if (!listens_) return nullptr;
    ranks_meet_ = runner_.steps_to_meeting() == 1;
    const unsigned requests = pending();
    for (std::size_t bit = 0; bit < flags_.size(); ++bit) flags_[bit] = (requests >> bit & 1U) != 0;
    return &flags_;
  }

  /// A local step's counts reach only its own group, so after an averaging the ranks have to ask.
  void after_step(const StepResult& result) {
    if (!listens_) return;
    if (result.ranks == runner_.world().size()) {
      for (std::size_t bit = 0; bit < flags_.size(); ++bit) agreed |= flags_[bit] ? 1U << bit : 0;
      own = 0;
    } else if (ranks_meet_) {
      ask("the check of fit() for requests to save or stop");
    }
  }

  /// A collective.
  void ask(const char* purpose) {
    if (!listens_) return;
    for (const std::int64_t theirs : runner_.gather(pending(), purpose)) agreed |= static_cast<unsigned>(theirs);
    own = 0;
  }

  void note_save() {
    agreed &= ~save_request;
    last_save_ = Clock::now();
  }

 private:
  unsigned pending() const {
    const bool save_due = seconds_to_save_ > 0 && seconds_since(last_save_) >= seconds_to_save_;
    const int signal = signals_.received();
    return own | (save_due ? save_request : 0) | (signal == SIGTERM ? sigterm_request : 0) |
           (signal == SIGUSR1 ? sigusr1_request : 0);
  }

  Runner& runner_;
  bool listens_;
  StopSignals signals_;
  double seconds_to_save_;
  Clock::time_point last_save_ = Clock::now();

  // Of the step that is running.
  RequestFlags flags_{};
  bool ranks_meet_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
