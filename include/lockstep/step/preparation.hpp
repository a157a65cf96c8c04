// What comes before a trainer's first step, and before each.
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
    // The second stands for the steps after any warm-up.
    for (const int size : {sharing_ranks, parts.policies.sharing_size(INT64_MAX / 2)})
      Topology::refuse_split_shards(shard_ranks, size);
    parts.optimizers = OptimizerSet(optimizers, parts.registry, job.rank() % shard_ranks, shard_ranks,
                                    parts.policies.has(Trait::master_weights));
    if (parts.policies.has(Trait::shards)) refuse_overlaps(parts.registry.parameters());
  });

  // Groups that never share a gradient may each have their own options.
  const char* const complaint = "the ranks' trainers differ";
  agree(job.world(), parts.labels.facts(/*options=*/sharing_ranks == job.size()), label, complaint);
  parts.labels.set_trainer_number(job.next_trainer());
  parts.topology.arrange(parts.policies.sharing_size(INT64_MAX / 2), shard_ranks);
  parts.topology.arrange(sharing_ranks, shard_ranks);
  bool state_differed = false;
  run_on_all_ranks(job.world(), label, [&] {
    if (sharing_ranks > 1) agree(parts.topology.sharing(), unknown_option_facts(parts.optimizers), label, complaint);
    state_differed = equalise_optimizer_state(parts, label);
  });
  if (job.world().any(state_differed, label) && job.rank() == 0) {
    warn(
        {"the ranks' optimizer state differed, as it does after local steps; ranks that share a gradient continue with "
         "that of the first, which is rank 0's if all do"});
  }
  run_on_all_ranks(job.world(), label, [&] {
    refresh(parts);
    for (ManagedOptimizer& optimizer : parts.optimizers.all())
      optimizer.refuse_hidden_state(parts.registry, parts.optimizers.shards());
  });
  parts.optimizers.take_state_replaced();

  broadcast_tensors(job.world(), parts.registry.parameters(), 0, label);
  broadcast_tensors(job.world(), parts.registry.buffers().trained, 0, label);
  at::autocast::clear_cache();
  parts.divergence = Divergence(parts.registry.parameters().size());
  parts.buffer_sync.reset(parts.registry.buffers());
  parts.starting_values.note_construction(parts.policies, parts.registry);
  run_on_all_ranks(job.world(), label, [&] {
    for (const Entry& op : parts.policies.plan()) {
      if (op.stage == Stage::attach) run_op(parts, op);
    }
  });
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

/// They depend only on the step's settings and ranks, so that a resumed run adds up in the same order.
inline BucketOptions bucket_options(TrainerParts& parts) {
  const PolicySet& policies = parts.policies;
  const Communicator& sharing = parts.topology.sharing();
  const bool one_batch = policies.settings().batches == 1;
  const bool any_codec = policies.codec() || policies.bucket_codec();
  if (parts.job.size() == 1 && one_batch && !any_codec && !parts.layout.narrow_parameter()) return {.direct = true};
  if (policies.codec()) return {};

  const bool sharded = parts.optimizers.shards().sharded();
  const Communicator& carrier = sharded ? parts.topology.shards() : sharing;
  const bool overlaps = carrier.overlaps(parts.layout.device());
  const bool each = policies.has(Trait::reduces_each_batch);
  const bool transient = sharded && (each || (one_batch && overlaps && parts.layout.gradient_bytes() > bucket_bytes));
  const auto flags = std::ssize(parts.registry.parameters()) + parts.buffer_sync.size() + parts.job.size();
  return {.several = overlaps || transient,
          .transient = transient,
          .shared = carrier.shares_memory() && !transient,
          .accumulate = each,
          .spare = sharing.communicates() && !sharded ? flags + 1024 + riding_buffer_bytes / 2 : 0};
}

inline void begin_step(TrainerParts& parts, Passes passes, unsigned requests) {
  refresh(parts);
  refuse_swapped_weights(parts);
  const PolicySet& policies = parts.policies;
  if (std::cmp_greater(passes.count, policies.settings().batches)) {
    fail({"the window has ", passes.count, " batches, but Accumulate allows ", policies.settings().batches});
  }
  const std::int64_t number = parts.clock.number();
  const int sharing_ranks = policies.sharing_size(number);
  if (sharing_ranks != parts.topology.sharing().size() || sharing_ranks != parts.topology.ranks_with_equal_state())
    regroup(parts, sharing_ranks);
  parts.topology.note_equal_state(sharing_ranks);
  const bool local = policies.is_local(number);
  if (!local) rejoin(parts);

  if (passes.capture && !passes.capture->begin_step()) passes.capture = nullptr;
  parts.step = {};
  parts.step.passes = passes;
  parts.step.requests = requests;
  parts.step.regime = {.local = local, .round_end = local && policies.steps_to_meeting(number) == 1};
  parts.step.state_replaced = parts.optimizers.take_state_replaced();
  parts.starting_values.note_step(policies, parts.registry);
  parts.spot_checks.begin_step();

  for (const NamedTensor& parameter : parts.registry.parameters()) {
    if (parameter.tensor.grad().defined()) parameter.tensor.mutable_grad().reset();
  }
  const BucketOptions options = bucket_options(parts);
  if (parts.gradients.fit(options)) return;
  parts.registry.refuse_newcomers();
  parts.trained.note_step(parts.registry.parameters());
  parts.gradients.build(parts.registry.parameters(), parts.optimizers.shards(), options);
  if (!policies.has(Trait::master_weights) && parts.job.rank() == 0) parts.layout.warn_once_of_narrow_parameters();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
