// Activation checkpointing (Chen et al., 2016): a second forward in place of the memory for the first one's results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/FunctionRef.h>

#include <concepts>
#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Returns the outputs of `first`, with a history that holds only `again`.
Tensors run_without_activations(const Tensors& inputs, c10::function_ref<Tensors()> first,
                                std::function<Tensors()> again);

/// By value, so that every run starts from the same arguments.
template <class Function, class... Inputs>
auto call_forward(Function function, Inputs... inputs) {
  if constexpr (requires { function->forward(inputs...); }) {
    return function->forward(inputs...);
  } else {
    static_assert(std::invocable<Function&, Inputs&...>,
                  "lockstep: recompute cannot call this with these inputs. Pass a module holder, a pointer to a "
                  "module or a function, and then its arguments.");
    return std::invoke(function, inputs...);
  }
}

/// Visits the tensors in `value`, in order. In a `Result`, none may hide in a type of another kind.
template <bool Result, class Value>
void visit_tensors(Value& value, c10::function_ref<void(at::Tensor&)> visit) {
  if constexpr (std::same_as<Value, at::Tensor>) {
    visit(value);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... parts) { (visit_tensors<Result>(parts, visit), ...); }, value);
  } else if constexpr (requires { value.emplace_back(); }) {
    for (auto&& part : value) visit_tensors<Result>(part, visit);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) visit_tensors<Result>(*value, visit);
  } else {
    static_assert(!Result || std::is_arithmetic_v<Value>,
                  "lockstep: recompute cannot find the tensors in this result. Return a tensor, or a tuple, pair, "
                  "array or vector of them.");
  }
}

template <class Result>
Tensors take_tensors(Result& result) {
  Tensors tensors;
  visit_tensors<true>(result, [&](at::Tensor& tensor) { tensors.push_back(std::exchange(tensor, at::Tensor())); });
  return tensors;
}

}  // namespace detail

/// Calls a module or a function, and keeps none of its activations: backward runs it again, from the same generator
/// state, buffers and autocast. It keeps copies of `function` and `inputs` until then.
template <class Function, class... Inputs>
auto recompute(Function function, Inputs... inputs) {
  if (!at::GradMode::is_enabled()) return detail::call_forward(function, inputs...);
  using Result = decltype(detail::call_forward(function, inputs...));
  Tensors input_tensors;
  (detail::visit_tensors<false>(inputs, [&](at::Tensor& tensor) { input_tensors.push_back(tensor); }), ...);

  std::optional<Result> result;
  const Tensors outputs = detail::run_without_activations(
      input_tensors, [&] { return detail::take_tensors(result.emplace(detail::call_forward(function, inputs...))); },
      [function, inputs...] {
        Result again = detail::call_forward(function, inputs...);
        return detail::take_tensors(again);
      });
  std::size_t next = 0;
  detail::visit_tensors<true>(result.value(), [&](at::Tensor& tensor) { tensor = outputs[next++]; });
  return Result(std::move(result).value());
}

}}  // namespace lockstep::LOCKSTEP_ABI
