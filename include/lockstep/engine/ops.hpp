// The executors of the ops that belong to no one policy.
#pragma once

#include <cmath>

#include "lockstep/engine/sweep.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Selects an op's executor by overloading.
template <Op O>
struct Do {};

inline void run(Do<Op::sweep>, Engine& engine, Communicator& group) { Sweep(engine, Op::sweep, group).run(); }
inline void run(Do<Op::sweep_each>, Engine& engine, Communicator& group) { Sweep(engine, Op::sweep_each, group).run(); }

/// Multiplies this rank's part of the gradient.
inline void scale_gradient(Engine& engine, const at::Tensor& factor) {
  for (const Bucket& bucket : engine.buckets->buckets) {
    const at::Tensor& values = engine.step.probing ? bucket.flat : bucket.share;
    values.mul_(factor.is_cpu() ? factor : factor.to(values.device()));
  }
}

inline void run(Do<Op::normalise>, Engine& engine, Communicator&) {
  const double unit = gradient_unit(engine, *engine.step.sharing);
  if (engine.step.count == unit) return;
  scale_gradient(engine, at::scalar_tensor(engine.step.count > 0 ? unit / engine.step.count : 0.0, at::kDouble));
}

inline void run(Do<Op::measure>, Engine& engine, Communicator& group) {
  const PlainMath plain;
  Sum squares;
  for (const Bucket& bucket : engine.buckets->buckets) {
    const at::Tensor& values = bucket.share;
    // ATen's sum on the CPU depends on the number of threads, and ranks must get the same bits.
    if (!values.is_cpu()) {
      squares.add(at::linalg_vector_norm(values).to(at::kDouble).square(), "a norm");
    } else if (values.scalar_type() == at::kFloat) {
      squares.add(sum_of_squares(values.const_data_ptr<float>(), values.numel()), "a norm");
    } else {
      squares.add(sum_of_squares(values.const_data_ptr<double>(), values.numel()), "a norm");
    }
  }
  const at::Tensor total = squares.tensor(engine.results.device());
  if (engine.shares.sharded()) {
    const Phase phase("lockstep::waiting", engine.timing.waiting);
    group.all_reduce(total.view({1}), engine.label("the gradient's norm"));
  }
  engine.step.result.grad_norm = total.sqrt().to(engine.results);
}

/// After `measure`, the same on all sharing ranks.
inline bool gradient_is_finite(const Engine& engine) {
  return !engine.step.tainted && std::isfinite(engine.step.result.grad_norm.item<double>());
}

inline bool loss_is_finite(const Engine& engine) { return std::isfinite(engine.step.scores.loss().total.read()); }

inline void run(Do<Op::vote>, Engine& engine, Communicator& group) {
  const Phase phase("lockstep::waiting", engine.timing.waiting);
  engine.step.result.skipped = group.any(engine.step.vetoed, engine.label("the vote on the update"));
}

inline void run(Do<Op::update>, Engine& engine, Communicator&) {
  const Phase phase("lockstep::update", engine.timing.update);
  const PlainMath plain;
  engine.updater->step(engine.buckets->places, engine.registry.parameters(), engine.shares);
  for (const Place& place : engine.buckets->places) {
    if (!place.used) continue;
    if (engine.settings.cadence.local(engine.steps + 1)) engine.drift.updated[place.parameter] = true;
    // The gradient stays visible, as after a plain step, where that costs nothing.
    const bool visible = !engine.shares.sharded() && place.gradient.dtype() == place.weight.dtype();
    place.weight.mutable_grad() = visible ? place.gradient : at::Tensor();
  }
}

/// Averages what any rank has updated, and copies the buffers of the lowest rank that ran a batch.
inline void run(Do<Op::average>, Engine& engine, Communicator& group) {
  if (engine.settings.weights_swapped) fail({"other weights are swapped in; synchronize before you swap"});
  const Phase phase("lockstep::waiting", engine.timing.waiting);
  const Label label = engine.label("the averaging of weights");
  const NamedTensors& parameters = engine.registry.parameters();
  std::vector<double> flags(engine.drift.updated.begin(), engine.drift.updated.end());
  flags.resize(parameters.size() + group.size());
  flags[parameters.size() + group.rank()] = engine.drift.ran ? 1 : 0;
  group.all_reduce(flags, label);

  std::vector<at::Tensor> tensors;
  engine.averaged.assign(parameters.size(), false);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    engine.averaged[i] = flags[i] > 0;
    if (flags[i] > 0) tensors.push_back(parameters[i].tensor);
  }
  average_tensors(group, tensors, label);
  int root = 0;
  while (root < group.size() && flags[parameters.size() + root] == 0) ++root;
  broadcast_tensors(group, engine.registry.all_buffers(), root % group.size(), label);

  engine.drift = {.updated = std::vector<bool>(parameters.size())};
  engine.step.result.averaged = true;
}

inline void run(Do<Op::tick>, Engine& engine, Communicator&) { ++engine.steps; }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
