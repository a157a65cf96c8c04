// A list of policies: its spec, its models, and calling each policy in the order written.
#pragma once

#include <concepts>
#include <tuple>
#include <type_traits>

#include "lockstep/plan/rules.hpp"
#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

template <class T, class... Ts>
inline constexpr int occurrences = (0 + ... + (std::is_same_v<T, Ts> ? 1 : 0));

template <class... Ps>
constexpr Spec spec_of() {
  Spec spec;
  ((spec.take(Traits<Ps>::slot), Traits<Ps>::contribute(spec)), ...);
  if (((Traits<Ps>::slot == Slot::hooks && occurrences<Ps, Ps...> > 1) || ...)) spec.refuse(Fault::policy_repeated);
  return spec;
}

/// Stands in for the models of a refused list, so that no second error follows the first.
struct NoModels {
  NoModels(const auto&...) {}
  static std::vector<Role> roles() { return {}; }
  template <class...>
  static constexpr bool accepts = false;
};

template <class... Ps>
struct ModelsIn : std::type_identity<NoModels> {};

template <class P, class... Ps>
struct ModelsIn<P, Ps...> : ModelsIn<Ps...> {};

template <class P, class... Ps>
  requires(Traits<P>::slot == Slot::models)
struct ModelsIn<P, Ps...> : std::type_identity<typename Traits<P>::Models> {};

/// A policy's part in checkpoints.
struct Persistent {
  std::string title;
  std::function<Values()> save;
  std::function<void(const Values&)> load;
};

/// The policy objects of a trainer. A model's place is held by `None`.
template <class... Ps>
class Policies {
 public:
  template <class... Given>
  static constexpr Fault fault_in_settings() {
    if (((occurrences<Given, Ps..., None> == 0) || ...)) return Fault::stray_setting;
    if (((occurrences<Given, Given...> > 1 && !std::is_same_v<Given, None>) || ...)) return Fault::setting_repeated;
    if (((needs_settings<Ps> && occurrences<Ps, Given...> == 0) || ...)) return Fault::setting_missing;
    return Fault::none;
  }

  template <class... Given>
  explicit Policies([[maybe_unused]] Given... given) : policies_(pick<Ps>(given...)...) {}

  template <class P>
  static constexpr bool has = occurrences<P, Ps...> == 1;

  template <class P>
  P& get() {
    if constexpr (has<P>) {
      return std::get<P>(policies_);
    } else {
      std::terminate();  // The trainer has reported it.
    }
  }

  void configure(Settings& settings) {
    each([&]<class P>(P& policy) {
      if constexpr (requires { Traits<P>::configure(policy, settings); }) Traits<P>::configure(policy, settings);
    });
  }

  /// The op's executor is in the policies that claim it, or else in the engine.
  template <Op O>
  void run(Engine& engine, Communicator& group) {
    if constexpr ((executes<Ps, O> || ...)) {
      each([&]<class P>(P& policy) {
        if constexpr (executes<P, O>) Traits<P>::run(Do<O>{}, policy, engine, group);
      });
    } else {
      detail::run(Do<O>{}, engine, group);
    }
  }

  void unwind(Engine& engine) {
    each([&]<class P>(P& policy) {
      if constexpr (requires { Traits<P>::unwind(policy, engine); }) Traits<P>::unwind(policy, engine);
    });
  }

  std::vector<Persistent> persistent(Engine& engine) {
    std::vector<Persistent> all;
    each([&]<class P>(P& policy) {
      if constexpr (requires { Traits<P>::save(policy, engine); }) {
        all.push_back({Traits<P>::title(), [&] { return Traits<P>::save(policy, engine); },
                       [&](const Values& values) { Traits<P>::load(policy, engine, values); }});
      }
    });
    return all;
  }

 private:
  template <class P>
  static constexpr bool needs_settings = requires { requires Traits<P>::needs_settings; };

  template <class P, Op O>
  static constexpr bool executes =
      requires(P& policy, Engine& engine, Communicator& group) { Traits<P>::run(Do<O>{}, policy, engine, group); };

  template <class P>
  static P pick() {
    if constexpr (std::default_initializable<P>) {
      return P{};
    } else {
      std::terminate();  // The constructor has reported the missing setting.
    }
  }

  template <class P, class First, class... Rest>
  static P pick(First& first, Rest&... rest) {
    if constexpr (std::is_same_v<P, First>) {
      return std::move(first);
    } else {
      return pick<P>(rest...);
    }
  }

  void each(const auto& visit) {
    std::apply([&](auto&... policy) { (visit(policy), ...); }, policies_);
  }

  std::tuple<Ps...> policies_;
};

template <class... Ps>
struct Composition {
  static constexpr Spec asked = spec_of<Ps...>();
  static constexpr Fault fault =
      first_fault(asked) == Fault::none && asked.count(Slot::models) == 0 ? Fault::no_model : first_fault(asked);
  static constexpr bool valid = fault == Fault::none;

  static constexpr Spec spec = valid ? asked : Spec{};
  using Models = std::conditional_t<valid, typename ModelsIn<Ps...>::type, NoModels>;
  using Objects = Policies<std::conditional_t<valid && Traits<Ps>::slot != Slot::models, Ps, None>...>;
};

}  // namespace detail

/// Whether these policies can be combined, with or without a model among them. It never fails to compile.
template <class... Ps>
inline constexpr bool composable = detail::first_fault(detail::spec_of<Ps...>()) == detail::Fault::none;

}}  // namespace lockstep::LOCKSTEP_ABI
