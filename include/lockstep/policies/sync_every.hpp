// Gradients shared by all ranks, at every step.
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// One reduction a step, during the window's last backward. It is the default, and so has no name in `describe()`.
struct SyncEvery {
  static constexpr Declaration declaration{.name = "", .slot = Slot::sync, .traits = Trait::always_global};
};

/// One reduction for each batch that a window could hold. With `Sharded`, no whole gradient is ever kept.
struct SyncEveryBatch {
  static constexpr Declaration declaration{
      .name = "SyncEveryBatch", .slot = Slot::sync, .traits = Trait::always_global | Trait::reduces_each_batch};
};

}}  // namespace lockstep::LOCKSTEP_ABI
