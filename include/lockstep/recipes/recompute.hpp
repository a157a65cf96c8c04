// Activation checkpointing (Chen et al., 2016): a second forward in place of the memory for the first one's results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/FunctionRef.h>

#include <concepts>
#include <functional>
#include <optional>
#include <type_traits>
#include <utility>

#include "lockstep/parameters/saved_modes.hpp"
#include "lockstep/support/nested_tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// A call that can be made again.
struct Recomputation {
  std::function<Tensors()> forward;
  Tensors inputs;
  SavedModes modes;  // Of the modules among the function and its inputs.
};

/// Returns the outputs of `first`, with a history that holds only `again`.
Tensors run_without_activations(c10::function_ref<Tensors()> first, Recomputation again);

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

template <class Argument>
void note_argument(const Argument& argument, Recomputation& recomputation) {
  if constexpr (std::same_as<Argument, at::Tensor>) {
    recomputation.inputs.push_back(argument);
  } else if constexpr (ModelHandle<Argument>) {
    recomputation.modes.add(Model(argument));
  } else if constexpr (std::is_pointer_v<Argument> && BareModule<std::remove_pointer_t<Argument>>) {
    const std::shared_ptr<torch::nn::Module> borrowed(std::shared_ptr<void>(), argument);
    recomputation.modes.add(Model(borrowed));
  }
}

template <class Result>
Tensors take_tensors(Result& result) {
  static_assert(holds_only_tensors<Result, /*OrNumbers=*/true>(),
                "lockstep: recompute cannot find the tensors in this result. Return a tensor, or a tuple, pair, "
                "array, vector or plain struct of them.");
  Tensors tensors;
  detail::visit_tensors(result, [&](at::Tensor& tensor) { tensors.push_back(std::exchange(tensor, at::Tensor())); });
  return tensors;
}

}  // namespace detail

/// Calls a module or a function, and keeps none of its activations: backward runs it again, from the same generator
/// states, buffers, modes and autocast. It keeps copies of `function` and `inputs` until then.
template <class Function, class... Inputs>
auto recompute(Function function, Inputs... inputs) {
  if (!at::GradMode::is_enabled()) return detail::call_forward(function, inputs...);
  using Result = decltype(detail::call_forward(function, inputs...));
  detail::Recomputation recomputation;
  recomputation.forward = [function, inputs...] {
    Result again = detail::call_forward(function, inputs...);
    return detail::take_tensors(again);
  };
  detail::note_argument(function, recomputation);
  (detail::note_argument(inputs, recomputation), ...);

  std::optional<Result> result;
  const Tensors outputs = detail::run_without_activations(
      [&] { return detail::take_tensors(result.emplace(detail::call_forward(function, inputs...))); },
      std::move(recomputation));
  return detail::with_tensors(std::move(result).value(), outputs);
}

}}  // namespace lockstep::LOCKSTEP_ABI
