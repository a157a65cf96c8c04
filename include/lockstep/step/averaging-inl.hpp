// What a trainer does for an Averager: choosing the ranks that share a gradient, and making those equal that were
// apart.
#pragma once

#include "lockstep/compose/policy_state.hpp"
#include "lockstep/optim/equal_state.hpp"
#include "lockstep/step/ops.hpp"
#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Before a step. Ranks that are to share its gradient must first be equal in all that shapes the update.
LOCKSTEP_INLINE void regroup(TrainerParts& parts) {
  Topology& topology = parts.topology;
  const int former = topology.ranks_with_equal_state();
  const int wanted = parts.policies.sharing_size(parts.clock.number());
  const bool splits = wanted % former != 0;
  const bool widens = former % wanted != 0;

  // A Codec's residuals cancel in part across the ranks that share a gradient. When those split, each takes the mean.
  if (splits && parts.policies.codec())
    average_own_values(*parts.policies.codec(), Step(parts), parts.job.group(former),
                       parts.labels.of("the mean of the residuals"));
  if (widens) rejoin(parts);
  if (wanted != topology.sharing().size()) topology.arrange(wanted, topology.shards().size());
  if (widens) {
    equalise_state(parts.optimizers, topology, parts.labels.of("regrouping the ranks"));
    parts.optimizers.align_state();
    parts.replicas.buffers.reset();
    parts.metrics.forget();
  }
  topology.note_equal_state(wanted);
  if (!parts.policies.is_local(parts.clock.number())) rejoin(parts);
}

/// The op at the end of a round.
LOCKSTEP_INLINE void average(TrainerParts& parts, const StepInput& input) {
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  const PlainMath plain;
  const PolicyHandle& averager = *parts.policies.averager();
  parts.replicas.divergence.met_all = false;
  if (input.regime.synchronizing) averager.synchronize(averager.policy, Step(parts));
  const bool rejoined = input.regime.synchronizing || averager.average(averager.policy, Step(parts));
  parts.step.result.averaged = true;
  if (!rejoined) return;
  if (!parts.replicas.divergence.met_all)
    parts.replicas.meet(parts.job.world(), parts.labels.of("the averaging of weights"));
  parts.replicas.note_rejoined();
}

/// Ends the round now, if there is one. Weights that are swapped in are not the Averager's, and are left to the policy
/// that swapped them.
LOCKSTEP_INLINE void rejoin(TrainerParts& parts) {
  if (!parts.replicas.apart()) return;
  const bool swapped = parts.policies.settings().weights_swapped;
  if (swapped) {
    parts.replicas.meet(parts.job.world(), parts.labels.of("the averaging of weights"));
    parts.replicas.note_rejoined();
  }
  run_plan(parts, {.regime = {.synchronizing = true, .round_end = !swapped, .rejoined = swapped}});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
