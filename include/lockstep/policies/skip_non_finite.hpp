// Surviving a bad batch.
#pragma once

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A NaN or inf in the loss or the gradient skips the update on all sharing ranks, and restores the buffers. More than
/// `max_in_a_row` such steps in a row throw.
struct SkipNonFinite {
  std::int64_t max_in_a_row = 10;

  struct State {
    std::int64_t in_a_row = 0;
    detail::Snapshot buffers;
  } state = {};
};

template <>
struct detail::Traits<SkipNonFinite> {
  static constexpr Slot slot = Slot::finite;
  static const char* title() { return "SkipNonFinite"; }
  static constexpr void contribute(Spec& spec) { spec.skip_non_finite = true; }

  static void configure(const SkipNonFinite& policy, Settings& settings) {
    settings.policy(title());
    settings.count("max_in_a_row", policy.max_in_a_row, 0);
    settings.skips_overflow = true;
  }

  static void run(Do<Op::keep_buffers>, SkipNonFinite& policy, Engine& engine, Communicator&) {
    policy.state.buffers.take(engine.registry.all_buffers());
  }

  static void run(Do<Op::skip_non_finite>, SkipNonFinite& policy, Engine& engine, Communicator&) {
    if (gradient_is_finite(engine) && loss_is_finite(engine)) {
      if (!engine.step.result.skipped) policy.state.in_a_row = 0;
      return;
    }
    engine.step.result.skipped = true;
    policy.state.buffers.restore(engine.registry.all_buffers());
    if (!engine.step.scaler_skip && ++policy.state.in_a_row > policy.max_in_a_row) {
      fail({policy.state.in_a_row, " steps in a row had a NaN or inf, up to step ", engine.steps + 1,
            "; SkipNonFinite's max_in_a_row is ", policy.max_in_a_row});
    }
  }

  static Values save(SkipNonFinite& policy, Engine&) { return {{"in_a_row", policy.state.in_a_row}}; }
  static void load(SkipNonFinite& policy, Engine&, const Values& values) {
    policy.state.in_a_row = values.at("in_a_row").toInt();
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
