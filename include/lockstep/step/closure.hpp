// The update of an optimizer that asks for the loss and the gradient again and again, as LBFGS does.
#pragma once

#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Runs the ops that make and shape the gradient again, at today's weights. They draw the same random numbers as the
/// first time, and leave no trace in the buffers. Those that judge the step have had their say.
[[gnu::cold]] inline void evaluate_again(TrainerParts& parts, const StepInput& input, const StepRecord& first) {
  const at::Device device = parts.weights.device();
  const Generators after_first = Generators::read(device);
  Snapshot buffers;
  buffers.take(parts.registry.buffers().all);
  parts.policies.conclude(/*applied=*/true);
  parts.step = first;
  input.generators.write(device);
  const StepInput without_extras{.window = input.window, .regime = input.regime};
  for (const Entry& op : parts.policies.plan()) {
    const bool judges = op.stage == Stage::scale || op.stage == Stage::skip;
    if (op.stage >= Stage::probe && op.stage <= Stage::clip && !judges && input.regime.runs(op))
      run_op(parts, op, without_extras);
  }
  buffers.restore(parts.registry.buffers().all);
  after_first.write(device);
}

/// The sharing ranks get the same numbers, and so ask equally often. The step reports the first evaluation.
[[gnu::cold]] inline void update_with_closure(TrainerParts& parts, const StepInput& input) {
  const StepRecord first = parts.step;
  const NamedTensors& parameters = parts.registry.parameters();
  int calls = 0;
  parts.optimizers.update_with_closure([&] {
    const at::NoGradGuard no_grad;
    for (const NamedTensor& parameter : parameters) parameter.tensor.mutable_grad().reset();
    if (calls++ > 0) evaluate_again(parts, input, first);
    // These are copies, since the optimizer may keep one while the next call fills the buckets again.
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (parts.gradients.has(i))
        parameters[i].tensor.mutable_grad() = parts.gradients.of(i).clone(at::MemoryFormat::Contiguous);
    }
    return parts.step.result.loss;
  });
  parts.step = first;
  if (!input.regime.local) return;
  // The optimizer's history may also move a parameter that has no gradient now.
  for (const HeldParameter& held : parts.optimizers.all()[0].held) {
    if (parts.weights.has_trained(held.index)) parts.replicas.divergence.updated[held.index] = true;
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
