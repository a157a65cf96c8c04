// How much a rank has communicated.
#pragma once

#include <cstdint>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// What this rank has handed to collectives so far. `bytes` is their payload; how much of it crosses a wire depends on
/// the transport and the number of ranks.
struct Traffic {
  std::int64_t collectives = 0;
  std::int64_t bytes = 0;
};

}}  // namespace lockstep::LOCKSTEP_ABI
