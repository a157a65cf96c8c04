// Post-local SGD (Lin et al., 2020).
#pragma once

#include "lockstep/policies/local_sgd.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// W global steps, then local ones. Weights are averaged after steps W + 1, W + 1 + K, ..., as PyTorch does.
template <std::int64_t K, std::int64_t W>
struct PostLocalSGD {
  static constexpr std::int64_t period = K;
  static constexpr std::int64_t warmup = W;
  std::int64_t group_size = 1;
};

template <std::int64_t W>
struct PostLocalSGD<dynamic, W> {
  std::int64_t period = 0;
  static constexpr std::int64_t warmup = W;
  std::int64_t group_size = 1;
};

template <std::int64_t K>
struct PostLocalSGD<K, dynamic> {
  static constexpr std::int64_t period = K;
  std::int64_t warmup = -1;
  std::int64_t group_size = 1;
};

template <>
struct PostLocalSGD<dynamic, dynamic> {
  std::int64_t period = 0;
  std::int64_t warmup = -1;
  std::int64_t group_size = 1;
};

template <std::int64_t K, std::int64_t W>
struct detail::Traits<PostLocalSGD<K, W>> {
  static constexpr Slot slot = Slot::sync;
  static constexpr bool needs_settings = K == dynamic || W == dynamic;

  static constexpr void contribute(Spec& spec) {
    spec.sync = Sync::post_local;
    spec.period = K;
    spec.warmup = W;
  }

  static void configure(const PostLocalSGD<K, W>& policy, Settings& settings) {
    settings.policy("PostLocalSGD");
    configure_rounds(settings, policy.period, policy.group_size);
    settings.count("warmup", policy.warmup, 0);
    settings.cadence.warmup = policy.warmup;
    settings.cadence.first_average = std::min(policy.warmup, std::numeric_limits<std::int64_t>::max() - 1) + 1;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
