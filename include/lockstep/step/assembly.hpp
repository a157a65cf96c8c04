// A trainer's construction: its parts are made, checked, and made equal across the ranks.
#pragma once

#include "lockstep/step/regrouping.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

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
    shard_ranks = Topology::shard_ranks(parts.policies, job.size());
    sharing_ranks = parts.policies.sharing_size(1);
    for (const int size : {sharing_ranks, parts.policies.sharing_size(late_step)})
      Topology::refuse_split_shards(shard_ranks, size);
    parts.optimizers = OptimizerSet(optimizers, parts.registry, job.rank() % shard_ranks, shard_ranks,
                                    parts.policies.settings().master_weights);
    if (parts.policies.has(Trait::shards)) refuse_overlaps(parts.registry.parameters());
  });

  // Groups that never share a gradient may each have their own options.
  const char* const complaint = "the ranks' trainers differ";
  agree(job.world(), parts.labels.facts(/*options=*/sharing_ranks == job.size()), label, complaint);
  parts.labels.set_trainer_number(job.next_trainer());
  parts.topology.arrange(parts.policies.sharing_size(late_step), shard_ranks);
  parts.topology.arrange(sharing_ranks, shard_ranks);
  run_on_all_ranks(job.world(), label, [&] { equalise_optimizer_state(parts, label); });
  run_on_all_ranks(job.world(), label, [&] {
    refresh(parts);
    for (ManagedOptimizer& optimizer : parts.optimizers.all())
      optimizer.refuse_hidden_state(parts.registry, parts.optimizers.shards());
  });
  parts.optimizers.take_state_replaced();

  broadcast_tensors(job.world(), parts.registry.parameters(), 0, label);
  broadcast_tensors(job.world(), parts.registry.buffers().trained, 0, label);
  // A Frozen model may be that of another trainer, whose round this must not disturb.
  if (std::ranges::none_of(job.trainers(), [](const auto& trainer) { return trainer->ranks_are_apart(); })) {
    broadcast_tensors(job.world(), dense_only(parts.registry.frozen()), 0, label);
    broadcast_tensors(job.world(), dense_only(parts.registry.buffers().frozen), 0, label);
  }
  at::autocast::clear_cache();
  parts.divergence = Divergence(parts.registry.parameters().size());
  parts.buffer_sync.reset(parts.registry.buffers());
  parts.starting_values.note_construction();
  run_on_all_ranks(job.world(), label, [&] {
    for (const Entry& op : parts.policies.plan()) {
      if (op.stage == Stage::attach) run_op(parts, op);
    }
  });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
