// Looking at a run between its steps, without changing it.
#pragma once

#include <vector>

#include "lockstep/step/regrouping.hpp"
#include "lockstep/step/saved_modes.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A collective. It averages if the ranks are apart, and else copies rank 0's buffers.
inline void synchronize_ranks(TrainerParts& parts) {
  if (parts.divergence.apart()) return rejoin(parts);
  const Label label = parts.labels.of("synchronize()");
  const NamedTensors& buffers = parts.registry.buffers().trained;
  broadcast_shapes(parts.job.world(), buffers, 0, label);
  broadcast_tensors(parts.job.world(), buffers, 0, label);
}

/// All that synchronizing the ranks or running the models may change, to be put back. Nothing here communicates.
class RunSnapshot : Immovable {
 public:
  explicit RunSnapshot(TrainerParts& parts)
      : parts_(parts),
        generators_(Generators::read(parts.layout.device())),
        divergence_(parts.divergence),
        spot_checks_(parts.spot_checks),
        copied_buffers_(parts.record->copied_buffers),
        step_(parts.step) {
    for (const Role& role : parts.registry.roles()) modes_.add(role.model);
    buffers_.take(dense_only(parts.registry.buffers().all));
    if (!divergence_.apart()) return;
    parameters_.take(parts.registry.parameters());
    masters_ = parts.optimizers.masters().clone();
    for (std::size_t owner = 0; owner < parts.policies.all().size(); ++owner) {
      const PolicyHandle& policy = parts.policies.all()[owner];
      if (!policy.save || !runs_in_synchronize(owner)) continue;
      Values state = policy.save(policy.policy, Step(parts));
      for (auto& [name, value] : state) value = value.isTensor() ? value.toTensor().clone() : value;
      policies_.emplace_back(&policy, std::move(state));
    }
  }

  /// To be called once.
  void restore() {
    generators_.write(parts_.layout.device());
    modes_.apply();
    buffers_.restore(dense_only(parts_.registry.buffers().all));
    if (!divergence_.apart()) return;
    parameters_.restore(parts_.registry.parameters());
    parts_.optimizers.masters() = std::move(masters_);
    parts_.divergence = divergence_;
    parts_.spot_checks = spot_checks_;
    parts_.record->copied_buffers = copied_buffers_;
    parts_.step = step_;
    for (const auto& [policy, state] : policies_) policy->load(policy->policy, Step(parts_), state);
  }

 private:
  bool runs_in_synchronize(std::size_t owner) const {
    const Regime synchronizing{.synchronizing = true, .round_end = true, .rejoined = true};
    for (const Entry& op : parts_.policies.plan()) {
      if (std::cmp_equal(op.owner, owner) && synchronizing.runs(op)) return true;
    }
    return &parts_.policies.all()[owner] == parts_.policies.averager();
  }

  TrainerParts& parts_;
  Generators generators_;
  SavedModes modes_;
  Snapshot buffers_;

  // The rest changes only if the ranks are apart.
  Divergence divergence_;
  SpotChecks spot_checks_;
  CopiedBuffers copied_buffers_;
  StepRecord step_;
  Snapshot parameters_;
  MasterCopies masters_;
  std::vector<std::pair<const PolicyHandle*, Values>> policies_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
