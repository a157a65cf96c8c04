// Gradients shared by all ranks, at every step.
#pragma once

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// One reduction a step, during the window's last backward. The default.
struct SyncEvery {};

/// One reduction for each batch that a window could hold. With `Sharded`, no whole gradient is kept between batches.
struct SyncEveryBatch {};

template <>
struct detail::Traits<SyncEvery> {
  static constexpr Slot slot = Slot::sync;
  static constexpr void contribute(Spec& spec) { spec.sync = Sync::every; }
};

template <>
struct detail::Traits<SyncEveryBatch> {
  static constexpr Slot slot = Slot::sync;
  static constexpr void contribute(Spec& spec) { spec.sync = Sync::every_batch; }

  static void configure(const SyncEveryBatch&, Settings& settings) {
    settings.policy("SyncEveryBatch");
    settings.reduce_each = true;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
