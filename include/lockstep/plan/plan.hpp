// A plan: the ops of a trainer's step, in order.
#pragma once

#include <algorithm>
#include <span>

#include "lockstep/plan/declaration.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Entry : Op {
  static constexpr int trainer = -1;
  int owner = trainer;  // The position of the policy whose op it is.
};

using Plan = FixedList<Entry, 96>;
using Declarations = std::span<const Declaration>;

constexpr bool has_trait(Declarations policies, Trait trait) {
  return std::ranges::any_of(policies, [&](const Declaration& policy) { return includes(policy.traits, trait); });
}

constexpr bool is_averager(const Declaration& policy) {
  return policy.slot == Slot::sync && !includes(policy.traits, Trait::always_global);
}

constexpr bool has_averager(Declarations policies) { return std::ranges::any_of(policies, is_averager); }

constexpr bool is_trainers_stage(Stage stage) {
  return stage == Stage::probe || stage == Stage::sweep || stage == Stage::measure || stage == Stage::vote ||
         stage == Stage::update || stage == Stage::all_gather || stage == Stage::average || stage == Stage::tick;
}

/// All that decides whether an op runs.
struct Regime {
  bool synchronizing = false;  // In `synchronize()`, and not in a step.
  bool local = false;
  bool round_end = false;
  bool skipped = false;
  bool rejoined = false;

  constexpr bool runs(const Op& op) const {
    if (op.stage == Stage::attach) return false;
    if (op.when == When::round_end) return round_end;
    if (op.when == When::rejoined) return rejoined;
    if (synchronizing) return false;
    if (op.when == When::local_step) return local;
    return op.when == When::always || !skipped;
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
