// Judges a plan, whoever wrote its ops, by following what they need, give and take through every course of a step.
#pragma once

#include "lockstep/plan/fault.hpp"
#include "lockstep/plan/plan.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One course that a step can take.
struct Course {
  Regime regime;               // At its start.
  std::size_t skipped_at = 0;  // The position of the op that skips the step; past the end if none does.
  bool rejoins = false;        // Whether averaging leaves the ranks equal.
};

/// What holds between steps.
inline constexpr Fact facts_at_rest = Fact::true_weights | Fact::whole_weights | Fact::agreement;

/// Whether all ranks that the op involves know if it runs. Only the sharing ranks know of their skip.
constexpr bool participants_agree(const Op& op, const Regime& regime) {
  const bool beyond_sharing = op.scope == Scope::world || op.scope == Scope::peers;
  return !(beyond_sharing && regime.local && op.when == When::unless_skipped);
}

constexpr Fault follow(const Plan& plan, const Course& course) {
  Regime regime = course.regime;
  Fact facts = facts_at_rest;
  for (std::size_t position = 0; position < plan.size(); ++position) {
    const Entry& op = plan[position];
    if (!regime.runs(op)) continue;
    if (!includes(facts, op.needs)) return Fault::need_unmet;
    if (!participants_agree(op, regime)) return Fault::collective_may_be_skipped;
    if (op.may_skip && (op.stage < Stage::sweep || op.stage >= Stage::update)) return Fault::skip_out_of_place;

    facts = static_cast<Fact>(static_cast<unsigned>(facts) & ~static_cast<unsigned>(op.takes)) | op.gives;
    // An op that takes the agreement only casts a veto, and the skip happens at the vote.
    if (position == course.skipped_at && op.may_skip && !includes(op.takes, Fact::agreement)) regime.skipped = true;
    if (regime.skipped) facts = facts | Fact::agreement;  // A veto can change nothing any more.
    if (op.stage == Stage::average) regime.rejoined = course.rejoins;
  }
  if (!includes(facts, facts_at_rest)) return Fault::left_undone;
  return regime.synchronizing || includes(facts, Fact::new_clock) ? Fault::none : Fault::left_undone;
}

/// The first flaw in any course: global and local steps, with each possible skip, and `synchronize()`.
constexpr Fault first_flaw(const Plan& plan, bool has_averager) {
  constexpr std::array<Course, 5> courses{{{},
                                           {.regime = {.local = true}},
                                           {.regime = {.local = true, .round_end = true}},
                                           {.regime = {.local = true, .round_end = true}, .rejoins = true},
                                           {.regime = {.synchronizing = true, .round_end = true}, .rejoins = true}}};
  for (std::size_t i = 0; i < (has_averager ? courses.size() : 1); ++i) {
    Course course = courses[i];
    for (course.skipped_at = 0; course.skipped_at <= plan.size(); ++course.skipped_at) {
      if (course.skipped_at < plan.size() && !plan[course.skipped_at].may_skip) continue;
      if (const Fault flaw = follow(plan, course); flaw != Fault::none) return flaw;
    }
  }
  return Fault::none;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
