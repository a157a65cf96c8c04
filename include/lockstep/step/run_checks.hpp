// Compares all that the ranks should have in common, before a run's state is saved or handed back.
#pragma once

#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The checksums of what policies with `Trait::replicated_state` keep for each parameter.
[[gnu::cold]] inline Strings policy_checksums(const PolicySet& policies, const Step& step, const ShardMap& shards) {
  Strings facts;
  for (const PolicyHandle& policy : policies.all()) {
    if (!policy.save || !includes(policy.traits, Trait::replicated_state)) continue;
    const Values state = policy.save(policy.policy, step);
    NamedTensors kept;
    for (std::size_t i = 0; i < step.parameters().size(); ++i) {
      const std::string& name = step.parameters()[i].name;
      if (state.contains(name) && !shards.keeps_only_a_piece(i)) kept.push_back({name, state.at(name).toTensor()});
    }
    add_checksums(facts, text({policy.name, "'s state for "}), kept);
  }
  return facts;
}

/// Those of this rank's shard. The state of an optimizer without a rule shows only in the weights of the next step.
[[gnu::cold]] inline Strings optimizer_checksums(OptimizerSet& optimizers, Weights& weights) {
  Strings facts;
  for (const ManagedOptimizer& optimizer : optimizers.all()) {
    if (optimizer.rule())
      facts.push_back("the optimizer's shared state with checksum " + hex(digest_of(optimizer.rule()->shared_state())));
    for (const HeldParameter& each : optimizer.held) {
      Values state = optimizer.rule() ? optimizer.rule()->state_of(each.tensor) : Values{};
      state["master"] = weights.masters()[each.index];
      facts.push_back(text({"the optimizer's state for ", each.name, " with checksum ", hex(digest_of(state))}));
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
  Communicator& equal_weights = job.group(parts.replicas.apart() ? sharing_ranks : job.size());
  Communicator& equal_state = parts.topology.same_shard(sharing_ranks, parts.topology.shards().size());
  const auto compare = [&](Communicator& group, c10::function_ref<Strings()> checksums) {
    run_on_all_ranks(job.world(), label, [&] {
      if (group.size() > 1) require_equal_replicas(group, checksums(), parts.clock.steps());
    });
  };
  compare(equal_weights, [&] { return weight_checksums(parts.registry, job); });
  compare(equal_weights, [&] { return policy_checksums(parts.policies, Step(parts), parts.weights.shards()); });
  compare(equal_state, [&] { return optimizer_checksums(parts.optimizers, parts.weights); });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
