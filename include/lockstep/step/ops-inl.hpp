// One step, from top to bottom. With no policies it is DDP's:
//
//     begin_step   catch up with what the user has changed, and clear the gradients
//     run_sweep    forward and backward on each batch, with the all-reduce; divide by the summed counts
//     update       step the optimizer
//     tick         count the step
//
// Policies put ops of their own between these, and may call for the others below. `describe()` prints the whole list.
#pragma once

#include "lockstep/optim/equal_state.hpp"
#include "lockstep/step/closure.hpp"
#include "lockstep/step/ops.hpp"
#include "lockstep/step/parts.hpp"
#include "lockstep/step/sweep.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline StepInput begin_step(TrainerParts& parts, Passes window, const FitExtras& extras) {
  const PolicySet& policies = parts.policies;
  refresh(parts);
  policies.refuse_swapped_weights();
  if (std::cmp_greater(window.count, policies.settings().batches))
    fail({"the window has ", window.count, " batches, but Accumulate allows ", policies.settings().batches});
  if (policies.averager()) parts.code.regroup(parts);
  if (parts.weights.is_unsharded()) parts.replicas.require_equal_weights(parts.clock.steps());
  parts.weights.reshard();

  const bool local = policies.is_local(parts.clock.number());
  const bool round_end = local && policies.steps_to_meeting(parts.clock.number()) == 1;
  if (window.capture && !window.capture->begin_step()) window.capture = nullptr;
  window.rows = extras.rows;
  StepInput input{.window = window, .extras = extras, .regime = {.local = local, .round_end = round_end}};
  if (parts.optimizers.needs_closure()) input.generators = Generators::read(parts.weights.device());
  parts.step = {};
  parts.starting_values.begin_step();
  parts.replicas.spot_checks.begin_step(
      parts.registry, parts.job, parts.labels.layout(), parts.clock.steps(), parts.topology.sharing().size(),
      /*starts_round=*/local && !parts.replicas.apart(), parts.weights.shards().sharded());

  for (const NamedTensor& parameter : parts.registry.parameters()) {
    if (parameter.tensor.grad().defined()) parameter.tensor.mutable_grad().reset();
  }
  const BucketOptions buckets = bucket_options(policies, parts.topology, parts.weights,
                                               std::ssize(parts.registry.parameters()) + parts.replicas.buffers.size());
  if (!parts.gradients.is_built_with(buckets)) {
    parts.registry.refuse_newcomers();
    parts.weights.note_step();
    parts.gradients.build(parts.weights.shards(), buckets);
  }
  return input;
}

/// The ranks that share this step's gradient. One that adopts autograd's tensors has nothing to send them through.
inline Communicator& sharing_ranks(const Topology& topology, const Gradients& gradients) {
  return gradients.options().direct ? topology.job().alone() : topology.sharing();
}

inline PassParts pass_parts(TrainerParts& parts) {
  return {parts.policies,
          parts.registry,
          parts.weights,
          parts.gradients,
          parts.topology,
          parts.labels,
          parts.replicas.spot_checks,
          parts.timing};
}

/// An extra sweep, whose gradient stays whole. The step's loss and buffers are its.
LOCKSTEP_INLINE void run_probe(TrainerParts& parts, const StepInput& input) {
  const Generators before = Generators::read(parts.weights.device());
  const bool is_alone = parts.step.op->scope == Scope::rank;
  Communicator& group = is_alone ? parts.job.alone() : sharing_ranks(parts.topology, parts.gradients);
  Sweep sweep(pass_parts(parts), whole_route(parts.policies, group), group,
              parts.labels.of("the first sweep's gradient reduction"));
  parts.step.totals = sweep.run_passes(input.window);
  if (sweep.reduce(parts.step.non_finite, [](Trailer&) {}) == 0) parts.gradients.drop();
  before.write(parts.weights.device());
}

/// A Codec gets each rank's whole term of the gradient, and does the summing itself.
inline void run_codec(TrainerParts& parts) {
  const PlainMath plain;
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  NamedTensors terms;
  if (parts.step.result.count > 0 && parts.step.non_finite) {
    parts.gradients.scale(at::scalar_tensor(NAN, at::kDouble));
  } else if (parts.step.result.count > 0) {
    terms = parts.gradients.all();
    parts.policies.run_codec(Step(parts), terms);
  }
  parts.gradients.keep_shard(terms);
}

/// Leaves the sum of all totals' gradients over the sum of all counts, and makes the sharing ranks' buffers equal.
LOCKSTEP_INLINE void run_sweep(TrainerParts& parts, const StepInput& input) {
  StepRecord& step = parts.step;
  const PolicySet& policies = parts.policies;
  const at::Device device = parts.weights.device();
  Communicator& group = sharing_ranks(parts.topology, parts.gradients);
  const Label label = parts.labels.of("the gradient reduction", /*options=*/true);
  if (input.regime.local) parts.replicas.divergence.note_local_step(/*ran_a_batch=*/input.window.count > 0);

  // Forward and backward. Full buckets leave during the last backward.
  Sweep sweep(pass_parts(parts), step_route(policies, parts.topology, group), group, label);
  if (parts.code.at(Stage::probe)) {
    sweep.repeat_passes(input.window);
  } else {
    step.totals = sweep.run_passes(input.window);
  }
  step.own_count = step.totals.loss.count.read();
  // A lossy code could hide a NaN.
  if (policies.codec() && policies.has(Trait::skips_non_finite))
    step.non_finite = step.non_finite || !std::isfinite(parts.gradients.sum_of_squares().read());

  // The last bucket leaves with the trailer, in which the ranks tell each other all the rest.
  bool state_replaced = parts.optimizers.take_state_replaced();
  RequestFlags no_requests{};  // The trailer's length decides the order of the sums, so it is the same outside `fit`.
  const auto join = [&](Trailer& trailer) {
    trailer.flag(state_replaced);
    for (bool& request : input.extras.requests ? *input.extras.requests : no_requests) trailer.flag(request);
    parts.replicas.join(trailer, group, sweep.has_run_every_pass());
    parts.metrics.join(trailer, step.totals, device);
  };
  step.result.count = sweep.reduce(step.non_finite, join, input.extras.during_reduction);
  if (group.communicates()) {
    const Phase phase("lockstep::waiting", parts.timing.waiting);
    parts.replicas.finish(group, label);
    parts.metrics.finish(step.totals, device, group, label);
    if (state_replaced) refuse_unequal_state(parts.optimizers, parts.topology, label);
  }
  if (policies.codec()) run_codec(parts);

  step.totals.report(step.result, parts.weights.result_options());
  step.result.ranks = group.size();
  step.result.skipped = step.result.count == 0;
  if (!step.result.skipped) parts.gradients.look_into_unused(parts.clock.number());
}

LOCKSTEP_INLINE void measure_norm(TrainerParts& parts, const StepInput&) {
  const PlainMath plain;
  const at::Tensor total = parts.gradients.sum_of_squares().tensor(parts.weights.device());
  if (parts.topology.shards().communicates()) {
    const Phase phase("lockstep::waiting", parts.timing.waiting);
    parts.topology.shards().all_reduce(total.view({1}), parts.labels.of("the gradient's norm"));
  }
  parts.step.result.grad_norm = total.sqrt().to(parts.weights.result_options());
}

LOCKSTEP_INLINE void vote(TrainerParts& parts, const StepInput&) {
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  Communicator& group = sharing_ranks(parts.topology, parts.gradients);
  parts.step.result.skipped = group.any(parts.step.vetoed, parts.labels.of("the vote on the update"));
}

LOCKSTEP_INLINE void update(TrainerParts& parts, const StepInput& input) {
  parts.step.rate = parts.optimizers.first_rate();
  if (parts.optimizers.needs_closure()) return update_with_closure(parts, input);
  const Phase phase("lockstep::update", parts.timing.update);
  const PlainMath plain;
  parts.optimizers.update(parts.gradients, parts.labels.of("the optimizer's sum over its shards"));
  parts.gradients.show();
  if (input.regime.local) parts.replicas.divergence.note_update(parts.gradients);
}

LOCKSTEP_INLINE void all_gather_shards(TrainerParts& parts, const StepInput&) {
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  parts.weights.all_gather(parts.gradients, parts.labels.of("the exchange of updated shards"));
}

LOCKSTEP_INLINE void tick(TrainerParts& parts, const StepInput&) {
  parts.policies.conclude(/*applied=*/!parts.step.result.skipped);
  if (parts.step.result.skipped) parts.step.rate = parts.optimizers.first_rate();
  parts.clock.tick();
}

inline void run_policys_op(const PolicyHandle& policy, const Entry& op, const Step& step, Timing& timing) {
  // The two hooks run as the caller left autocast.
  std::optional<PlainMath> plain;
  std::optional<Phase> waiting;
  if (op.stage != Stage::before_update && op.stage != Stage::after_step) plain.emplace();
  if (op.scope != Scope::rank) waiting.emplace("lockstep::waiting", timing.waiting);
  policy.run(policy.policy, op.stage, step);
}

LOCKSTEP_INLINE void run_op(TrainerParts& parts, const Entry& op, const StepInput& input) {
  parts.step.op = &op;
  // Each rank may move the weights its own way, so from there to the end of the sweep it holds them all.
  if (op.stage == Stage::perturb) parts.weights.unshard();
  if (op.stage > Stage::restore) parts.weights.reshard();
  if (op.owner == Entry::trainer) {
    parts.code.at(op.stage)(parts, input);
  } else {
    run_policys_op(parts.policies.all()[op.owner], op, Step(parts), parts.timing);
  }
  parts.step.op = nullptr;
  parts.weights.take_back();
}

LOCKSTEP_INLINE void run_plan(TrainerParts& parts, const StepInput& input) {
  Regime regime = input.regime;
  try {
    for (const Entry& op : parts.policies.plan()) {
      if (op.stage == Stage::update && input.extras.before_update) input.extras.before_update();
      if (!regime.runs(op)) continue;
      run_op(parts, op, input);
      regime.skipped = parts.step.result.skipped;
      if (op.stage == Stage::average) regime.rejoined = !parts.replicas.apart();
    }
  } catch (...) {
    parts.step.op = nullptr;
    parts.weights.write_off();
    parts.policies.unwind();
    throw;
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
