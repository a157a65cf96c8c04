// A list of policies: its declarations, its first fault, its models and its objects.
#pragma once

#include <array>
#include <concepts>
#include <tuple>
#include <type_traits>

#include "lockstep/compose/model_handles.hpp"
#include "lockstep/compose/policy_reader.hpp"
#include "lockstep/plan/rules.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

template <class T, class... Ts>
inline constexpr int occurrences = (0 + ... + (std::is_same_v<T, Ts> ? 1 : 0));

template <class T>
constexpr Declaration declaration_of() {
  if constexpr (StandsForModels<T>) {
    return {.slot = Slot::models};
  } else if constexpr (Policy<Body<T>>) {
    return full_declaration<Body<T>>();
  } else {
    return {};
  }
}

template <class T>
constexpr Fault fault_of() {
  if constexpr (StandsForModels<T>) {
    return ModelList<T>::fault();
  } else if constexpr (Policy<Body<T>>) {
    return policy_fault<Body<T>>();
  } else if constexpr (Listed<T>::frozen) {
    return Fault::frozen_outside_wrapped;
  } else if constexpr (BareModule<T>) {
    return Fault::module_not_holder;
  } else {
    return std::is_same_v<T, None> ? Fault::none : Fault::unknown_type;
  }
}

template <class... Ps>
inline constexpr std::array<Declaration, sizeof...(Ps)> declarations{declaration_of<Ps>()...};

template <class... Ps>
constexpr Fault first_fault_among() {
  for (const Fault fault : {Fault::none, fault_of<Ps>()...}) {
    if (fault != Fault::none) return fault;
  }
  if (((Policy<Body<Ps>> && declaration_of<Ps>().slot == Slot::any && occurrences<Ps, Ps...> > 1) || ...))
    return Fault::policy_repeated;
  return first_fault(declarations<Ps...>);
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

template <StandsForModels P, class... Ps>
struct ModelsIn<P, Ps...> : std::type_identity<typename ModelList<P>::Handles> {};

/// Instantiates the static_assert of the first policy whose own arguments are wrong.
template <class P, class... Rest>
void refuse_arguments() {
  if constexpr (declaration_of<P>().valid) {
    refuse_arguments<Rest...>();
  } else {
    Body<P>::refuse();
  }
}

/// A policy's settings, and its `Algorithm` if it has one.
template <class P, bool = std::is_same_v<P, Body<P>>>
struct Installed {
  explicit Installed(P given) : settings(std::move(given)) {}
  P& body() { return settings; }

  P settings;
};

template <class P>
struct Installed<P, false> {
  explicit Installed(P given) : settings(std::move(given)), algorithm(settings) {}
  Installed(const Installed&) = delete;
  Body<P>& body() { return algorithm; }

  P settings;
  Body<P> algorithm;
};

/// The policy objects of a trainer. A model's place is held by `None`.
template <class... Ps>
class PolicyObjects {
 public:
  template <class... Given>
  static constexpr Fault fault_in_settings() {
    if (((occurrences<Given, Ps..., None> == 0) || ...)) return Fault::stray_setting;
    if (((occurrences<Given, Given...> > 1 && !std::is_same_v<Given, None>) || ...)) return Fault::setting_repeated;
    if (((needs_settings<Ps> && occurrences<Ps, Given...> == 0) || ...)) return Fault::setting_missing;
    return Fault::none;
  }

  template <class... Given>
  explicit PolicyObjects([[maybe_unused]] Given... given) : policies_(pick<Ps>(given...)...) {}

  template <class P>
  static constexpr bool has = occurrences<P, Ps...> == 1;

  template <class P>
  P& get() {
    if constexpr (has<P>) {
      return std::get<Installed<P>>(policies_).settings;
    } else {
      std::terminate();  // The trainer has reported it.
    }
  }

  std::vector<PolicyHandle> handles() {
    return std::apply([](auto&... policy) { return std::vector<PolicyHandle>{handle_of(policy.body())...}; },
                      policies_);
  }

 private:
  template <class P>
  static constexpr bool needs_settings = declaration_of<P>().needs_settings || !std::default_initializable<P>;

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

  std::tuple<Installed<Ps>...> policies_;
};

template <class... Ps>
struct Composition {
  static constexpr Fault listed_fault = first_fault_among<Ps...>();
  static constexpr Fault fault =
      listed_fault == Fault::none && !(StandsForModels<Ps> || ...) ? Fault::no_model : listed_fault;
  static constexpr bool valid = fault == Fault::none;

  static constexpr Plan plan = build_plan(valid ? Declarations(declarations<Ps...>) : Declarations());
  static constexpr bool has(Trait trait) { return valid && has_trait(declarations<Ps...>, trait); }
  using Models = std::conditional_t<valid, typename ModelsIn<Ps...>::type, NoModels>;
  using Objects = PolicyObjects<std::conditional_t<valid && Policy<Body<Ps>>, Ps, None>...>;

  static void report_arguments() {
    if constexpr (fault == Fault::bad_argument) refuse_arguments<Ps...>();
  }
};

}  // namespace detail

/// Whether these policies can be combined, with or without a model among them. It never fails to compile.
template <class... Ps>
inline constexpr bool composable = detail::first_fault_among<Ps...>() == detail::Fault::none;

}}  // namespace lockstep::LOCKSTEP_ABI
