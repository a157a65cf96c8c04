// A trainer's construction: its parts are made, checked, and made equal across the ranks.
#pragma once

#include "lockstep/optim/equal_state.hpp"
#include "lockstep/step/parts.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The size from which a rank keeps only a piece of a parameter.
inline std::int64_t min_sharded_bytes(const PolicySet& policies) {
  return policies.has(Trait::shards_weights) ? policies.settings().min_sharded_bytes : INT64_MAX;
}

LOCKSTEP_INLINE void divide_into_shards(TrainerParts& parts) {
  const int ranks = parts.policies.shard_size();
  parts.weights.shard(parts.optimizers.divide(parts.job.rank() % ranks, ranks, min_sharded_bytes(parts.policies)));
}

/// Only parameters that are about to be sharded, and have their memory to themselves, may stay in a file.
[[gnu::cold]] inline void settle_managed_memory(const Registry& registry, std::int64_t min_sharded_bytes) {
  for (const NamedTensors* list : {&registry.parameters(), &registry.frozen()}) {
    for (const auto& [name, tensor] : *list) {
      const std::shared_ptr<ManagedMemory> manager = ManagedMemory::of(tensor);
      const bool stays = list == &registry.parameters() && std::cmp_greater_equal(tensor.nbytes(), min_sharded_bytes);
      if (!manager || (stays && manager->is_local() && tensor.storage().use_count() == 1)) continue;
      if (!manager->is_local()) fail({"parameter ", name, " is sharded by another trainer; call its unshard() first"});
      manager->settle();
    }
  }
}

/// A collective. Any rank's error is thrown on all, and leaves the world working.
[[gnu::cold]] inline void assemble(TrainerParts& parts, const std::vector<Role>& roles, const Optimizers& optimizers) {
  Job& job = parts.job;
  job.forbid_in_loss("a trainer's constructor");
  const PlainMath plain;
  const Label label{"building a trainer"};
  int shard_ranks = 1;
  int sharing_ranks = 1;
  run_on_all_ranks(job.world(), label, [&] {
    parts.policies.read_settings();
    parts.registry = Registry(roles, parts.policies.settings().local_buffers);
    settle_managed_memory(parts.registry, min_sharded_bytes(parts.policies));
    shard_ranks = parts.policies.shard_size();
    sharing_ranks = parts.policies.sharing_size(1);
    for (const int size : {sharing_ranks, parts.policies.sharing_size(late_step)})
      Topology::refuse_split_shards(shard_ranks, size);
    parts.weights.start(parts.policies.settings().master_weights);
    parts.optimizers.adopt(optimizers);
    if (parts.code.divide_into_shards) parts.code.divide_into_shards(parts);
  });

  // Groups that never share a gradient may each have their own options.
  const char* const complaint = "the ranks' trainers differ";
  agree(job.world(), parts.labels.facts(/*options=*/sharing_ranks == job.size()), label, complaint);
  parts.labels.set_trainer_number(job.next_trainer());
  parts.topology.arrange(parts.policies.sharing_size(late_step), shard_ranks);
  parts.topology.arrange(sharing_ranks, shard_ranks);
  run_on_all_ranks(job.world(), label, [&] { equalise_state(parts.optimizers, parts.topology, label); });
  run_on_all_ranks(job.world(), label, [&] {
    refresh(parts);
    for (const ManagedOptimizer& optimizer : parts.optimizers.all()) optimizer.refuse_hidden_state();
  });
  parts.optimizers.take_state_replaced();

  const std::int64_t unit_bytes =
      parts.policies.has(Trait::shards_weights) ? parts.policies.settings().unit_bytes : bucket_bytes;
  parts.replicas.copy_from_rank_0(label, std::min(unit_bytes, bucket_bytes));
  at::autocast::clear_cache();
  parts.starting_values.note_construction();
  run_on_all_ranks(job.world(), label, [&] {
    for (const Entry& op : parts.policies.plan()) {
      if (op.stage == Stage::attach) run_op(parts, op, {});
    }
  });
}

LOCKSTEP_INLINE Runner::Runner(World& world, const std::vector<Role>& roles, const Optimizers& optimizers,
                               Blueprint blueprint)
    : parts_(new_shared<TrainerParts>(world, std::move(blueprint))) {
  assemble(*parts_, roles, optimizers);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
