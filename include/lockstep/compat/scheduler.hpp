// The count of steps that LibTorch's schedulers keep to themselves.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline unsigned& step_count_of(torch::optim::LRScheduler& scheduler) {
  // A derived class may name a protected member, and the pointer to it is good for any scheduler.
  struct Derived : torch::optim::LRScheduler {
    static auto member() { return &Derived::step_count_; }
  };
  return scheduler.*Derived::member();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
