// Small guards that several parts use.
#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <utility>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

/// Sets a flag for as long as it lives.
class FlagGuard : Immovable {
 public:
  explicit FlagGuard(bool& flag) : flag_(flag), before_(std::exchange(flag, true)) {}
  ~FlagGuard() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

/// The trainer's own arithmetic is neither recorded nor autocast, whatever the caller has turned on.
struct PlainMath {
  at::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
