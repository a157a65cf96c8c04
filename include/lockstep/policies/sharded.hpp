// Sharded optimizer state and gradients, as in ZeRO (Rajbhandari et al., 2020).
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each rank receives the gradient of its shard, keeps the optimizer state for it, updates it and hands it out.
struct Sharded {
  static constexpr Declaration declaration{.name = "Sharded", .slot = Slot::state, .traits = Trait::shards_world};
};

/// `Sharded` within groups of consecutive ranks, and replicated across them. With a local policy, `group_size` must
/// divide that policy's.
struct HybridSharded {
  std::int64_t group_size = 0;

  static constexpr Declaration declaration{.name = "HybridSharded",
                                           .slot = Slot::state,
                                           .needs_settings = true,
                                           .traits = Trait::shards,
                                           .hooks = {.configure = true}};

  void fields(Fields& field) { field("group_size", group_size).divides_world().fixed(); }
  void configure(StepSettings& settings) const { settings.shard_ranks = group_size; }
};

}}  // namespace lockstep::LOCKSTEP_ABI
