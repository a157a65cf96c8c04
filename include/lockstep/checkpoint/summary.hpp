// What a checkpoint's manifest says about one trainer.
#pragma once

#include <cstdint>
#include <string>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The same on all ranks.
struct CheckpointSummary {
  std::int64_t steps = 0;
  /// This many consecutive ranks shared the last gradient, and so have the same weights.
  std::int64_t group_size = 1;
  /// This many consecutive ranks hold one optimizer state between them. It divides the number of ranks.
  std::int64_t shard_size = 1;
  /// Any text, by which a trainer tells whether the optimizer section is of its kind.
  std::string optimizer = {};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
