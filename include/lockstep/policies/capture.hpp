// Passes as CUDA graphs, so that the host launches two graphs in place of each kernel.
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Records the forward and backward for a shape of batch, and replays them for later batches of that shape. Reduction
/// and update stay outside the graphs. On the CPU it does nothing.
struct Capture {
  std::int64_t shapes = 4;  // How many are recorded. Batches of other shapes run as usual.

  static constexpr Declaration declaration{
      .name = "Capture", .traits = Trait::captures_passes, .hooks = {.configure = true}};

  void fields(Fields& field) { field("shapes", shapes).at_least(1); }
  void configure(StepSettings& settings) const { settings.captured_shapes = shapes; }
};

}}  // namespace lockstep::LOCKSTEP_ABI
