// What LocalSGD and its relatives have in common: groups of ranks step apart, and meet after steps K, 2K, ...
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace algorithms {

/// The base of an Averager whose `Settings` have a `period` and a `group_size`. `K` is that period, or `dynamic`.
template <class Settings, std::int64_t K>
class Periodic {
 public:
  explicit Periodic(Settings& settings) : settings_(settings) {}

  static void refuse() {
    static_assert(valid_period, "lockstep: a round holds at least one step. Write a period K of 1 or more.");
  }

  std::int64_t sharing(std::int64_t) const { return settings_.group_size; }
  std::int64_t next_meeting(std::int64_t step) const { return next_from(settings_.period, step); }

 protected:
  static constexpr bool valid_period = K == dynamic || K >= 1;

  void list_period(Fields& field) { field("period", settings_.period).at_least(1); }
  void list_group_size(Fields& field) { field("group_size", settings_.group_size).divides_world().fixed(); }

  /// The first of the steps `first`, `first + K`, ... that is not before `step`.
  std::int64_t next_from(std::int64_t first, std::int64_t step) const {
    return next_in_series(step, first, settings_.period);
  }

  Settings& settings_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::algorithms
