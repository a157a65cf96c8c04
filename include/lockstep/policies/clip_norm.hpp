// Gradient clipping.
#pragma once

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Scales the whole reduced gradient down to `max_norm`, once a step, as `clip_grad_norm_` does.
struct ClipNorm {
  double max_norm = 0;
};

template <>
struct detail::Traits<ClipNorm> {
  static constexpr Slot slot = Slot::clip;
  static constexpr bool needs_settings = true;
  static constexpr void contribute(Spec& spec) { spec.clip = true; }

  static void configure(const ClipNorm& policy, Settings& settings) {
    settings.policy("ClipNorm");
    settings.field("max_norm", policy.max_norm, policy.max_norm > 0, "above 0");
  }

  static void run(Do<Op::clip>, ClipNorm& policy, Engine& engine, Communicator&) {
    const at::Tensor& norm = engine.step.result.grad_norm;
    // On a GPU, a needless multiplication by 1 costs less than finding out.
    if (norm.is_cpu() && norm.item<double>() + 1e-6 <= policy.max_norm) return;
    scale_gradient(engine, (policy.max_norm / (norm + 1e-6)).clamp_max(1.0));
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
