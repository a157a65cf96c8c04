// Looking at a run between its steps, without changing it.
#pragma once

#include "lockstep/compose/policy_state.hpp"
#include "lockstep/parameters/saved_modes.hpp"
#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// All that synchronizing the ranks or running the models may change, to be put back. Nothing here communicates.
class RunSnapshot : Immovable {
 public:
  explicit RunSnapshot(TrainerParts& parts) : parts_(parts) {
    buffers_.take(parts.registry.buffers().all);
    if (!divergence_.apart) return;
    parameters_.take(parts.registry.parameters());
    for (const at::Tensor& master : parts.weights.masters())
      masters_.push_back(master.defined() ? master.clone() : master);
    for (std::size_t owner = 0; owner < parts.policies.all().size(); ++owner) {
      const PolicyHandle& policy = parts.policies.all()[owner];
      if (policy.save && runs_in_synchronize(owner)) policies_.add_copy(policy, Step(parts));
    }
  }

  /// To be called once.
  void restore() {
    generators_.write(parts_.weights.device());
    modes_.apply();
    buffers_.restore(parts_.registry.buffers().all);
    if (!divergence_.apart) return;
    parameters_.restore(parts_.registry.parameters());
    parts_.weights.masters() = std::move(masters_);
    parts_.replicas.divergence = divergence_;
    parts_.replicas.spot_checks = spot_checks_;
    parts_.replicas.copied_buffers() = copied_buffers_;
    parts_.step = step_;
    policies_.restore(Step(parts_));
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
  Generators generators_ = Generators::read(parts_.weights.device());
  SavedModes modes_{parts_.registry.roles()};
  Snapshot buffers_;

  // The rest changes only if the ranks are apart.
  Divergence divergence_ = parts_.replicas.divergence;
  SpotChecks spot_checks_ = parts_.replicas.spot_checks;
  CopiedBuffers copied_buffers_ = parts_.replicas.copied_buffers();
  StepRecord step_ = parts_.step;
  Snapshot parameters_;
  Tensors masters_;
  PolicySnapshot policies_;
};

/// Puts the weights that the optimizers offer, if any, into the models. That is a collective.
class OfferedWeights : Immovable {
 public:
  OfferedWeights(OptimizerSet& optimizers, const Weights& weights, const Topology& topology, const Label& label) {
    const PlainMath plain;
    Tensors offered;
    for (ManagedOptimizer& optimizer : optimizers.all()) {
      if (!optimizer.rule() || !optimizer.rule()->offers_weights()) continue;
      for (const HeldParameter& each : optimizer.held) {
        if (!weights.has_trained(each.index)) continue;
        replaced_.push_back({each.name, weights.is_in_pieces(each.index) ? weights.piece(each.index) : each.tensor});
        offered.push_back(optimizer.offered_weight(each, label).clone());
      }
    }
    if (!any()) return;
    // Ranks that have stepped apart have optimizers of their own, even once their weights are equal.
    if (topology.ranks_with_equal_state() < topology.job().size())
      mean_in_place(Group(topology.job().world(), label), offered, label.what);
    trained_.take(replaced_);
    copy_into(replaced_, offered);
  }

  bool any() const { return !replaced_.empty(); }
  void restore() const { trained_.restore(replaced_); }

 private:
  NamedTensors replaced_;
  Snapshot trained_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
