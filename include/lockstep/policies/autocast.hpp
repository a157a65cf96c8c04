// Mixed precision (Micikevicius et al., 2018).
#pragma once

#include <algorithm>

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Runs each forward under autocast to `torch::kBFloat16` or `torch::kFloat16`.
template <at::ScalarType Type>
struct Autocast {};

/// fp16 needs its loss scaled. The scale halves at an overflow, which skips the step, and doubles after
/// `growth_interval` steps without one.
template <>
struct Autocast<at::kHalf> {
  double initial_scale = 65536;
  std::int64_t growth_interval = 2000;

  struct State {
    double scale = 0;  // 0 until it first adapts.
    std::int64_t good_steps = 0;
  } state = {};

  double scale() const { return state.scale > 0 ? state.scale : initial_scale; }
};

template <at::ScalarType Type>
struct detail::Traits<Autocast<Type>> {
  static constexpr Slot slot = Slot::precision;
  static constexpr void contribute(Spec& spec) { spec.autocast = precision_of(Type); }

  static void configure(const Autocast<Type>&, Settings& settings) {
    settings.policy("Autocast<kBFloat16>");
    settings.autocast = Type;
  }
};

template <>
struct detail::Traits<Autocast<at::kHalf>> {
  using Policy = Autocast<at::kHalf>;
  static constexpr Slot slot = Slot::precision;
  static const char* title() { return "Autocast<kFloat16>"; }
  static constexpr void contribute(Spec& spec) { spec.autocast = Precision::float16; }

  static void configure(const Policy& policy, Settings& settings) {
    settings.policy(title());
    settings.field("initial_scale", policy.initial_scale, policy.initial_scale > 0 && policy.initial_scale <= most,
                   "above 0, up to 2^64");
    settings.count("growth_interval", policy.growth_interval, 1);
    settings.autocast = at::kHalf;
    settings.loss_scale = policy.scale();
    settings.skips_overflow = true;
  }

  static void run(Do<Op::adapt_scale>, Policy& policy, Engine& engine, Communicator&) {
    if (engine.step.result.skipped) return;
    if (!gradient_is_finite(engine)) {
      engine.step.result.skipped = true;
      // Neither a bad loss nor an overflow with no scale left is the scaler's doing.
      engine.step.scaler_skip = policy.scale() > 1 && loss_is_finite(engine);
      policy.state = {.scale = std::max(policy.scale() / 2, least)};
    } else if (++policy.state.good_steps >= policy.growth_interval) {
      policy.state = {.scale = std::min(policy.scale() * 2, most)};
    }
  }

  static Values save(Policy& policy, Engine&) {
    return {{"scale", policy.scale()}, {"good_steps", policy.state.good_steps}};
  }
  static void load(Policy& policy, Engine&, const Values& values) {
    policy.state = {.scale = values.at("scale").toDouble(), .good_steps = values.at("good_steps").toInt()};
  }

 private:
  // A run of bad batches must not take the scale to where every gradient is zero.
  static constexpr double least = 0x1p-10;
  static constexpr double most = 0x1p64;
};

}}  // namespace lockstep::LOCKSTEP_ABI
