// Local SGD (Stich, 2019).
#pragma once

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Gradients are shared only within groups of consecutive ranks. Weights are averaged after steps K, 2K, ...
template <std::int64_t K>
struct LocalSGD {
  static constexpr std::int64_t period = K;
  std::int64_t group_size = 1;
};

template <>
struct LocalSGD<dynamic> {
  std::int64_t period = 0;
  std::int64_t group_size = 1;
};

namespace detail {

/// What all local policies have in common.
inline void configure_rounds(Settings& settings, std::int64_t period, std::int64_t group_size) {
  settings.count("period", period, 1);
  settings.count("group_size", group_size, 1);
  settings.cadence = {.period = period, .first_average = period, .group_size = group_size};
}

template <std::int64_t K>
struct Traits<LocalSGD<K>> {
  static constexpr Slot slot = Slot::sync;
  static constexpr bool needs_settings = K == dynamic;

  static constexpr void contribute(Spec& spec) {
    spec.sync = Sync::local;
    spec.period = K;
  }

  static void configure(const LocalSGD<K>& policy, Settings& settings) {
    settings.policy("LocalSGD");
    configure_rounds(settings, policy.period, policy.group_size);
  }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
