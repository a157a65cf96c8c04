// Gradient clipping.
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Multiplies the whole reduced gradient by `min(1, max_norm / (norm + 1e-6))`, as `clip_grad_norm_` does.
struct ClipNorm {
  double max_norm = 0;

  static constexpr Declaration declaration{.name = "ClipNorm",
                                           .slot = Slot::clip,
                                           .needs_settings = true,
                                           .ops = {{.op = "clip",
                                                    .stage = Stage::clip,
                                                    .when = When::unless_skipped,
                                                    .needs = Fact::gradient | Fact::norm,
                                                    .meaning = "clip the gradient"}}};

  void fields(Fields& field) { field("max_norm", max_norm).above(0); }

  void run(At<Stage::clip>, const Step& step) const {
    const at::Tensor& norm = step.result().grad_norm;
    // On a GPU, a needless multiplication by 1 costs less than finding out.
    if (norm.is_cpu() && norm.item<double>() + 1e-6 <= max_norm) return;
    step.scale_gradient((max_norm / (norm + 1e-6)).clamp_max(1.0));
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
