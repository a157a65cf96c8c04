// Learning rates as a function of the clock.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numbers>
#include <string>
#include <utility>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each group's rate is its starting rate times `factor(trainer.steps())`. Whatever else changes a rate between steps
/// rescales that group's schedule.
struct Schedule {
  using Factor = std::function<double(std::int64_t)>;
  Factor factor = {};

  struct State {
    struct Rates {
      double starting = 0;  // Read when the group first steps.
      double last = 0;      // As this policy left it.
    };
    std::map<std::pair<std::size_t, std::size_t>, Rates> groups = {};  // By `OptimizerGroup::place`.
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "Schedule",
      .slot = Slot::rate,
      .needs_settings = true,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "set_rate", .stage = Stage::rate, .meaning = "set this step's learning rates"},
              {.op = "next_rate",
               .stage = Stage::next_rate,
               .needs = Fact::new_clock,
               .meaning = "set the next step's learning rates"}}};

  void fields(Fields&) const {
    if (!factor) throw Error("Schedule has no factor; give it a function of the step, such as lockstep::cosine(1000)");
  }

  void run(At<Stage::rate>, const Step& step) {
    const double now = factor(step.steps());
    if (!is_valid(now)) {
      throw Error("Schedule's factor(" + std::to_string(step.steps()) + ") is " + std::to_string(now) +
                  ", but must be finite and not negative");
    }
    const bool first = state.groups.empty();
    follow_outside_changes(step);
    if (first && std::ranges::all_of(state.groups, [](const auto& entry) { return entry.second.starting == 0; })) {
      throw Error(
          "Schedule starts from a learning rate of 0, which no factor can raise; if an earlier schedule ran down to "
          "it, set the optimizer's rate first");
    }
    set_rates(step, now);
  }

  /// So that between steps the optimizer shows the rate of the next, as it does under PyTorch's schedulers. That step
  /// may never come, so a factor that fails is no error yet.
  void run(At<Stage::next_rate>, const Step& step) {
    const double next = factor_or_nan(step.steps());
    if (is_valid(next)) return set_rates(step, next);
    for (const OptimizerGroup& group : step.optimizer_groups())
      state.groups.at(group.place).last = group.options->get_lr();
  }

  Values save(const Step& step) const {
    Values values{{factor_key, factor_or_nan(step.steps())}, {steps_key, step.steps()}};
    for (const OptimizerGroup& group : step.optimizer_groups()) {
      if (!state.groups.contains(group.place)) continue;
      const State::Rates& rates = state.groups.at(group.place);
      values[group.name] = rates.starting;
      values[shown_prefix + group.name] = group.options->get_lr();
      values[last_prefix + group.name] = rates.last;
    }
    return values;
  }

  /// A group whose rate is not the saved one has been given another by the program, and its schedule starts from that.
  void load(const Step& step, const Values& values) {
    const double given = values.contains(steps_key) ? factor_or_nan(values.at(steps_key).toInt()) : NAN;
    follow_outside_changes(step);
    const auto own = std::exchange(state.groups, {});
    for (const OptimizerGroup& group : step.optimizer_groups()) {
      if (!values.contains(group.name)) continue;
      const auto saved = [&](const char* prefix) {
        const auto found = values.find(prefix + group.name);
        return found == values.end() ? group.options->get_lr() : found->second.toDouble();
      };
      const bool chosen = saved(shown_prefix) != group.options->get_lr();
      const double starting = chosen ? own.at(group.place).starting : saved("");
      if (chosen && is_valid(given)) group.options->set_lr(starting * given);
      state.groups[group.place] = {.starting = starting, .last = chosen ? group.options->get_lr() : saved(last_prefix)};
    }
    if (!values.contains(factor_key)) return;
    const double saved = values.at(factor_key).toDouble();
    if (std::abs(saved - given) > 1e-9 * saved) {
      step.warn("the checkpoint was saved under another Schedule, whose factor was " + std::to_string(saved) +
                "; this run keeps its own, which gives " + std::to_string(given));
    }
  }

 private:
  // No parameter's name starts with a dot.
  static constexpr const char* last_prefix = ".last/";
  static constexpr const char* shown_prefix = ".shown/";
  static constexpr const char* factor_key = ".factor";
  static constexpr const char* steps_key = ".steps";

  static bool is_valid(double value) { return value >= 0 && std::isfinite(value); }

  double factor_or_nan(std::int64_t steps) const {
    try {
      return factor(steps);
    } catch (const std::exception&) {
      return NAN;
    }
  }

  void follow_outside_changes(const Step& step) {
    const auto before = std::exchange(state.groups, {});
    for (const OptimizerGroup& group : step.optimizer_groups()) {
      const double rate = group.options->get_lr();
      double starting = rate;
      if (before.contains(group.place)) {
        const State::Rates& known = before.at(group.place);
        if (rate == known.last) {
          starting = known.starting;
        } else if (known.last > 0) {  // A rate of 0 has no scale to keep.
          starting = known.starting * (rate / known.last);
        }
      }
      state.groups[group.place] = {.starting = starting, .last = rate};
    }
  }

  void set_rates(const Step& step, double by) {
    for (const OptimizerGroup& group : step.optimizer_groups()) {
      State::Rates& rates = state.groups.at(group.place);
      group.options->set_lr(rates.starting * by);
      rates.last = group.options->get_lr();
    }
  }
};

namespace algorithms {

inline void require_steps(const char* helper, std::int64_t steps, std::int64_t least) {
  if (steps >= least) return;
  throw Error(std::string(helper) + (least == 1 ? " needs 1 step" : " needs 0 steps") + " or more, not " +
              std::to_string(steps));
}

/// How far through `steps` steps a step is, from 0 to 1.
inline double progress(std::int64_t step, std::int64_t steps) {
  return static_cast<double>(std::min(step, steps)) / static_cast<double>(steps);
}

}  // namespace algorithms

/// Falls in a straight line from 1 to `last` over `steps` steps, and stays there.
inline Schedule::Factor linear(std::int64_t steps, double last = 0) {
  algorithms::require_steps("linear", steps, 1);
  return [=](std::int64_t step) { return 1 + (last - 1) * algorithms::progress(step, steps); };
}

/// Falls along half a cosine from 1 to `last` over `steps` steps, and stays there.
inline Schedule::Factor cosine(std::int64_t steps, double last = 0) {
  algorithms::require_steps("cosine", steps, 1);
  return [=](std::int64_t step) {
    return last + (1 - last) * (1 + std::cos(std::numbers::pi * algorithms::progress(step, steps))) / 2;
  };
}

/// Starts at 1, and is multiplied by `gamma` after every `period` steps, as PyTorch's StepLR.
inline Schedule::Factor step_decay(std::int64_t period, double gamma = 0.1) {
  algorithms::require_steps("step_decay", period, 1);
  return [=](std::int64_t step) { return std::pow(gamma, step / period); };
}

/// Rises from 1 / `steps` to 1, so that no step is wasted at a rate of 0. Then `after` starts from its own step 0.
inline Schedule::Factor warmup(std::int64_t steps, Schedule::Factor after = {}) {
  algorithms::require_steps("warmup", steps, 0);
  return [steps, after = std::move(after)](std::int64_t step) {
    if (step < steps) return static_cast<double>(step + 1) / static_cast<double>(steps);
    return after ? after(step - steps) : 1.0;
  };
}

}}  // namespace lockstep::LOCKSTEP_ABI
