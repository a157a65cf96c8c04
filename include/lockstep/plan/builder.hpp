// From a spec to its plan.
#pragma once

#include "lockstep/plan/plan.hpp"
#include "lockstep/plan/spec.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

constexpr void add_shared(Plan& plan, Op sweep, const Spec& spec) {
  if (spec.sync == Sync::post_local) {
    plan.add({sweep, Scope::world, When::in_warmup});
    plan.add({sweep, Scope::group, When::after_warmup});
  } else {
    plan.add({sweep, spec.local() ? Scope::group : Scope::world});
  }
}

constexpr Plan build_plan(const Spec& spec) {
  Plan plan;
  if (spec.schedule) plan.add({Op::set_rate});
  if (spec.skip_non_finite) plan.add({Op::keep_buffers});
  if (spec.sync == Sync::diloco) plan.add({Op::anchor});

  const bool sam = spec.sweeps != Sweeps::one;
  if (spec.sweeps == Sweeps::sam) plan.add({Op::probe});
  if (spec.sweeps == Sweeps::global_sam) add_shared(plan, Op::probe, spec);
  if (sam) plan.add({Op::normalise});
  if (sam) plan.add({Op::perturb});
  add_shared(plan, spec.sync == Sync::every_batch ? Op::sweep_each : Op::sweep, spec);
  if (sam) plan.add({Op::restore});
  plan.add({Op::normalise});

  if (spec.clip || spec.skips_overflow()) plan.add({Op::measure, spec.sharded ? Scope::world : Scope::rank});
  if (spec.scales_loss()) plan.add({Op::adapt_scale});
  if (spec.skip_non_finite) plan.add({Op::skip_non_finite});
  if (spec.clip) plan.add({Op::clip, Scope::rank, When::unless_skipped});
  if (spec.before_update) plan.add({Op::before_update, Scope::rank, When::unless_skipped});
  if (spec.veto) plan.add({Op::vote, Scope::sharing, When::unless_skipped});
  plan.add({Op::update, Scope::rank, When::unless_skipped});
  if (spec.sharded) plan.add({Op::hand_out, Scope::world, When::unless_skipped});

  if (spec.local()) plan.add({Op::average, Scope::world, When::round_end});
  if (spec.sync == Sync::diloco) plan.add({Op::outer_step, Scope::rank, When::round_end});
  plan.add({Op::tick});
  if (spec.schedule) plan.add({Op::next_rate});
  if (spec.after_step) plan.add({Op::after_step});
  return plan;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
