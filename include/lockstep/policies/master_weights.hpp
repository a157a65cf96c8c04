// Training 16-bit parameters (Micikevicius et al., 2018).
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Every trainer updates 16-bit parameters through 32-bit copies, with 32-bit optimizer state, unless this turns them
/// off.
struct MasterWeights {
  bool enabled = true;

  static constexpr Declaration declaration{.name = "MasterWeights", .hooks = {.configure = true}};

  void fields(Fields& field) const { field("enabled", enabled).fixed(); }
  void configure(StepSettings& settings) const { settings.master_weights = enabled; }
};

}}  // namespace lockstep::LOCKSTEP_ABI
