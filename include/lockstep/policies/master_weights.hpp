// Training 16-bit parameters (Micikevicius et al., 2018).
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// 16-bit parameters are updated through 32-bit copies, with 32-bit optimizer state. The copies are sharded and saved.
struct MasterWeights {
  static constexpr Declaration declaration{.name = "MasterWeights", .traits = Trait::master_weights};
};

}}  // namespace lockstep::LOCKSTEP_ABI
