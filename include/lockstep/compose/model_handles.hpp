// The models in a trainer's list of policies.
#pragma once

#include <concepts>
#include <functional>
#include <tuple>
#include <vector>

#include "lockstep/extend/loss.hpp"
#include "lockstep/parameters/model.hpp"
#include "lockstep/plan/fault.hpp"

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
class ModelHandles {
 public:
  template <class... Given>
    requires(sizeof...(Given) == sizeof...(Ms)) && (std::convertible_to<Given, typename Listed<Ms>::Handle> && ...)
  ModelHandles(Given... handles) : handles_(static_cast<typename Listed<Ms>::Handle>(std::move(handles))...) {}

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

/// Has `Handles` and `fault` if `T` stands for the trainer's models.
template <class T>
struct ModelList {};

template <class... Ms>
struct ModelList<Wrapped<Ms...>> {
  using Handles = ModelHandles<Ms...>;

  static constexpr Fault fault() {
    if ((BareModule<typename Listed<Ms>::Handle> || ...)) return Fault::module_not_holder;
    if (!(ModelHandle<typename Listed<Ms>::Handle> && ...)) return Fault::not_a_model;
    return (Listed<Ms>::frozen && ...) ? Fault::nothing_trained : Fault::none;
  }
};

template <ModelHandle M>
struct ModelList<M> : ModelList<Wrapped<M>> {};

template <class T>
concept StandsForModels = requires { ModelList<T>::fault(); };

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
