// Making ranks equal when others are to share a gradient than did before.
#pragma once

#include <algorithm>

#include "lockstep/step/ops.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A collective over the sharing ranks, which all take the optimizer state of the first.
[[gnu::cold]] inline void equalise_optimizer_state(TrainerParts& parts, const Label& label) {
  for (ManagedOptimizer& optimizer : parts.optimizers.all()) {
    if (parts.topology.sharing().size() == 1) break;
    StateComparison comparison(optimizer, parts.registry, parts.optimizers.shards(), parts.topology.sharing(),
                               parts.topology.replicas(), label);
    if (comparison.differs()) comparison.adopt_first();
  }
  parts.topology.note_equal_state(parts.topology.sharing().size());
}

/// Brings the ranks together if they are apart. Weights that are swapped in are not the Averager's, and are left to the
/// policy that swapped them.
inline void rejoin(TrainerParts& parts) {
  if (!parts.divergence.apart()) return;
  const bool swapped = parts.policies.settings().weights_swapped;
  parts.step.regime = {.synchronizing = true, .round_end = !swapped, .rejoined = swapped};
  if (swapped) {
    meet(parts, parts.job.world());
    parts.divergence.note_rejoined();
  }
  run_plan(parts);
}

/// A Codec's residuals cancel in part across the ranks that share a gradient. When those split up, each takes the mean.
/// One that only some of them have is from a time when they were apart, and stays as it is.
[[gnu::cold]] inline void even_out_residuals(TrainerParts& parts, int former_ranks) {
  const PolicyHandle* const codec = parts.policies.codec();
  if (!codec || !codec->save) return;
  const Values values = codec->save(codec->policy, Step(parts));
  Strings names;
  for (const auto& [name, value] : values) {
    if (name.starts_with(PolicySet::mean_prefix) && value.isTensor()) names.push_back(name);
  }
  Communicator& former = parts.job.group(former_ranks);
  const Label label = parts.labels.of("the mean of the residuals");
  for (const std::string& packed : gather_text(former, pack_strings(names), label)) {
    const Strings theirs = unpack_strings(packed);
    std::erase_if(names,
                  [&](const std::string& name) { return !std::binary_search(theirs.begin(), theirs.end(), name); });
  }
  Tensors residuals;
  residuals.reserve(names.size());
  for (const std::string& name : names) residuals.push_back(values.at(name).toTensor());
  mean_in_place(Group(former, label), residuals, label.what);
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
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
