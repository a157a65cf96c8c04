// Hierarchical SGD, as PyTorch's HierarchicalModelAverager: small groups average often, and large ones seldom.
//
// After the step with index s >= warmup, counted from 0, the level with the largest period that divides s averages
// within its groups of consecutive ranks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// The first `warmup` steps are global, and later ones share no gradient. Periods rise from level to level, and the
/// last level spans the world.
struct HierarchicalSGD {
  struct Level {
    std::int64_t period = 0;
    std::int64_t group_size = 0;
  };
  std::vector<Level> levels = {};
  std::int64_t warmup = 0;

  struct State {
    std::vector<Round> rounds = {};  // By level.
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "HierarchicalSGD",
      .slot = Slot::sync,
      .needs_settings = true,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "begin_round",
               .stage = Stage::prepare,
               .scope = Scope::shards,
               .when = When::local_step,
               .meaning = "if rounds are compressed, remember the weights that one starts from"},
              {.op = "average_group",
               .stage = Stage::after_update,
               .scope = Scope::peers,
               .when = When::local_step,
               .needs = Fact::true_weights | Fact::whole_weights,
               .meaning = "average within the groups of a lower level, if one is due"}}};

  void fields(Fields& field) {
    if (levels.empty()) throw Error("HierarchicalSGD has no levels; give it one whose group_size is the world's size");
    for (std::size_t i = 0; i < levels.size(); ++i) {
      Level& level = levels[i];
      field("period", level.period)
          .at_least(1)
          .must(i == 0 || level.period > levels[i - 1].period, "above that of the level before");
      field("group_size", level.group_size).divides_world().fixed();
    }
    field.must(levels.back().group_size == field.ranks(), "the world's size in the last level");
    field("warmup", warmup).at_least(0).fixed();
  }

  std::int64_t sharing(std::int64_t step) const { return step <= warmup ? global_step : 1; }

  /// A lower level may span the world too, as that of a machine does in a job on one machine.
  std::int64_t next_meeting(std::int64_t step) const {
    for (;; ++step) {
      std::int64_t next = INT64_MAX;
      for (std::size_t i = 0; i < levels.size(); ++i) {
        if (spans_world(i)) next = std::min(next, next_in_series(step, 1, levels[i].period));
      }
      step = next;
      if (spans_world(level_due(step))) return step;
    }
  }

  void run(At<Stage::prepare>, const Step& step) {
    for (std::size_t i = 0; step.in_sync() && i < levels.size(); ++i) round(i).begin(step);
  }

  void run(At<Stage::after_update>, const Step& step) {
    const std::size_t level = level_due(step.number());
    if (level == no_level || spans_world(level)) return;
    const std::int64_t group_size = levels[level].group_size;
    round(level).average(step, step.consecutive_ranks(group_size));
    for (std::size_t i = 0; i < levels.size(); ++i) {
      if (group_size % levels[i].group_size == 0) round(i).begin(step);
    }
  }

  bool average(const Step& step) {
    synchronize(step);
    return true;
  }

  void synchronize(const Step& step) {
    round(levels.size() - 1).average(step, step.all_ranks());
    state.rounds.clear();
  }

  Values save(const Step&) {
    Values values;
    for (std::size_t i = 0; i < levels.size(); ++i) round(i).save(values, prefix(i));
    return values;
  }

  void load(const Step&, const Values& values) {
    for (std::size_t i = 0; i < levels.size(); ++i) round(i).load(values, prefix(i));
  }

 private:
  static constexpr std::size_t no_level = SIZE_MAX;

  /// The level that averages after this step, counted from 1.
  std::size_t level_due(std::int64_t step) const {
    for (std::size_t i = levels.size(); i-- > 0;) {
      if ((step - 1) % levels[i].period == 0) return i;
    }
    return no_level;
  }

  bool spans_world(std::size_t level) const { return levels[level].group_size == levels.back().group_size; }

  Round& round(std::size_t level) {
    state.rounds.resize(levels.size());
    return state.rounds[level];
  }

  /// An anchor is valid only for groups of the size that it was taken for.
  std::string prefix(std::size_t level) const {
    return "anchor/" + std::to_string(level) + "/" + std::to_string(levels[level].group_size) + "/";
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
