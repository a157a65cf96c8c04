// The models.
#pragma once

#include <tuple>
#include <vector>

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Models that train as one. The constructor takes them in braces, and the loss takes them in this order.
template <class... Models>
struct Wrapped {};

/// Inside `Wrapped`: gradients flow through this model, and the trainer leaves it as it is.
template <class Model>
struct Frozen {};

namespace detail {

template <class M>
struct Listed {
  using Handle = M;
  static constexpr bool frozen = false;
};

template <class M>
struct Listed<Frozen<M>> {
  using Handle = M;
  static constexpr bool frozen = true;
};

template <class T>
concept LossValue = std::convertible_to<T, at::Tensor> || std::convertible_to<T, LossSum>;

/// A trainer's copies of its model handles.
template <class... Ms>
class Handles {
 public:
  template <class... Given>
    requires(sizeof...(Given) == sizeof...(Ms)) && (std::convertible_to<Given, typename Listed<Ms>::Handle> && ...)
  Handles(Given... handles) : handles_(static_cast<typename Listed<Ms>::Handle>(std::move(handles))...) {}

  std::vector<Role> roles() const {
    return std::apply(
        [](const auto&... handle) { return std::vector<Role>{Role{Model(handle), Listed<Ms>::frozen}...}; }, handles_);
  }

  template <class Loss, class Batch>
  static constexpr bool accepts = requires(Loss& loss, typename Listed<Ms>::Handle&... models, Batch& batch) {
    { std::invoke(loss, models..., batch) } -> LossValue;
  };

  decltype(auto) call(auto& function, auto& batch) {
    return std::apply([&](auto&... handle) -> decltype(auto) { return std::invoke(function, handle..., batch); },
                      handles_);
  }

 private:
  std::tuple<typename Listed<Ms>::Handle...> handles_;
};

template <class... Ms>
struct Traits<Wrapped<Ms...>> {
  static constexpr Slot slot = Slot::models;
  using Models = Handles<Ms...>;

  static constexpr void contribute(Spec& spec) {
    if ((BareModule<typename Listed<Ms>::Handle> || ...)) spec.refuse(Fault::module_not_holder);
    if (!(ModelHandle<typename Listed<Ms>::Handle> && ...)) spec.refuse(Fault::not_a_model);
    if ((Listed<Ms>::frozen && ...)) spec.refuse(Fault::nothing_trained);
  }
};

template <ModelHandle M>
struct Traits<M> : Traits<Wrapped<M>> {};

template <class M>
struct Traits<Frozen<M>> {
  static constexpr Slot slot = Slot::none;
  static constexpr void contribute(Spec& spec) { spec.refuse(Fault::frozen_outside_wrapped); }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
