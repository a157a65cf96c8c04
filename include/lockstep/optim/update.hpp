// One optimizer's update: from the gradient's slots to what its rule, or its own `step()`, expects.
#pragma once

#include <c10/util/ScopeExit.h>

#include <vector>

#include "lockstep/gradients/gradients.hpp"
#include "lockstep/optim/managed_optimizer.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Updates this rank's shard of the parameters that have a gradient.
class OptimizerUpdate {
 public:
  OptimizerUpdate(ManagedOptimizer& optimizer, const ShardMap& shards, MasterCopies& masters)
      : optimizer_(optimizer), shards_(shards), masters_(masters) {}

  void run(const Gradients& gradients) {
    updates_.reserve(optimizer_.held.size());
    for (const HeldParameter& each : optimizer_.held) {
      const GradientSlot* const slot = gradients.used_slot(each.index);
      if (slot && shards_.owns(each.index))
        updates_.push_back({slot->weight, each.group, target(*slot), slot->gradient});
    }
    convert_gradients();
    if (optimizer_.rule()) {
      optimizer_.rule()->apply(updates_);
    } else {
      step_opaque();
    }
    copy_all(rounded_.to, rounded_.from);
    copy_all(scattered_.to, scattered_.from);
  }

 private:
  struct Copies {
    Tensors to, from;

    const at::Tensor& add(const at::Tensor& target, const at::Tensor& source) {
      to.push_back(target);
      return from.emplace_back(source);
    }
  };

  /// The tensor that the optimizer changes. A dense parameter is updated in place whatever its order in memory, but
  /// pieces are cut in logical order.
  at::Tensor target(const GradientSlot& slot) {
    at::Tensor weight = slot.weight;
    const bool in_pieces = shards_.in_pieces(slot.parameter);
    const bool fits = in_pieces ? weight.is_contiguous() : weight.is_non_overlapping_and_dense();
    if (!fits && optimizer_.rule()) weight = scattered_.add(weight, weight.contiguous());
    if (in_pieces) weight = alias(weight, slot.span.begin, {slot.span.length});
    return masters_.covers(weight) ? rounded_.add(weight, masters_.of(slot.parameter, weight)) : weight;
  }

  void convert_gradients() {
    std::vector<Update*> misfits;
    Tensors weights, gradients;
    for (Update& update : updates_) {
      const bool fits = optimizer_.rule() ? same_memory_order(update.weight, update.gradient)
                                          : update.weight.dtype() == update.gradient.dtype();
      if (fits) continue;
      misfits.push_back(&update);
      weights.push_back(update.weight);
      gradients.push_back(update.gradient);
    }
    const Tensors converted = empty_like_all(weights, /*widen=*/false);
    copy_all(converted, gradients);
    for (std::size_t i = 0; i < misfits.size(); ++i) misfits[i]->gradient = converted[i];
  }

  /// The optimizer knows only the parameters themselves, so each that has a master copy becomes that for the moment.
  void step_opaque() {
    Tensors lent, originals;
    const auto give_back = c10::make_scope_exit([&] {
      for (std::size_t i = 0; i < lent.size(); ++i) {
        lent[i].mutable_grad().reset();
        rounded_.from[i].set_data(lent[i].variable_data());
        lent[i].set_data(originals[i]);
      }
    });
    for (const Update& update : updates_) {
      if (!update.weight.is_same(update.parameter)) {
        lent.push_back(update.parameter);
        originals.push_back(update.parameter.variable_data());
        update.parameter.set_data(update.weight);
      }
      update.parameter.mutable_grad() = update.gradient;
    }
    optimizer_.optimizer().step();
  }

  ManagedOptimizer& optimizer_;
  const ShardMap& shards_;
  MasterCopies& masters_;
  std::vector<Update> updates_;
  Copies rounded_;    // From master copies.
  Copies scattered_;  // From dense copies of strided parameters.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
