// What Capture asks of a batch and of a loss, and what it reads from them.
#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>

#include "lockstep/step/passes.hpp"
#include "lockstep/support/nested_tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A replay sees only a batch's tensors, so nothing else may be in it.
template <class T>
concept BatchOfTensors = std::is_copy_constructible_v<T> && holds_only_tensors<T>();

template <class Batch>
BatchContents contents_of(Batch batch) {
  BatchContents contents;
  detail::visit_tensors(batch, [&](at::Tensor& tensor) { contents.tensors.push_back(tensor); }, &contents.lengths);
  return contents;
}

/// What a `std::ref` refers to, or else the loss itself.
template <class Loss>
auto& unwrap_loss(Loss& loss) {
  if constexpr (std::is_reference_v<std::unwrap_reference_t<std::remove_const_t<Loss>>>) {
    return loss.get();
  } else {
    return loss;
  }
}

/// A class with a reference in it, at any depth, has no standard layout. Nor has `std::function`.
template <class Loss>
concept HoldsNoReference = std::is_standard_layout_v<Loss> && std::is_copy_constructible_v<Loss>;

/// Its address stands for the types.
template <class...>
inline char type_tag = 0;

/// A function's address, or an object's bytes, which hold what a lambda has captured.
template <class Batch, class Loss>
LossIdentity identity_of(Loss& loss) {
  LossIdentity identity{.types = &type_tag<Batch, std::remove_const_t<Loss>>};
  if constexpr (std::is_function_v<Loss>) {
    identity.function = reinterpret_cast<std::uintptr_t>(&loss);
  } else if constexpr (!std::is_empty_v<Loss>) {
    identity.bytes = {reinterpret_cast<const char*>(std::addressof(loss)), sizeof loss};
  }
  return identity;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
