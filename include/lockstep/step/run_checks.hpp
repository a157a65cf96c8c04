// What must hold before a run's state is saved or handed back.
#pragma once

#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Throws if replayed passes may have differed from plain ones, and that fails the world.
inline void confirm_replays(TrainerParts& parts) {
  if (parts.capture) run_collectively(parts, "confirming the replays", [&] { parts.capture->confirm(); });
}

/// The checksums of what policies with `Trait::replicated_state` keep for each parameter.
[[gnu::cold]] inline Strings policy_checksums(TrainerParts& parts) {
  Strings facts;
  for (const PolicyHandle& policy : parts.policies.all()) {
    if (!policy.save || !includes(policy.traits, Trait::replicated_state)) continue;
    const Values state = policy.save(policy.policy, Step(parts));
    NamedTensors kept;
    for (const NamedTensor& parameter : parts.registry.parameters()) {
      if (state.contains(parameter.name)) kept.push_back({parameter.name, state.at(parameter.name).toTensor()});
    }
    add_checksums(facts, text({policy.name, "'s state for "}), kept);
  }
  return facts;
}

/// Those of this rank's shard. The state of an optimizer without a rule shows only in the weights of the next step.
[[gnu::cold]] inline Strings optimizer_checksums(TrainerParts& parts) {
  Strings facts;
  for (ManagedOptimizer& optimizer : parts.optimizers.all()) {
    for (const HeldParameter& each : optimizer.held) {
      const auto& [name, weight] = parts.registry.parameters()[each.index];
      Values state = optimizer.rule() ? optimizer.rule()->state_of(weight) : Values{};
      state["master"] = parts.optimizers.masters().kept(each.index);
      facts.push_back(text({"the optimizer's state for ", name, " with checksum ", hex(digest_of(state))}));
    }
  }
  return facts;
}

/// A collective. It throws on every rank if any ranks differ in what they should have in common, and the world still
/// works. Buffers are left out, since each step makes those equal.
[[gnu::cold]] inline void check_replicas(TrainerParts& parts) {
  Job& job = parts.job;
  if (job.size() == 1) return;
  const PlainMath plain;
  const Label label = parts.labels.of("comparing the replicas");
  const int sharing_ranks = parts.topology.ranks_with_equal_state();
  Communicator& equal_weights = job.group(parts.divergence.apart() ? sharing_ranks : job.size());
  Communicator& equal_state = parts.topology.same_shard(sharing_ranks, parts.optimizers.shards().ranks());
  const auto compare = [&](Communicator& group, c10::function_ref<Strings()> checksums) {
    run_on_all_ranks(job.world(), label, [&] {
      if (group.size() > 1) require_equal_replicas(group, checksums(), parts.clock.steps());
    });
  };
  compare(equal_weights, [&] { return weight_checksums(parts.registry, job); });
  compare(equal_weights, [&] { return policy_checksums(parts); });
  compare(equal_state, [&] { return optimizer_checksums(parts); });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
