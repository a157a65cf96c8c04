// Policies that users write.
#pragma once

#include <c10/util/Type.h>

#include <concepts>
#include <string>
#include <type_traits>
#include <vector>

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A type is a policy if it has `static constexpr Hooks hooks{...}`. Naming the hooks as well as defining them is what
/// makes a misspelt one a compiler error.
struct Hooks {
  bool before_update = false;
  bool after_step = false;
  bool save = false;
  bool load = false;
};

/// A tensor and its `name`.
using NamedTensor = detail::NamedTensor;

/// What a hook sees. It is valid during the call.
class Step {
 public:
  explicit Step(detail::Engine& engine) : engine_(engine) {}

  World& world() const { return engine_.world; }
  torch::optim::Optimizer& optimizer() const { return engine_.updater->optimizer(); }

  /// The trainer's clock. In `after_step` it includes this step.
  std::int64_t steps() const { return engine_.steps; }
  const StepResult& result() const { return engine_.step.result; }

  /// Those of the trained models, a tied one once.
  const std::vector<NamedTensor>& parameters() const { return engine_.registry.parameters(); }

  /// In `before_update`: the final gradients of the parameters that will be updated, which the hook may change in
  /// place, alike on all sharing ranks. Under `Sharded`, the part of each that is this rank's.
  std::vector<NamedTensor> gradients() const {
    std::vector<NamedTensor> all;
    if (!engine_.buckets) return all;
    for (const detail::Place& place : engine_.buckets->places) {
      if (place.used) all.push_back({parameters()[place.parameter].name, place.gradient});
    }
    std::reverse(all.begin(), all.end());
    return all;
  }

 private:
  detail::Engine& engine_;
};

namespace detail {

template <class P>
concept UserPolicy = std::is_class_v<P> && !std::is_const_v<P> && !ModelHandle<P> &&
                     requires { typename std::bool_constant<Hooks(P::hooks).save>; };

/// Whether a member of each name exists, whatever its signature. A template or an overload has no address, but is
/// callable.
template <class P>
constexpr Hooks defined_hooks() {
  return {.before_update = requires { &P::before_update; } || requires(P& p, const Step& s) { p.before_update(s); },
          .after_step = requires { &P::after_step; } || requires(P& p, const Step& s) { p.after_step(s); },
          .save = requires { &P::save; } || requires(P& p, const Step& s) { p.save(s); },
          .load = requires { &P::load; } || requires(P& p, const Step& s, const Values& v) { p.load(s, v); }};
}

template <class P>
concept Vetoes = requires(P& p, const Step& s) {
  { p.before_update(s) } -> std::same_as<bool>;
};

template <class P>
constexpr Hooks well_formed_hooks() {
  return {.before_update = Vetoes<P> ||
                           requires(P& p, const Step& s) {
                             { p.before_update(s) } -> std::same_as<void>;
                           },
          .after_step =
              requires(P& p, const Step& s) {
                { p.after_step(s) } -> std::same_as<void>;
              },
          .save =
              requires(P& p, const Step& s) {
                { p.save(s) } -> std::same_as<Values>;
              },
          .load =
              requires(P& p, const Step& s, const Values& v) {
                { p.load(s, v) } -> std::same_as<void>;
              }};
}

constexpr Fault hook_fault(Hooks declared, Hooks defined, Hooks well_formed) {
  for (const auto hook : {&Hooks::before_update, &Hooks::after_step, &Hooks::save, &Hooks::load}) {
    if (declared.*hook && !(defined.*hook)) return Fault::hook_missing;
    if (!(declared.*hook) && defined.*hook) return Fault::hook_undeclared;
    if (declared.*hook && !(well_formed.*hook)) return Fault::hook_signature;
  }
  return declared.save == declared.load ? Fault::none : Fault::hook_signature;
}

template <UserPolicy P>
struct Traits<P> {
  static constexpr Slot slot = Slot::hooks;
  static constexpr bool needs_settings = !std::default_initializable<P> || requires { requires P::needs_settings; };

  static constexpr void contribute(Spec& spec) {
    spec.refuse(hook_fault(P::hooks, defined_hooks<P>(), well_formed_hooks<P>()));
    spec.before_update = spec.before_update || P::hooks.before_update;
    spec.veto = spec.veto || Vetoes<P>;
    spec.after_step = spec.after_step || P::hooks.after_step;
  }

  /// What checkpoints know it by.
  static const char* title() {
    if constexpr (
        requires { static_cast<const char*>(P::name); } && requires { typename std::bool_constant<P::name[0] != 0>; }) {
      return P::name;
    } else {
      static const std::string type = c10::demangle(typeid(P).name());
      return type.c_str();
    }
  }

  static void configure(const P& policy, Settings& settings) {
    settings.policy(title());
    if constexpr (requires { declare_fields(policy, settings); }) declare_fields(policy, settings);
  }

  static void run(Do<Op::before_update>, P& policy, Engine& engine, Communicator&)
    requires(P::hooks.before_update)
  {
    if constexpr (Vetoes<P>) {
      if (!policy.before_update(Step(engine))) engine.step.vetoed = true;
    } else {
      policy.before_update(Step(engine));
    }
  }

  static void run(Do<Op::after_step>, P& policy, Engine& engine, Communicator&)
    requires(P::hooks.after_step)
  {
    policy.after_step(Step(engine));
  }

  static Values save(P& policy, Engine& engine)
    requires(P::hooks.save)
  {
    return policy.save(Step(engine));
  }

  static void load(P& policy, Engine& engine, const Values& values) { policy.load(Step(engine), values); }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
