// Mixed precision (Micikevicius et al., 2018).
#pragma once

#include <algorithm>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Runs each forward under autocast to `torch::kBFloat16` or `torch::kFloat16`.
template <at::ScalarType Type>
struct Autocast {
  static constexpr Declaration declaration{.name = "Autocast<kBFloat16>",
                                           .slot = Slot::precision,
                                           .valid = Type == at::kBFloat16,
                                           .hooks = {.configure = true}};
  static void refuse() {
    static_assert(Type == at::kBFloat16,
                  "lockstep: Autocast and Compress take a 16-bit type. Write torch::kBFloat16 or torch::kFloat16.");
  }

  static void configure(StepSettings& settings) { settings.autocast = Type; }
};

/// fp16 needs its loss scaled. The scale halves at an overflow, which skips the step, and doubles after
/// `growth_interval` steps without one.
template <>
struct Autocast<at::kHalf> {
  double initial_scale = 65536;
  std::int64_t growth_interval = 2000;

  struct State {
    double scale = 0;  // 0 until it first adapts.
    std::int64_t good_steps = 0;
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{.name = "Autocast<kFloat16>",
                                           .slot = Slot::precision,
                                           .traits = Trait::skips_non_finite,
                                           .hooks = {.save = true, .load = true, .configure = true},
                                           .ops = {{.op = "adapt_scale",
                                                    .stage = Stage::scale,
                                                    .when = When::unless_skipped,
                                                    .needs = Fact::norm,
                                                    .may_skip = true,
                                                    .meaning = "skip on overflow, and adapt the loss scale"}}};

  double scale() const { return state.scale > 0 ? state.scale : initial_scale; }

  void fields(Fields& field) {
    field("initial_scale", initial_scale).must(initial_scale > 0 && initial_scale <= most, "above 0, up to 2^64");
    field("growth_interval", growth_interval).at_least(1);
  }

  void configure(StepSettings& settings) const {
    settings.autocast = at::kHalf;
    settings.loss_scale = scale();
  }

  void run(At<Stage::scale>, const Step& step) {
    if (!step.gradient_is_finite()) {
      // Neither a bad loss nor an overflow with no scale left is the scaler's doing.
      step.skip(/*routine=*/scale() > 1 && step.loss_is_finite());
      state = State{.scale = std::max(scale() / 2, least)};
    } else if (++state.good_steps >= growth_interval) {
      state = State{.scale = std::min(scale() * 2, most)};
    }
  }

  Values save(const Step&) const { return {{"scale", scale()}, {"good_steps", state.good_steps}}; }
  void load(const Step&, const Values& values) {
    state = State{.scale = values.at("scale").toDouble(), .good_steps = values.at("good_steps").toInt()};
  }

 private:
  // A run of bad batches must not take the scale to where every gradient is zero.
  static constexpr double least = 0x1p-10;
  static constexpr double most = 0x1p64;
};

}}  // namespace lockstep::LOCKSTEP_ABI
