// Gradient accumulation.
#pragma once

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A step takes a window of up to N batches.
template <std::int64_t N>
struct Accumulate {
  static constexpr std::int64_t batches = N;
};

template <>
struct Accumulate<dynamic> {
  std::int64_t batches = 0;
};

template <std::int64_t N>
struct detail::Traits<Accumulate<N>> {
  static constexpr Slot slot = Slot::window;
  static constexpr bool needs_settings = N == dynamic;
  static constexpr void contribute(Spec& spec) { spec.batches = N; }

  static void configure(const Accumulate<N>& policy, Settings& settings) {
    settings.policy("Accumulate");
    settings.count("batches", policy.batches, 1);
    settings.batches = policy.batches;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
