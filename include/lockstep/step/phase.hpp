// Timing a part of the step.
#pragma once

#include <ATen/record_function.h>

#include <memory>

#include "lockstep/support/clock.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Adds its lifetime to a sum, and shows by name in PyTorch's profiler.
class Phase {
 public:
  Phase(const char* name, double& seconds) : seconds_(seconds) {
    if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
      record_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
      record_->before(name);
    }
  }
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  ~Phase() { seconds_ += seconds_since(start_); }

 private:
  double& seconds_;
  std::unique_ptr<at::RecordFunction> record_;
  Clock::time_point start_ = Clock::now();
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
