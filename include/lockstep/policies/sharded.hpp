// Sharded optimizer state, gradients and weights, as in ZeRO (Rajbhandari et al., 2020).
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

/// Weights are divided too, as in ZeRO-3, and each is gathered while an operator needs it.
struct FullySharded {
  std::int64_t unit_bytes = 8 << 20;  // Weights and gradients travel in units of about this size.
  std::int64_t min_bytes = 64 << 10;  // A smaller parameter stays whole.
  std::int64_t group_size = 0;        // If given, within groups of so many consecutive ranks.

  static constexpr Declaration declaration{
      .name = "FullySharded", .slot = Slot::state, .traits = Trait::shards_weights, .hooks = {.configure = true}};

  void fields(Fields& field) {
    field("unit_bytes", unit_bytes).at_least(1).fixed();
    field("min_bytes", min_bytes).at_least(0).fixed();
    field("group_size", group_size).at_least(0).fixed();
  }

  void configure(StepSettings& settings) const {
    settings.shard_ranks = group_size;
    settings.unit_bytes = unit_bytes;
    settings.min_sharded_bytes = min_bytes;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
