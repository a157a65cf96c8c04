// Local SGD (Stich, 2019): ranks step apart, and after steps K, 2K, ... each weight becomes its mean over all ranks.
#pragma once

#include "lockstep/policies/periodic.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

template <class Settings, std::int64_t K>
class LocalSGD : public Periodic<Settings, K> {
  using Base = Periodic<Settings, K>;

 public:
  using Base::Base;

  static constexpr Declaration declaration{
      .name = "LocalSGD",
      .slot = Slot::sync,
      .needs_settings = K == dynamic,
      .valid = Base::valid_period,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "begin_round",
               .stage = Stage::prepare,
               .scope = Scope::shards,
               .when = When::local_step,
               .meaning = "if rounds are compressed, remember the weights that one starts from"}}};

  void fields(Fields& field) {
    Base::list_period(field);
    Base::list_group_size(field);
  }

  void run(At<Stage::prepare>, const Step& step) {
    if (step.in_sync()) round_.begin(step);
  }

  bool average(const Step& step) {
    synchronize(step);
    return true;
  }

  void synchronize(const Step& step) { round_.average(step, step.all_ranks()); }

  Values save(const Step&) const {
    Values values;
    round_.save(values, "anchor/");
    return values;
  }
  void load(const Step&, const Values& values) { round_.load(values, "anchor/"); }

 private:
  Round round_;
};

}  // namespace algorithms

/// Gradients are shared only within groups of `group_size` consecutive ranks.
template <std::int64_t K>
struct LocalSGD {
  static constexpr std::int64_t period = K;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::LocalSGD<LocalSGD, K>;
};

template <>
struct LocalSGD<dynamic> {
  std::int64_t period = 0;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::LocalSGD<LocalSGD, dynamic>;
};

}}  // namespace lockstep::LOCKSTEP_ABI
