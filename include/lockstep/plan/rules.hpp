// Which policies can be combined. Each rule has a name, and a fault with its message.
#pragma once

#include "lockstep/plan/builder.hpp"
#include "lockstep/plan/checker.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

constexpr bool has_at_most_one(Declarations policies, Slot slot) {
  return slot == Slot::any || std::ranges::count(policies, slot, &Declaration::slot) <= 1;
}

constexpr bool one_set_of_models(Declarations policies) { return has_at_most_one(policies, Slot::models); }

constexpr bool one_policy_to_a_slot(Declarations policies) {
  return std::ranges::all_of(policies,
                             [&](const Declaration& policy) { return has_at_most_one(policies, policy.slot); });
}

constexpr bool arguments_are_valid(Declarations policies) { return std::ranges::all_of(policies, &Declaration::valid); }

/// Ranks that hold the shards of one optimizer must share every gradient.
constexpr bool shards_step_together(Declarations policies) {
  return !(has_trait(policies, Trait::shards_world) && has_averager(policies));
}

/// Which ranks take part in a loss's exchanges is decided on the host, pass by pass.
constexpr bool captured_passes_stay_on_their_rank(Declarations policies) {
  return !(has_trait(policies, Trait::captures_passes) && has_trait(policies, Trait::cross_rank_loss));
}

/// A gather is a collective that the host decides on, among ranks with equal weights, between any two operators.
constexpr bool sharded_weights_can_be_gathered(Declarations policies) {
  return !has_trait(policies, Trait::shards_weights) ||
         !(has_averager(policies) || has_trait(policies, Trait::captures_passes) ||
           has_trait(policies, Trait::cross_rank_loss) || has_trait(policies, Trait::reads_whole_weights));
}

/// A policy may ask for a probe, but no other stage of the trainer's is open to it, and none twice.
constexpr bool ops_keep_to_open_stages(Declarations policies) {
  for (const Declaration& policy : policies) {
    for (const Op& op : policy.ops) {
      if (is_trainers_stage(op.stage) && !(op.stage == Stage::probe && policy.slot == Slot::sweeps)) return false;
      for (const Op* other = policy.ops.begin(); other != &op; ++other) {
        if (other->stage == op.stage) return false;
      }
    }
  }
  return true;
}

constexpr Fault first_fault(Declarations policies) {
  if (!one_set_of_models(policies)) return Fault::two_models;
  if (!one_policy_to_a_slot(policies)) return Fault::slot_taken;
  if (!arguments_are_valid(policies)) return Fault::bad_argument;
  if (!shards_step_together(policies)) return Fault::sharded_local;
  if (!captured_passes_stay_on_their_rank(policies)) return Fault::captured_cross_rank;
  if (!sharded_weights_can_be_gathered(policies)) return Fault::sharded_weights;
  if (!ops_keep_to_open_stages(policies)) return Fault::stage_closed;
  return first_flaw(build_plan(policies), has_averager(policies));
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
