// Catching the signals with which a scheduler announces the end of a job.
#pragma once

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <exception>

#include "lockstep/support/guards.hpp"
#include "lockstep/support/interrupted.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// While it lives, SIGTERM and SIGUSR1 are only noted. One that nobody has acknowledged is delivered at its end.
class StopSignals : Immovable {
 public:
  explicit StopSignals(bool enabled) : enabled_(enabled) {
    if (!enabled) return;
    struct sigaction action{};
    action.sa_flags = SA_RESTART;
    action.sa_handler = [](int number) { pending() = number; };
    for (std::size_t i = 0; i < numbers.size(); ++i) ::sigaction(numbers[i], &action, &previous_[i]);
  }

  ~StopSignals() {
    if (!enabled_) return;
    for (std::size_t i = 0; i < numbers.size(); ++i) ::sigaction(numbers[i], &previous_[i], nullptr);
    const int number = pending().exchange(0);
    // An exception ends the run too, and its message must not be lost.
    if (number != 0 && !acknowledged_ && std::uncaught_exceptions() == 0) std::raise(number);
  }

  /// Its number, or 0.
  int received() const { return enabled_ ? pending().load() : 0; }

  /// With the status that the signal would have given it.
  [[noreturn]] void end_process(int signal) {
    enabled_ = false;
    ignore_stop_signals();
    if (launch_body_runs) throw Interrupted{signal};
    std::exit(Interrupted{signal}.exit_status());  // NOLINT(concurrency-mt-unsafe)
  }

  /// A signal to a whole process group comes twice, since the launcher passes its own on. This waits the second out.
  void acknowledge() {
    acknowledged_ = true;
    timespec left{.tv_sec = 0, .tv_nsec = 250'000'000};
    while (::nanosleep(&left, &left) != 0) continue;
  }

 private:
  static constexpr std::array numbers{SIGTERM, SIGUSR1};

  static std::atomic<int>& pending() {
    static std::atomic<int> number{0};
    return number;
  }

  bool enabled_;
  bool acknowledged_ = false;
  std::array<struct sigaction, numbers.size()> previous_{};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
