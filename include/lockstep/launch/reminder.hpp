// Saying what a rank waits for while it joins, long before the timeout.
#pragma once

#include <algorithm>
#include <string>

#include <condition_variable>
#include <mutex>
#include "lockstep/support/clock.hpp"
#include "lockstep/support/on_demand.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline double seconds_before_reminder(double timeout) { return std::min(20.0, timeout / 2); }

/// Prints a warning after some time, unless it is destroyed first. For calls that block.
class Reminder {
 public:
  Reminder(double seconds, std::string warning)
      : thread_(start_thread([this, seconds, warning = std::move(warning)] {
          std::unique_lock lock(mutex_);
          if (!wake_.wait_for(lock, milliseconds(std::max(seconds, 1.0)), [&] { return cancelled_; })) warn({warning});
        })) {}

  ~Reminder() {
    std::unique_lock lock(mutex_);
    cancelled_ = true;
    lock.unlock();
    wake_.notify_one();
    thread_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  bool cancelled_ = false;
  std::thread thread_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
