// Gradients in half the bytes.
#pragma once

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Gradients travel as `torch::kBFloat16` or `torch::kFloat16`. Weights, counts and flags keep their precision.
template <at::ScalarType Type>
struct Compress {};

template <at::ScalarType Type>
struct detail::Traits<Compress<Type>> {
  static constexpr Slot slot = Slot::wire;
  static constexpr void contribute(Spec& spec) { spec.wire = precision_of(Type); }

  static void configure(const Compress<Type>&, Settings& settings) {
    settings.policy(Type == at::kHalf ? "Compress<kFloat16>" : "Compress<kBFloat16>");
    settings.wire = Type;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
