// Surviving a bad batch.
#pragma once

#include <string>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A NaN or inf in the loss or the gradient skips the update on all sharing ranks, and restores the buffers. More than
/// `max_in_a_row` such steps in a row throw.
struct SkipNonFinite {
  std::int64_t max_in_a_row = 10;

  struct State {
    std::int64_t in_a_row = 0;
    Snapshot buffers = {};
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "SkipNonFinite",
      .slot = Slot::finite,
      .traits = Trait::skips_non_finite,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "keep_buffers", .stage = Stage::prepare, .meaning = "copy the buffers, in case of a skip"},
              {.op = "skip_non_finite",
               .stage = Stage::skip,
               .needs = Fact::norm,
               .may_skip = true,
               .meaning = "skip on NaN or inf"}}};

  void fields(Fields& field) { field("max_in_a_row", max_in_a_row).at_least(0); }

  void run(At<Stage::prepare>, const Step& step) { state.buffers.take(step.all_buffers()); }

  void run(At<Stage::skip>, const Step& step) {
    if (step.gradient_is_finite() && step.loss_is_finite()) {
      if (!step.result().skipped) state.in_a_row = 0;
      return;
    }
    step.skip();
    state.buffers.restore(step.all_buffers());
    if (step.skip_is_routine() || ++state.in_a_row <= max_in_a_row) return;
    throw Error(std::to_string(state.in_a_row) + " steps in a row had a NaN or inf, up to step " +
                std::to_string(step.number()) + "; SkipNonFinite's max_in_a_row is " + std::to_string(max_in_a_row));
  }

  Values save(const Step&) const { return {{"in_a_row", state.in_a_row}}; }
  void load(const Step&, const Values& values) { state.in_a_row = values.at("in_a_row").toInt(); }
};

}}  // namespace lockstep::LOCKSTEP_ABI
