// From the policies' declarations to their plan. It knows stages, facts and traits, and no algorithm.
#pragma once

#include "lockstep/plan/plan.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The ops that the trainer runs itself, as far as the policies call for them.
constexpr FixedList<Op, 8> trainers_ops(Declarations policies) {
  bool needs_norm = false;
  bool may_disagree = false;
  for (const Declaration& policy : policies) {
    for (const Op& op : policy.ops) {
      needs_norm = needs_norm || includes(op.needs, Fact::norm);
      may_disagree = may_disagree || includes(op.takes, Fact::agreement);
    }
  }
  const bool shards = has_trait(policies, Trait::shards);
  const Scope sharing = has_averager(policies) ? Scope::sharing : Scope::world;

  FixedList<Op, 8> ops{{.op = "sweep",
                        .stage = Stage::sweep,
                        .scope = sharing,
                        .gives = Fact::gradient,
                        .takes = Fact::first_gradient,
                        .may_skip = true,
                        .meaning = "a pass on each batch; divide the summed gradient by the summed counts"},
                       {.op = "update",
                        .stage = Stage::update,
                        .when = When::unless_skipped,
                        .needs = Fact::gradient | Fact::true_weights | Fact::agreement,
                        .takes = shards ? Fact::gradient | Fact::whole_weights : Fact::none,
                        .meaning = "step the optimizer"},
                       {.op = "tick", .stage = Stage::tick, .gives = Fact::new_clock, .meaning = "advance the clock"}};
  if (needs_norm) {
    ops.push_back({.op = "measure",
                   .stage = Stage::measure,
                   .scope = shards ? Scope::shards : Scope::rank,
                   .needs = Fact::gradient,
                   .gives = Fact::norm,
                   .meaning = "take the gradient's norm"});
  }
  if (may_disagree) {
    ops.push_back({.op = "vote",
                   .stage = Stage::vote,
                   .scope = sharing,
                   .when = When::unless_skipped,
                   .gives = Fact::agreement,
                   .may_skip = true,
                   .meaning = "skip if any rank vetoes"});
  }
  if (shards) {
    ops.push_back({.op = "all_gather",
                   .stage = Stage::all_gather,
                   .scope = Scope::shards,
                   .when = When::unless_skipped,
                   .gives = Fact::whole_weights,
                   .meaning = "exchange the updated shards"});
  }
  if (has_trait(policies, Trait::shards_weights))
    ops.push_back({.op = "shard_weights", .stage = Stage::attach, .meaning = "keep a piece of each large parameter"});
  if (has_averager(policies)) {
    ops.push_back({.op = "average",
                   .stage = Stage::average,
                   .scope = Scope::world,
                   .when = When::round_end,
                   .needs = Fact::true_weights | Fact::whole_weights,
                   .meaning = "bring the ranks' weights together"});
  }
  return ops;
}

constexpr Plan build_plan(Declarations policies) {
  const auto own = trainers_ops(policies);
  Plan plan;
  for (int number = 0; number <= static_cast<int>(Stage::rejoin); ++number) {
    const auto stage = static_cast<Stage>(number);
    for (const Op& op : own) {
      if (op.stage == stage) plan.push_back({op});
    }
    for (std::size_t owner = 0; owner < policies.size(); ++owner) {
      for (const Op& op : policies[owner].ops) {
        if (op.stage == stage)
          plan.push_back({op, is_trainers_stage(stage) ? Entry::trainer : static_cast<int>(owner)});
      }
    }
  }
  return plan;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
