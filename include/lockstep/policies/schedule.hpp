// Learning rates as a function of the clock.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each group's rate is its starting rate times `factor(trainer.steps())`.
struct Schedule {
  using Factor = std::function<double(std::int64_t)>;
  Factor factor = {};

  struct State {
    std::vector<double> starting_rates;  // By group, read when each first steps.
  } state = {};
};

namespace detail {

/// How far through `steps` steps a step is, from 0 to 1.
inline auto progress_through(const char* helper, std::int64_t steps) {
  if (steps < 1) fail({helper, " needs 1 step or more, not ", steps});
  return [steps](std::int64_t step) { return static_cast<double>(std::min(step, steps)) / static_cast<double>(steps); };
}

}  // namespace detail

/// Falls in a straight line from 1 to `last` over `steps` steps, and stays there.
inline Schedule::Factor linear(std::int64_t steps, double last = 0) {
  return [last, done = detail::progress_through("linear", steps)](std::int64_t step) {
    return 1 + (last - 1) * done(step);
  };
}

/// Falls along half a cosine from 1 to `last` over `steps` steps, and stays there.
inline Schedule::Factor cosine(std::int64_t steps, double last = 0) {
  return [last, done = detail::progress_through("cosine", steps)](std::int64_t step) {
    return last + (1 - last) * (1 + std::cos(std::numbers::pi * done(step))) / 2;
  };
}

/// Rises from 1 / `steps` to 1, so that no step is wasted at a rate of 0. Then `after` starts from its own step 0.
inline Schedule::Factor warmup(std::int64_t steps, Schedule::Factor after = {}) {
  if (steps < 0) detail::fail({"warmup needs 0 steps or more, not ", steps});
  return [steps, after = std::move(after)](std::int64_t step) {
    if (step < steps) return static_cast<double>(step + 1) / static_cast<double>(steps);
    return after ? after(step - steps) : 1.0;
  };
}

template <>
struct detail::Traits<Schedule> {
  static constexpr Slot slot = Slot::rate;
  static const char* title() { return "Schedule"; }
  static constexpr bool needs_settings = true;
  static constexpr void contribute(Spec& spec) { spec.schedule = true; }

  static void configure(const Schedule& policy, Settings& settings) {
    settings.policy(title());
    if (!policy.factor)
      fail({"Schedule has no factor; give it a function of the step, such as lockstep::cosine(1000)"});
  }

  static void run(Do<Op::set_rate>, Schedule& policy, Engine& engine, Communicator&) {
    const double factor = policy.factor(engine.steps);
    if (!(factor >= 0 && std::isfinite(factor)))
      fail({"Schedule's factor(", engine.steps, ") is ", factor, ", but must be finite and not negative"});
    set_rates(policy, engine, factor);
  }

  /// So that between steps the optimizer shows the rate of the next, as it does under PyTorch's schedulers. That step
  /// may never come, so its factor is not judged yet.
  static void run(Do<Op::next_rate>, Schedule& policy, Engine& engine, Communicator&) {
    try {
      set_rates(policy, engine, policy.factor(engine.steps));
    } catch (const std::exception&) {
      return;
    }
  }

  static Values save(Schedule& policy, Engine& engine) {
    Values values;
    const Strings names = engine.updater->group_names(engine.registry);
    for (std::size_t i = 0; i < policy.state.starting_rates.size(); ++i)
      values[names.at(i)] = policy.state.starting_rates[i];
    return values;
  }

  static void load(Schedule& policy, Engine& engine, const Values& values) {
    policy.state = {};
    for (const std::string& group : engine.updater->group_names(engine.registry)) {
      if (!values.contains(group)) break;
      policy.state.starting_rates.push_back(values.at(group).toDouble());
    }
  }

 private:
  static void set_rates(Schedule& policy, Engine& engine, double factor) {
    auto& groups = engine.updater->optimizer().param_groups();
    std::vector<double>& rates = policy.state.starting_rates;
    while (rates.size() < groups.size()) rates.push_back(groups[rates.size()].options().get_lr());
    for (std::size_t i = 0; i < groups.size(); ++i) groups[i].options().set_lr(rates[i] * factor);
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
