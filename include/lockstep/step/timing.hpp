// Where a trainer's time goes.
#pragma once

#include <ATen/record_function.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "lockstep/support/clock.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Seconds that this rank's host has spent in steps. A GPU works on behind the host; use the profiler to see that.
struct Timing {
  double forward = 0;
  double backward = 0;
  double waiting = 0;  // In collectives: for the data, and for slower ranks.
  double update = 0;
  double total = 0;  // With the rest of the step, such as policies and hooks.
  std::int64_t steps = 0;

  [[gnu::cold]] std::string summary() const {
    const auto share = [&](double seconds) { return total > 0 ? 100 * seconds / total : 0.0; };
    std::array<char, 256> line{};
    std::snprintf(line.data(), line.size(),
                  "%lld steps of %.3f ms: forward %.0f%%, backward %.0f%%, waiting %.0f%%, update %.0f%%, other %.0f%%",
                  static_cast<long long>(steps), steps > 0 ? 1000 * total / static_cast<double>(steps) : 0.0,
                  share(forward), share(backward), share(waiting), share(update),
                  share(total - forward - backward - waiting - update));
    return line.data();
  }
};

namespace detail {

/// Adds its lifetime to a sum, and shows by name in PyTorch's profiler.
class Phase : Immovable {
 public:
  Phase(const char* name, double& seconds) : seconds_(seconds) {
    if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
      record_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
      record_->before(name);
    }
  }
  ~Phase() { seconds_ += seconds_since(start_); }

 private:
  double& seconds_;
  std::unique_ptr<at::RecordFunction> record_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
