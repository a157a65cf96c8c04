// A policy's view of the trainer's parts.
#pragma once

#include "lockstep/extend/step.hpp"
#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE World& Step::world() const { return parts_.world; }
LOCKSTEP_INLINE torch::optim::Optimizer& Step::optimizer() const { return parts_.optimizers.all()[0].optimizer(); }
LOCKSTEP_INLINE const std::vector<OptimizerGroup>& Step::optimizer_groups() const { return parts_.optimizers.groups(); }

LOCKSTEP_INLINE std::int64_t Step::steps() const { return parts_.clock.steps(); }
LOCKSTEP_INLINE std::int64_t Step::number() const { return parts_.clock.number(); }
LOCKSTEP_INLINE const StepResult& Step::result() const { return parts_.step.result; }
LOCKSTEP_INLINE double Step::own_count() const { return parts_.step.own_count; }
LOCKSTEP_INLINE bool Step::in_sync() const { return !parts_.replicas.apart(); }

LOCKSTEP_INLINE const NamedTensors& Step::parameters() const { return parts_.registry.parameters(); }
LOCKSTEP_INLINE const NamedTensors& Step::buffers() const { return parts_.registry.buffers().trained; }
LOCKSTEP_INLINE const NamedTensors& Step::all_buffers() const { return parts_.registry.buffers().all; }

LOCKSTEP_INLINE NamedTensors Step::local_parameters() const {
  NamedTensors local = parameters();
  for (std::size_t i = 0; i < local.size(); ++i) {
    if (parts_.weights.shards().keeps_only_a_piece(i)) local[i].tensor = parts_.weights.piece(i);
  }
  return local;
}

LOCKSTEP_INLINE std::function<void(bool)> Step::swap_notice() const { return parts_.weights.swap_notice(); }

LOCKSTEP_INLINE const NamedTensors& Step::weights() const {
  if (!parts_.weights.lends_masters()) return parameters();
  if (!parts_.step.op) detail::fail({"weights() is for a step's ops; in save and load use parameters()"});
  return parts_.weights.borrow(parts_.labels.of(""));
}

LOCKSTEP_INLINE NamedTensors Step::used_parameters() const {
  NamedTensors used;
  for (std::size_t i = 0; i < parameters().size(); ++i) {
    if (parts_.gradients.has(i)) used.push_back(parameters()[i]);
  }
  return used;
}

LOCKSTEP_INLINE NamedTensors Step::gradients() const { return parts_.gradients.all(); }
LOCKSTEP_INLINE void Step::scale_gradient(const at::Tensor& factor) const { parts_.gradients.scale(factor); }

LOCKSTEP_INLINE bool Step::gradient_is_finite() const {
  if (!result().grad_norm.defined()) detail::fail({"gradient_is_finite() is for an op that needs Fact::norm"});
  return !parts_.step.non_finite && std::isfinite(result().grad_norm.item<double>());
}

LOCKSTEP_INLINE bool Step::loss_is_finite() const { return std::isfinite(parts_.step.totals.loss.total.read()); }
LOCKSTEP_INLINE bool Step::skips_non_finite() const { return parts_.policies.has(Trait::skips_non_finite); }
LOCKSTEP_INLINE void Step::mark_non_finite() const { parts_.step.non_finite = true; }
LOCKSTEP_INLINE bool Step::skip_is_routine() const { return parts_.step.routine_skip; }

LOCKSTEP_INLINE void Step::skip(bool routine) const {
  detail::StepRecord& step = parts_.step;
  if (!step.op || !step.op->may_skip || step.op->owner == detail::Entry::trainer)
    detail::fail({"skip() is for an op that declares .may_skip = true; from before_update, return false"});
  (detail::includes(step.op->takes, Fact::agreement) ? step.vetoed : step.result.skipped) = true;
  step.routine_skip = step.routine_skip || routine;
}

LOCKSTEP_INLINE void Step::warn(const std::string& message) const {
  if (parts_.job.rank() == 0) detail::warn({message});
}

LOCKSTEP_INLINE Group Step::all_ranks() const { return {parts_.job.world(), parts_.labels.of("")}; }
LOCKSTEP_INLINE Group Step::sharing_ranks() const { return {parts_.topology.sharing(), parts_.labels.of("")}; }

LOCKSTEP_INLINE Group Step::consecutive_ranks(std::int64_t size) const {
  if (size < 1 || parts_.job.size() % size != 0)
    detail::fail({"groups of ", size, " ranks do not divide the ", parts_.job.size(), " ranks"});
  return {parts_.job.group(static_cast<int>(size)), parts_.labels.of("")};
}

LOCKSTEP_INLINE Group Step::ranks(const std::vector<int>& members) const {
  return {parts_.job.group(members), parts_.labels.of("")};
}

LOCKSTEP_INLINE NamedTensors Step::meet(const Group& group) const {
  std::vector<int> members;
  members.reserve(group.size());
  for (int member = 0; member < group.size(); ++member) members.push_back(group.world_rank(member));
  parts_.replicas.meet(parts_.job.group(members), parts_.labels.of("the averaging of weights"));
  parts_.step.result.averaged = true;
  const NamedTensors& all = weights();
  NamedTensors updated;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (parts_.replicas.divergence.updated[i]) updated.push_back(all[i]);
  }
  return updated;
}

LOCKSTEP_INLINE bool Step::compresses_rounds() const {
  return parts_.policies.settings().compress_rounds && parts_.policies.bucket_codec();
}

LOCKSTEP_INLINE PendingChange Step::mean_change(const Group& group, const Tensors& anchors,
                                                const NamedTensors& weights) const {
  return {group, anchors, tensors_of(weights),
          compresses_rounds() ? parts_.policies.bucket_codec() : detail::BucketCodecHandle{}};
}

}}  // namespace lockstep::LOCKSTEP_ABI
