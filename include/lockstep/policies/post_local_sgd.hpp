// Post-local SGD (Lin et al., 2020): W global steps, and then local SGD. Weights are averaged after steps W + 1,
// W + 1 + K, ..., as PyTorch does.
#pragma once

#include "lockstep/policies/local_sgd.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

template <class Settings, std::int64_t K, std::int64_t W>
class PostLocalSGD : public LocalSGD<Settings, K> {
  using Local = LocalSGD<Settings, K>;
  using Local::settings_;
  static constexpr bool valid_warmup = W == dynamic || W >= 0;

 public:
  using Local::Local;

  static constexpr Declaration declaration{.name = "PostLocalSGD",
                                           .slot = Slot::sync,
                                           .needs_settings = K == dynamic || W == dynamic,
                                           .valid = Local::declaration.valid && valid_warmup,
                                           .hooks = Local::declaration.hooks,
                                           .ops = Local::declaration.ops};
  static void refuse() {
    if constexpr (valid_warmup) Local::refuse();
    static_assert(valid_warmup, "lockstep: a warm-up cannot be negative. Write a W of 0 or more.");
  }

  void fields(Fields& field) {
    Local::fields(field);
    field("warmup", settings_.warmup).at_least(0).fixed();
  }

  std::int64_t sharing(std::int64_t step) const {
    return step <= settings_.warmup ? global_step : settings_.group_size;
  }
  std::int64_t next_meeting(std::int64_t step) const { return Local::next_from(settings_.warmup + 1, step); }
};

}  // namespace algorithms

template <std::int64_t K, std::int64_t W>
struct PostLocalSGD {
  static constexpr std::int64_t period = K;
  static constexpr std::int64_t warmup = W;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::PostLocalSGD<PostLocalSGD, K, W>;
};

template <std::int64_t W>
struct PostLocalSGD<dynamic, W> {
  std::int64_t period = 0;
  static constexpr std::int64_t warmup = W;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::PostLocalSGD<PostLocalSGD, dynamic, W>;
};

template <std::int64_t K>
struct PostLocalSGD<K, dynamic> {
  static constexpr std::int64_t period = K;
  std::int64_t warmup = -1;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::PostLocalSGD<PostLocalSGD, K, dynamic>;
};

template <>
struct PostLocalSGD<dynamic, dynamic> {
  std::int64_t period = 0;
  std::int64_t warmup = -1;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::PostLocalSGD<PostLocalSGD, dynamic, dynamic>;
};

}}  // namespace lockstep::LOCKSTEP_ABI
