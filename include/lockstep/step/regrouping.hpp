// Making ranks equal when others are to share a gradient than did before.
#pragma once

#include "lockstep/step/ops.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A collective over the sharing ranks, which all take the optimizer state of the first. Returns whether they differed.
[[gnu::cold]] inline bool equalise_optimizer_state(TrainerParts& parts, const Label& label) {
  bool differed = false;
  for (ManagedOptimizer& optimizer : parts.optimizers.all()) {
    if (parts.topology.sharing().size() == 1) break;
    StateComparison comparison(optimizer, parts.registry, parts.optimizers.shards(), parts.topology.sharing(),
                               parts.topology.replicas(), label);
    if (!comparison.differs()) continue;
    comparison.adopt_first();
    differed = true;
  }
  parts.topology.note_equal_state(parts.topology.sharing().size());
  return differed;
}

/// Brings the ranks together if they are apart.
inline void rejoin(TrainerParts& parts) {
  if (!parts.divergence.apart()) return;
  parts.step.regime = {.synchronizing = true, .round_end = true};
  run_plan(parts);
}

/// A Codec's residuals cancel in part across the ranks that share a gradient. When those split up, each takes the mean.
[[gnu::cold]] inline void even_out_residuals(TrainerParts& parts, int former_ranks) {
  const PolicyHandle* const codec = parts.policies.codec();
  if (!codec || !codec->save) return;
  const Values values = codec->save(codec->policy, Step(parts));
  Tensors residuals;
  for (const auto& [name, value] : under_prefix(values, PolicySet::mean_prefix)) {
    if (value.isTensor()) residuals.push_back(value.toTensor());
  }
  mean_in_place(Group(parts.job.group(former_ranks), parts.labels.of("")), residuals, "the mean of the residuals");
  codec->load(codec->policy, Step(parts), values);
}

/// Other ranks are to share the gradient. If they have stepped apart, they must first be equal in all that shapes the
/// update.
[[gnu::cold]] inline void regroup(TrainerParts& parts, int sharing_ranks) {
  const int former_ranks = parts.topology.ranks_with_equal_state();
  const bool widens = former_ranks % sharing_ranks != 0;
  if (sharing_ranks % former_ranks != 0) even_out_residuals(parts, former_ranks);
  if (widens) rejoin(parts);
  parts.topology.arrange(sharing_ranks, parts.optimizers.shards().ranks());
  if (!widens) return;
  equalise_optimizer_state(parts, parts.labels.of("regrouping the ranks"));
  parts.optimizers.align_state();
  parts.buffer_sync.reset(parts.registry.buffers());
  parts.metrics.forget();
  parts.spot_checks.forget_weights();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
