// Local SGD (Stich, 2019): ranks step apart, and after steps K, 2K, ... each weight becomes its mean over all ranks.
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

template <class Settings, std::int64_t K>
class LocalSGD {
 public:
  explicit LocalSGD(Settings& settings) : settings_(settings) {}

  static constexpr Declaration declaration{
      .name = "LocalSGD",
      .slot = Slot::sync,
      .needs_settings = K == dynamic,
      .valid = K == dynamic || K >= 1,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "begin_round",
               .stage = Stage::prepare,
               .when = When::local_step,
               .meaning = "if rounds are compressed, remember the weights that one starts from"}}};
  static void refuse() {
    static_assert(declaration.valid, "lockstep: a round holds at least one step. Write a period K of 1 or more.");
  }

  void fields(Fields& field) {
    field("period", settings_.period).at_least(1);
    field("group_size", settings_.group_size).divides_world().fixed();
  }

  std::int64_t sharing(std::int64_t) const { return settings_.group_size; }
  std::int64_t next_meeting(std::int64_t step) const {
    return next_in_series(step, settings_.period, settings_.period);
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

 protected:
  Settings& settings_;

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
