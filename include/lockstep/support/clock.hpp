// Measuring and passing time.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <ctime>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline std::chrono::milliseconds milliseconds(double seconds) {
  return std::chrono::milliseconds(static_cast<std::int64_t>(seconds * 1000) + 1);
}

/// How long a loop has been polling. Time in which the process was suspended does not count, so a job that a scheduler
/// stops and continues does not time out.
class Stopwatch {
 public:
  /// A gap of more than a second between two calls counts as one second.
  double seconds() {
    const auto now = Clock::now();
    seconds_ += std::min(std::chrono::duration<double>(now - last_).count(), 1.0);
    last_ = now;
    return seconds_;
  }

  /// Sleeps between two polls: briefly at first, then up to a tenth of a second.
  void pause() {
    const timespec nap{.tv_sec = 0, .tv_nsec = static_cast<long>(std::clamp(seconds() / 10, 0.001, 0.1) * 1e9)};
    ::nanosleep(&nap, nullptr);
  }

 private:
  Clock::time_point last_ = Clock::now();
  double seconds_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
