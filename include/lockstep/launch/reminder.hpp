// Saying what a rank waits for while it joins, long before the timeout.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <string>

#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline double seconds_before_reminder(double timeout) { return std::min(20.0, timeout / 2); }

/// Prints a warning after some time, unless it is destroyed first. For calls that block.
class Reminder {
 public:
  Reminder(double seconds, std::string warning) : warning_(std::move(warning)) {
    ::clock_gettime(CLOCK_REALTIME, &due_);
    due_.tv_sec += static_cast<std::time_t>(std::max(seconds, 1.0));
    ::sem_init(&cancelled_, 0, 0);
    started_ = ::pthread_create(&thread_, nullptr, run, this) == 0;
  }
  Reminder(const Reminder&) = delete;
  Reminder& operator=(const Reminder&) = delete;
  ~Reminder() {
    ::sem_post(&cancelled_);
    if (started_) ::pthread_join(thread_, nullptr);
    ::sem_destroy(&cancelled_);
  }

 private:
  static void* run(void* self) {
    Reminder& reminder = *static_cast<Reminder*>(self);
    while (::sem_timedwait(&reminder.cancelled_, &reminder.due_) != 0) {
      if (errno == EINTR) continue;
      warn({reminder.warning_});
      break;
    }
    return nullptr;
  }

  std::string warning_;
  timespec due_{};
  sem_t cancelled_{};
  pthread_t thread_{};
  bool started_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
