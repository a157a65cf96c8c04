// Lowering the learning rates when a metric has stopped improving, by the rule of PyTorch's ReduceLROnPlateau.
#pragma once

#include <algorithm>
#include <cmath>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// After more than `patience` values in a row that do not beat the best by the fraction `threshold`, each rate is
/// multiplied by `factor`, down to `min_lr`. The next `cooldown` values do not count against it.
struct ReduceOnPlateau {
  double factor = 0.1;
  std::int64_t patience = 10;
  double threshold = 1e-4;
  std::int64_t cooldown = 0;
  double min_lr = 0;
  bool maximize = false;

  struct State {
    double best = NAN;  // NaN until there is one.
    std::int64_t bad_values = 0;
    std::int64_t cooldown_left = 0;
    std::int64_t reductions_due = 0;
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "ReduceOnPlateau",
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "reduce_rate", .stage = Stage::prepare, .meaning = "lower the learning rates after a plateau"}}};

  /// Give it the same value on all ranks. A reduction takes effect at the next step.
  void observe(double value) {
    if (improves(value)) {
      state.best = value;
      state.bad_values = 0;
    } else {
      ++state.bad_values;
    }
    if (state.cooldown_left > 0) {
      --state.cooldown_left;
      state.bad_values = 0;
    }
    if (state.bad_values <= patience) return;
    ++state.reductions_due;
    state.cooldown_left = cooldown;
    state.bad_values = 0;
  }

  void fields(Fields& field) {
    field("factor", factor).must(factor > 0 && factor < 1, "above 0 and below 1");
    field("patience", patience).at_least(0);
    field("threshold", threshold).at_least(0);
    field("cooldown", cooldown).at_least(0);
    field("min_lr", min_lr).at_least(0);
    field("maximize", maximize);
  }

  void run(At<Stage::prepare>, const Step& step) {
    for (; state.reductions_due > 0; --state.reductions_due) {
      for (const OptimizerGroup& group : step.optimizer_groups()) {
        const double rate = group.options->get_lr();
        group.options->set_lr(std::min(rate, std::max(rate * factor, min_lr)));
      }
    }
  }

  Values save(const Step&) const {
    return {{"best", state.best},
            {"bad_values", state.bad_values},
            {"cooldown_left", state.cooldown_left},
            {"reductions_due", state.reductions_due}};
  }

  void load(const Step&, const Values& values) {
    state = State{values.at("best").toDouble(), values.at("bad_values").toInt(), values.at("cooldown_left").toInt(),
                  values.at("reductions_due").toInt()};
  }

 private:
  bool improves(double value) const {
    if (std::isnan(state.best)) return maximize ? value > -HUGE_VAL : value < HUGE_VAL;
    return maximize ? value > state.best * (1 + threshold) : value < state.best * (1 - threshold);
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
