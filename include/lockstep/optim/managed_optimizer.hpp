// One of the user's optimizers: its rule if it has one, its options, and keeping its state with its parameters.
#pragma once

#include <c10/util/Type.h>
#include <torch/optim/lbfgs.h>

#include <string>
#include <vector>

#include "lockstep/optim/adaptive.hpp"
#include "lockstep/optim/fused.hpp"
#include "lockstep/optim/group_check.hpp"
#include "lockstep/optim/master_copies.hpp"
#include "lockstep/optim/opaque.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A parameter that an optimizer holds.
struct HeldParameter {
  std::size_t index = 0;  // In the registry.
  std::size_t group = 0;
};

/// What a parameter's state must be like.
struct StateLayout {
  at::Device device = at::kCPU;
  at::ScalarType type = at::ScalarType::Undefined;  // Undefined until the parameter has been seen.
  std::vector<std::int64_t> sizes = {};             // The whole parameter's.

  at::TensorOptions options() const { return at::dtype(type).device(device); }
};

class ManagedOptimizer {
 public:
  [[gnu::cold]] explicit ManagedOptimizer(torch::optim::Optimizer& optimizer)
      : optimizer_(&optimizer),
        fused_(optimizer),
        adaptive_(optimizer),
        own_rule_(dynamic_cast<UpdateRule*>(&optimizer)) {
    if (dynamic_cast<torch::optim::LBFGS*>(&optimizer)) {
      fail(
          {"LBFGS needs a closure, which it would call a different number of times on each rank; use another "
           "optimizer"});
    }
    refuse_overwritten_groups(optimizer);
    try {
      for (auto& group : optimizer.param_groups()) group.options().get_lr();
    } catch (const c10::Error&) {
      has_rate_ = false;  // Options of the user's own need not have one.
    }
  }

  torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  /// Null if it is stepped by its own `step()`.
  UpdateRule* rule() {
    if (fused_.kind() != FusedRule::Kind::none) return &fused_;
    return adaptive_.applies() ? &adaptive_ : own_rule_;
  }
  bool is_elementwise() { return rule() != nullptr && rule()->is_elementwise(); }
  /// Whether it is known that no parameter's update reads another parameter or its gradient.
  bool updates_each_parameter_alone() { return rule() || dynamic_cast<PerParameterStep*>(optimizer_); }
  bool has_rate() const { return has_rate_; }
  OpaqueOptimizer opaque(const Registry& registry) const { return {*optimizer_, registry, name()}; }

  [[gnu::cold]] std::string name() const {
    std::string full = c10::demangle(typeid(*optimizer_).name());
    if (full.starts_with("torch::optim::") || full.starts_with("lockstep::")) return full.substr(full.rfind(':') + 1);
    return full;
  }

  /// Sorted by group, each once.
  std::vector<HeldParameter> held;

  /// Of options of an unknown type, only the rate can be seen.
  void visit_options(std::size_t group, OptionVisitor visit) {
    if (rule()) return rule()->visit_options(group, visit);
    torch::optim::OptimizerOptions& options = optimizer_->param_groups()[group].options();
    if (visit_known_options(options, visit) || !has_rate_) return;
    double rate = options.get_lr();
    visit("lr", rate);
    if (rate != options.get_lr()) options.set_lr(rate);
  }

  /// Changes when an entry of `state()` is added, removed or replaced, as by a load.
  std::uint64_t state_identity() const {
    std::uint64_t sum = 0;
    for (const auto& entry : optimizer_->state()) sum += scramble(reinterpret_cast<std::uintptr_t>(entry.second.get()));
    return sum;
  }

  /// Brings existing state from the layouts `before` to those of `now`, and cuts it down to this rank's shard.
  [[gnu::cold]] void align_state(const Registry& registry, const ShardMap& shards,
                                 const std::vector<StateLayout>& before, const std::vector<StateLayout>& now) {
    if (!rule()) refuse_resized_opaque(registry, before);
    for (const HeldParameter& each : held) {
      const std::size_t i = each.index;
      const NamedTensor& parameter = registry.parameters()[i];
      if (!shards.owns(i)) {
        forget(parameter.tensor);
      } else if (rule()) {
        Values state = rule()->state_of(parameter.tensor);
        for (auto& [field, value] : state) {
          if (!value.isTensor()) continue;
          value = own_part(value.toTensor(), i, parameter, shards, before[i]).to(now[i].device, now[i].type);
        }
        if (!state.empty()) rule()->set_state(parameter.tensor, state);
      } else if (seen(before[i]) && (before[i].device != now[i].device || before[i].type != now[i].type)) {
        if (opaque(registry).move_state(parameter.tensor, before[i].options(), now[i].options())) continue;
        fail({"parameter ", parameter.name,
              " has moved, and its optimizer state cannot follow; give that state a serialize()"});
      }
    }
  }

  /// State that was made without master weights, as in a checkpoint, has 16 bits. `align_state` sees to a rule's.
  [[gnu::cold]] void widen_opaque_state(const Registry& registry, const MasterCopies& masters) {
    for (const HeldParameter& each : held) {
      const at::Tensor& weight = registry.parameters()[each.index].tensor;
      if (!rule() && masters.covers(weight))
        opaque(registry).move_state(weight, weight.options(), weight.options().dtype(at::kFloat));
    }
  }

  /// An optimizer that keeps its state out of `state()`, as one that forwards to another does, cannot be made to
  /// forget.
  [[gnu::cold]] void refuse_hidden_state(const Registry& registry, const ShardMap& shards) {
    if (rule() || !shards.sharded()) return;
    opaque(registry).contents().visit([&](std::size_t parameter, const c10::IValue&) {
      if (shards.owns(parameter)) return;
      fail({"the optimizer ", name(), " keeps state for ", registry.parameters()[parameter].name,
            " outside its state(), so that cannot be divided anew; ",
            "shard it only from a fresh start, and resume with the same sharding"});
    });
  }

  void forget(const at::Tensor& parameter) {
    if (rule()) {
      rule()->set_state(parameter, {});
    } else {
      optimizer_->state().erase(parameter.unsafeGetTensorImpl());
    }
  }

 private:
  static bool seen(const StateLayout& layout) { return layout.type != at::ScalarType::Undefined; }
  static bool resized(const StateLayout& before, const at::Tensor& parameter) {
    return seen(before) && parameter.sizes() != before.sizes;
  }

  [[noreturn, gnu::cold]] static void refuse_shape(const NamedTensor& parameter, const std::string& state_shape,
                                                   const char* advice = "after resizing a parameter, erase its state") {
    fail({"parameter ", parameter.name, " is ", shape_of(parameter.tensor), ", but the optimizer's state for it is ",
          state_shape, "; ", advice});
  }

  /// A tensor of state is whole, or already this rank's piece. Only shapes tell: equal counts of elements do not.
  [[gnu::cold]] static at::Tensor own_part(const at::Tensor& state, std::size_t index, const NamedTensor& parameter,
                                           const ShardMap& shards, const StateLayout& before) {
    const at::Tensor& weight = parameter.tensor;
    if (state.sizes() == weight.sizes()) {
      const at::Tensor part =
          shards.in_pieces(index) ? MasterCopies::shard_of(state.contiguous(), index, shards) : state;
      return part.numel() < state.numel() ? part.clone() : part;
    }
    if (resized(before, weight)) refuse_shape(parameter, shape_of(state.scalar_type(), before.sizes));
    if (state.dim() != 1) refuse_shape(parameter, shape_of(state));
    if (shards.in_pieces(index) && state.numel() == shards.own(index, weight.numel()).length) return state;
    refuse_shape(parameter, shape_of(state), "to change how it is sharded, go through trainer.save() and load()");
  }

  [[gnu::cold]] void refuse_resized_opaque(const Registry& registry, const std::vector<StateLayout>& before) const {
    const NamedTensors& parameters = registry.parameters();
    bool any = false;
    for (const HeldParameter& each : held) any = any || resized(before[each.index], parameters[each.index].tensor);
    if (!any) return;
    opaque(registry).contents().visit([&](std::size_t i, const c10::IValue& value) {
      const bool stale =
          resized(before[i], parameters[i].tensor) && value.isTensor() && value.toTensor().sizes() == before[i].sizes;
      if (stale) refuse_shape(parameters[i], shape_of(value.toTensor()));
    });
  }

  torch::optim::Optimizer* optimizer_;
  FusedRule fused_;
  AdaptiveRule adaptive_;
  UpdateRule* own_rule_;
  bool has_rate_ = true;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
