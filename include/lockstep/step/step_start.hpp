// What comes before a step's ops: catching up with the user, finding the sharing ranks, and fitting the buckets.
#pragma once

#include "lockstep/step/regrouping.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// They depend only on the step's settings and ranks, so that a resumed run adds up in the same order.
inline BucketOptions bucket_options(TrainerParts& parts) {
  const PolicySet& policies = parts.policies;
  const Communicator& sharing = parts.topology.sharing();
  const bool one_batch = policies.settings().batches == 1;
  const bool any_codec = policies.codec() || policies.bucket_codec();
  if (parts.job.size() == 1 && one_batch && !any_codec && !parts.layout.any_narrow_gradient()) return {.direct = true};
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
  parts.starting_values.begin_step();
  parts.spot_checks.begin_step(parts.labels.layout());
  if (parts.spot_checks.due()) parts.registry.refuse_newcomers();
  parts.spot_checks.watch_weights(parts.registry, parts.job, parts.clock.steps(), sharing_ranks,
                                  /*starts_round=*/local && !parts.divergence.apart());

  for (const NamedTensor& parameter : parts.registry.parameters()) {
    if (parameter.tensor.grad().defined()) parameter.tensor.mutable_grad().reset();
  }
  const BucketOptions options = bucket_options(parts);
  if (parts.gradients.fit(options)) return;
  parts.registry.refuse_newcomers();
  parts.trained.note_step(parts.registry.parameters());
  parts.gradients.build(parts.registry.parameters(), parts.optimizers.shards(), options);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
