// Runs the ops of a plan: the trainer's own here, and a policy's through its handle.
#pragma once

#include "lockstep/step/sweep.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The ranks of this step's sweep. A rank that adopts autograd's gradients has nothing to send them through.
inline Communicator& sharing_ranks(TrainerParts& parts) {
  return parts.gradients.buckets().options.direct ? parts.job.alone() : parts.topology.sharing();
}

inline void run_probe(TrainerParts& parts, Scope scope) {
  const at::Device device = parts.layout.device();
  const Generators before = Generators::read(device);
  Sweep(parts, scope == Scope::rank ? parts.job.alone() : sharing_ranks(parts), /*probe=*/true).run();
  before.write(device);
}

inline void run_sweep(TrainerParts& parts) {
  if (parts.step.regime.local) parts.divergence.note_local_step(parts.step.passes.count > 0);
  Sweep(parts, sharing_ranks(parts), /*probe=*/false).run();
}

inline void measure_norm(TrainerParts& parts) {
  const PlainMath plain;
  const at::Tensor total = parts.gradients.sum_of_squares(/*whole=*/false).tensor(parts.layout.device());
  if (parts.optimizers.shards().sharded()) {
    const Phase phase("lockstep::waiting", parts.timing.waiting);
    parts.topology.shards().all_reduce(total.view({1}), parts.labels.of("the gradient's norm"));
  }
  parts.step.result.grad_norm = total.sqrt().to(parts.layout.result_options());
}

inline void vote(TrainerParts& parts) {
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  parts.step.result.skipped = sharing_ranks(parts).any(parts.step.vetoed, parts.labels.of("the vote on the update"));
}

inline void update(TrainerParts& parts) {
  const Phase phase("lockstep::update", parts.timing.update);
  const PlainMath plain;
  parts.step.rate = parts.optimizers.first_rate();
  parts.optimizers.update(parts.gradients);
  for (const GradientSlot& slot : parts.gradients.buckets().slots) {
    if (!slot.used) continue;
    if (parts.step.regime.local) parts.divergence.note_update(slot.parameter);
    // The gradient stays visible, as after a plain step, where that costs nothing.
    const bool visible = !parts.optimizers.shards().sharded() && slot.gradient.dtype() == slot.weight.dtype();
    slot.weight.mutable_grad() = visible ? slot.gradient : at::Tensor();
  }
}

inline void all_gather_shards(TrainerParts& parts) {
  if (!parts.optimizers.shards().sharded()) return;
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  parts.gradients.all_gather_weights(parts.topology.shards(), parts.labels.of("the exchange of updated shards"));
}

inline void meet(TrainerParts& parts, Communicator& group) {
  parts.divergence.meet(group, parts.registry.buffers().replicated, parts.labels.of("the averaging of weights"),
                        [&](Trailer& message) { parts.spot_checks.describe_meeting(message); });
  parts.spot_checks.judge_meeting(group, parts.job);
  if (group.size() > 1) parts.record->copied_buffers.note(parts.registry.buffers().replicated);
  parts.step.met_all_ranks = group.size() == parts.job.size();
  parts.step.result.averaged = true;
}

inline void average(TrainerParts& parts) {
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  const PlainMath plain;
  const PolicyHandle& averager = *parts.policies.averager();
  StepRecord& step = parts.step;
  step.met_all_ranks = false;
  if (step.regime.synchronizing) averager.synchronize(averager.policy, Step(parts));
  step.regime.rejoined = step.regime.synchronizing || averager.average(averager.policy, Step(parts));
  step.result.averaged = true;
  if (!step.regime.rejoined) return;
  if (!step.met_all_ranks) meet(parts, parts.job.world());
  parts.divergence.note_rejoined();
}

inline void conclude_codec(TrainerParts& parts, bool applied) {
  const PlainMath plain;
  const PolicyHandle* const codec = parts.policies.codec();
  if (std::exchange(parts.step.codec_ran, false)) codec->conclude(codec->policy, applied);
}

inline void tick(TrainerParts& parts) {
  conclude_codec(parts, !parts.step.result.skipped);
  if (parts.step.result.skipped) parts.step.rate = parts.optimizers.first_rate();
  parts.clock.tick();
}

inline void run_trainers_op(TrainerParts& parts, const Entry& op) {
  switch (op.stage) {
    case Stage::probe:
      return run_probe(parts, op.scope);
    case Stage::sweep:
      return run_sweep(parts);
    case Stage::measure:
      return measure_norm(parts);
    case Stage::vote:
      return vote(parts);
    case Stage::update:
      return update(parts);
    case Stage::all_gather:
      return all_gather_shards(parts);
    case Stage::average:
      return average(parts);
    default:
      return tick(parts);
  }
}

inline void run_policys_op(TrainerParts& parts, const Entry& op) {
  const PolicyHandle& policy = parts.policies.all()[op.owner];
  // The two hooks run as the caller left autocast.
  if (op.stage == Stage::before_update || op.stage == Stage::after_step)
    return policy.run(policy.policy, op.stage, Step(parts));
  const PlainMath plain;
  if (op.scope == Scope::rank) return policy.run(policy.policy, op.stage, Step(parts));
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  policy.run(policy.policy, op.stage, Step(parts));
}

inline void run_op(TrainerParts& parts, const Entry& op) {
  StepRecord& step = parts.step;
  step.op = &op;
  if (op.owner == Entry::trainer) {
    run_trainers_op(parts, op);
  } else {
    run_policys_op(parts, op);
  }
  step.op = nullptr;
  step.regime.skipped = step.result.skipped;
  if (step.lent_weights.empty()) return;
  const PlainMath plain;
  parts.optimizers.masters().take_back(std::exchange(step.lent_weights, {}), parts.registry.parameters(),
                                       parts.optimizers.shards());
}

/// Runs the ops that `parts.step.regime` calls for. If one throws, the policies undo what they had begun.
inline void run_plan(TrainerParts& parts) {
  try {
    for (const Entry& op : parts.policies.plan()) {
      if (parts.step.regime.runs(op)) run_op(parts, op);
    }
  } catch (...) {
    parts.step.op = nullptr;
    parts.step.lent_weights.clear();
    conclude_codec(parts, /*applied=*/false);
    for (const PolicyHandle& policy : parts.policies.all()) {
      if (policy.unwind) policy.unwind(policy.policy);
    }
    throw;
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
