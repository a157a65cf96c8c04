// One of the user's optimizers: its rule if it has one, its update, and keeping its state with its parameters.
#pragma once

#include <c10/util/Type.h>
#include <torch/optim/lbfgs.h>

#include <memory>
#include <string>
#include <vector>

#include "lockstep/optim/adaptive.hpp"
#include "lockstep/optim/add_group.hpp"
#include "lockstep/optim/fused.hpp"
#include "lockstep/optim/opaque.hpp"
#include "lockstep/optim/weights.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A parameter that an optimizer holds.
struct HeldParameter : NamedTensor {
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
  [[gnu::cold]] ManagedOptimizer(torch::optim::Optimizer& optimizer, const Registry& registry, Weights& weights,
                                 std::string prefix)
      : prefix(std::move(prefix)),
        optimizer_(optimizer),
        registry_(registry),
        weights_(weights),
        stock_rule_(stock_rule(optimizer)) {
    refuse_overwritten_groups(optimizer);
    try {
      for (auto& group : optimizer.param_groups()) group.options().get_lr();
    } catch (const c10::Error&) {
      has_rate_ = false;  // Options of the user's own need not have one.
    }
  }

  std::string prefix;               // Of its names in a checkpoint.
  std::vector<HeldParameter> held;  // Sorted by group, each once.

  torch::optim::Optimizer& optimizer() const { return optimizer_; }
  const Weights& weights() const { return weights_; }
  /// Null if it is stepped by its own `step()`.
  UpdateRule* rule() const { return stock_rule_ ? stock_rule_.get() : own_rule_; }
  bool is_elementwise() const { return rule() != nullptr && rule()->is_elementwise(); }
  bool needs_closure() const { return needs_closure_; }
  /// Whether it is known that no parameter's update reads another parameter or its gradient.
  bool updates_each_parameter_alone() const {
    return rule() ? !rule()->reads_all_parameters() : dynamic_cast<PerParameterStep*>(&optimizer_) != nullptr;
  }
  bool has_rate() const { return has_rate_; }
  OpaqueOptimizer opaque() const { return {optimizer_, registry_, name()}; }

  [[gnu::cold]] std::string name() const {
    std::string full = c10::demangle(typeid(optimizer_).name());
    if (full.starts_with("torch::optim::") || full.starts_with("lockstep::")) return full.substr(full.rfind(':') + 1);
    return full;
  }

  /// Of options of an unknown type, only the rate can be seen.
  void visit_options(std::size_t group, OptionVisitor visit) {
    if (rule()) return rule()->visit_options(group, visit);
    torch::optim::OptimizerOptions& options = optimizer_.param_groups()[group].options();
    if (visit_known_options(options, visit) || !has_rate_) return;
    double rate = options.get_lr();
    visit("lr", rate);
    if (rate != options.get_lr()) options.set_lr(rate);
  }

  /// Changes when an entry of `state()` is added, removed or replaced, as by a load.
  std::uint64_t state_identity() const {
    std::uint64_t sum = 0;
    for (const auto& entry : optimizer_.state()) sum += scramble(reinterpret_cast<std::uintptr_t>(entry.second.get()));
    return sum;
  }

  /// Updates this rank's shard of the parameters that have a gradient.
  void update(const Gradients& gradients, const Label& label) {
    std::vector<Update> updates;
    updates.reserve(held.size());
    for (const HeldParameter& each : held) {
      if (!gradients.has(each.index) || !weights_.shards().owns(each.index)) continue;
      updates.push_back(open(each));
      updates.back().gradient = gradients.of(each.index);
    }
    convert_gradients(updates);
    if (rule()) {
      const auto sum = [&](const at::Tensor& own) { return weights_.sum_over_shards(own, label); };
      rule()->sum_ = sum;
      const auto forget = c10::make_scope_exit([&] { rule()->sum_ = {}; });
      rule()->apply(updates);
    } else {
      opaque_step(optimizer_, updates);
    }
    weights_.close_shards();
  }

  /// A collective among the shards' ranks: the weight that the rule offers in place of a parameter, or of its piece.
  [[gnu::cold]] at::Tensor offered_weight(const HeldParameter& each, const Label& label) {
    at::Tensor own = at::empty({0}, each.tensor.options());
    if (weights_.shards().owns(each.index)) own = rule()->offered_weight(open(each)).to(each.tensor.scalar_type());
    weights_.write_off();
    return weights_.is_in_pieces(each.index) ? own.flatten() : weights_.whole_of(each.index, own, label);
  }

  /// Brings existing state from the layouts `before` to those of `now`, and cuts it down to this rank's shard.
  [[gnu::cold]] void align_state(const std::vector<StateLayout>& before, const std::vector<StateLayout>& now) {
    if (!rule()) refuse_resized_opaque(before);
    forget_other_shards();
    for (const HeldParameter& each : held) {
      const StateLayout &from = before[each.index], &to = now[each.index];
      if (rule()) {
        Values state = rule()->state_of(each.tensor);
        for (auto& [field, value] : state) {
          if (value.isTensor()) value = own_part(value.toTensor(), each, from).to(to.device, to.type);
        }
        if (!state.empty()) rule()->set_state(each.tensor, state);
      } else if (seen(from) && (from.device != to.device || from.type != to.type)) {
        // Its history is in lists, which cannot be rewritten.
        if (dynamic_cast<torch::optim::LBFGS*>(&optimizer_)) optimizer_.state().clear();
        if (opaque().move_state(each.tensor, from.options(), to.options())) continue;
        fail({"parameter ", each.name,
              " has moved, and its optimizer state cannot follow; give that state a serialize()"});
      }
    }
  }

  /// State that was made without master weights, as in a checkpoint, has 16 bits. `align_state` sees to a rule's.
  [[gnu::cold]] void widen_opaque_state() const {
    for (const HeldParameter& each : held) {
      const at::TensorOptions narrow = each.tensor.options();
      if (!rule() && weights_.needs_master(each.tensor))
        opaque().move_state(each.tensor, narrow, narrow.dtype(at::kFloat));
    }
  }

  /// An optimizer that keeps its state out of `state()`, as one that forwards to another does, cannot be made to
  /// forget.
  [[gnu::cold]] void refuse_hidden_state() const {
    if (rule() || !weights_.shards().sharded()) return;
    opaque().contents().visit([&](std::size_t parameter, const c10::IValue&) {
      if (weights_.shards().owns(parameter)) return;
      fail({"the optimizer ", name(), " keeps state for ", registry_.parameters()[parameter].name,
            " outside its state(), so that cannot be divided anew; ",
            "shard it only from a fresh start, and resume with the same sharding"});
    });
  }

  [[gnu::cold]] void forget_other_shards() {
    for (const HeldParameter& each : held) {
      if (weights_.shards().owns(each.index)) continue;
      if (rule()) {
        rule()->set_state(each.tensor, {});
      } else {
        optimizer_.state().erase(each.tensor.unsafeGetTensorImpl());
      }
    }
  }

 private:
  static std::unique_ptr<UpdateRule> stock_rule(torch::optim::Optimizer& optimizer) {
    const StockRule::Kind kind = StockRule::kind_of(optimizer);
    if (kind == StockRule::Kind::none) return nullptr;
    if (kind < StockRule::Kind::rmsprop) return std::make_unique<FusedRule>(optimizer);
    return std::make_unique<AdaptiveRule>(optimizer);
  }

  Update open(const HeldParameter& each) const {
    const at::Tensor shard = weights_.open_shard(each.index, /*must_be_dense=*/rule() != nullptr);
    return {each.tensor, each.group, shard, {}, weights_.shards().own(each.index, each.tensor.numel()).begin};
  }

  /// Gives each gradient its weight's type, and for a rule its order in memory too.
  void convert_gradients(std::vector<Update>& updates) const {
    std::vector<Update*> misfits;
    Tensors weights, gradients;
    for (Update& update : updates) {
      if (rule() ? same_memory_order(update.weight, update.gradient) : update.weight.dtype() == update.gradient.dtype())
        continue;
      misfits.push_back(&update);
      weights.push_back(update.weight);
      gradients.push_back(update.gradient);
    }
    const Tensors converted = empty_like_all(weights, /*widen=*/false);
    copy_all(converted, gradients);
    for (std::size_t i = 0; i < misfits.size(); ++i) misfits[i]->gradient = converted[i];
  }

  static bool seen(const StateLayout& layout) { return layout.type != at::ScalarType::Undefined; }
  static bool resized(const StateLayout& before, const at::Tensor& parameter) {
    return seen(before) && parameter.sizes() != before.sizes;
  }

  [[noreturn, gnu::cold]] static void refuse_shape(
      const NamedTensor& parameter, const std::string& state_shape,
      const char* advice = "resize it with trainer.edit_rows(), or erase its state") {
    fail({"parameter ", parameter.name, " is ", shape_of(parameter.tensor), ", but the optimizer's state for it is ",
          state_shape, "; ", advice});
  }

  /// A tensor of state is whole, or already this rank's piece. Only shapes tell: equal counts of elements do not.
  [[gnu::cold]] at::Tensor own_part(const at::Tensor& state, const HeldParameter& parameter,
                                    const StateLayout& before) const {
    const ShardMap& shards = weights_.shards();
    const at::Tensor& weight = parameter.tensor;
    const std::size_t index = parameter.index;
    if (state.sizes() == weight.sizes()) {
      const at::Tensor part = shards.in_pieces(index) ? shards.part_of(state.contiguous(), index) : state;
      return part.numel() < state.numel() ? part.clone() : part;
    }
    if (resized(before, weight)) refuse_shape(parameter, shape_of(state.scalar_type(), before.sizes));
    if (state.dim() != 1)
      refuse_shape(parameter, shape_of(state),
                   "state is a number or has the weight's shape, so erase what is left from a resizing");
    if (shards.in_pieces(index) && state.numel() == shards.own(index, weight.numel()).length) return state;
    refuse_shape(parameter, shape_of(state), "to change how it is sharded, go through trainer.save() and load()");
  }

  [[gnu::cold]] void refuse_resized_opaque(const std::vector<StateLayout>& before) const {
    const NamedTensors& parameters = registry_.parameters();
    if (std::ranges::none_of(held, [&](const HeldParameter& each) { return resized(before[each.index], each.tensor); }))
      return;
    opaque().contents().visit([&](std::size_t i, const c10::IValue& value) {
      const bool stale =
          resized(before[i], parameters[i].tensor) && value.isTensor() && value.toTensor().sizes() == before[i].sizes;
      if (stale) refuse_shape(parameters[i], shape_of(value.toTensor()));
    });
  }

  torch::optim::Optimizer& optimizer_;
  const Registry& registry_;
  Weights& weights_;
  std::unique_ptr<UpdateRule> stock_rule_;
  UpdateRule* own_rule_ = dynamic_cast<UpdateRule*>(&optimizer_);
  bool needs_closure_ = dynamic_cast<torch::optim::LBFGS*>(&optimizer_) || dynamic_cast<ClosureStep*>(&optimizer_);
  bool has_rate_ = true;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
