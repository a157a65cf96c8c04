// A barrier in shared memory, on which ranks spin briefly and then sleep.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Zeroed memory is a valid barrier. std::barrier and atomic::wait do not work between processes, nor time out.
class alignas(64) Barrier {
 public:
  /// Returns the ticket for `passed`.
  std::uint32_t arrive(int ranks) {
    const std::uint32_t ticket = generation_.load();
    if (arrived_.fetch_add(1) + 1 == ranks) {
      arrived_.store(0);
      generation_.fetch_add(1);
      if (sleepers_.load() > 0) ::syscall(SYS_futex, &generation_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
    return ticket;
  }

  bool passed(std::uint32_t ticket) const { return generation_.load() != ticket; }

  /// Waking from sleep takes longer than a small model's whole reduction, so a rank with a core to itself spins first.
  void spin(std::uint32_t ticket) const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    while (!passed(ticket) && std::chrono::steady_clock::now() < deadline) {
      for (int i = 0; i < 64 && !passed(ticket); ++i) relax();
    }
  }

  /// Sleeps for a tenth of a second at most.
  void sleep(std::uint32_t ticket) {
    const timespec limit{.tv_sec = 0, .tv_nsec = 100'000'000};
    sleepers_.fetch_add(1);
    ::syscall(SYS_futex, &generation_, FUTEX_WAIT, ticket, &limit, nullptr, 0);
    sleepers_.fetch_sub(1);
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<std::uint32_t> generation_;
  std::atomic<int> arrived_;
  std::atomic<int> sleepers_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
