// The owner of a trainer's optimizers.
#pragma once

#include <string>
#include <vector>

#include "lockstep/extend/step.hpp"
#include "lockstep/optim/managed_optimizer.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One option of one optimizer's group. What a visitor leaves in `value` is kept.
struct GroupOption {
  const ManagedOptimizer& optimizer;
  std::size_t group;  // Counted across the optimizers.
  const char* name;
  double& value;
};

/// Between `refresh` and the user's next change, each trainable parameter is held by exactly one optimizer, and all
/// state is on its parameter's device, of its type and cut to this rank's shard.
class OptimizerSet : Immovable {
 public:
  OptimizerSet(const Registry& registry, Weights& weights) : registry_(registry), weights_(weights) {}

  /// Once, when the registry has been filled. It leaves the state alone until the first `refresh`.
  [[gnu::cold]] void adopt(const Optimizers& optimizers) {
    if (optimizers.all().empty()) fail({"a trainer needs an optimizer"});
    layouts_.resize(registry_.parameters().size());
    for (torch::optim::Optimizer* optimizer : optimizers.all()) {
      const std::string prefix = optimizers.all().size() == 1 ? "" : text({optimizers_.size(), ":"});
      optimizers_.emplace_back(*optimizer, registry_, weights_, prefix);
      if (optimizers_.back().needs_closure() && !prefix.empty())
        fail({"the optimizer ", optimizers_.back().name(), " needs a closure, and so must be the trainer's only one"});
    }
    list_parameters();
  }

  /// How these optimizers can be divided among `ranks`, of which this is number `rank`. Parameters of
  /// `min_sharded_bytes` or more have their weights divided too.
  [[gnu::cold]] ShardMap divide(int rank, int ranks, std::int64_t min_sharded_bytes) const {
    for (const ManagedOptimizer& optimizer : optimizers_) {
      if (ranks == 1 || optimizer.updates_each_parameter_alone()) continue;
      if (optimizer.rule()) fail({"the optimizer ", optimizer.name(), " reads all parameters, and cannot be sharded"});
      fail({"the optimizer ", optimizer.name(),
            " cannot be sharded, since each rank would see only some gradients; if its step() treats each parameter on "
            "its own, with no norm or other sum over several, also derive it from lockstep::PerParameterStep"});
    }
    std::vector<ShardMap::Request> requests;
    requests.reserve(holders_.size());
    for (const int holder : holders_) {
      const auto bytes = static_cast<std::int64_t>(registry_.parameters()[requests.size()].tensor.nbytes());
      requests.push_back({holder, holder < 0 ? all_elementwise() : optimizers_[holder].is_elementwise(),
                          bytes > 0 && bytes >= min_sharded_bytes});
    }
    return {rank, ranks, registry_.parameters(), std::move(requests)};
  }

  std::vector<ManagedOptimizer>& all() { return optimizers_; }

  [[gnu::cold]] std::string name() const {
    std::string names;
    for (const ManagedOptimizer& optimizer : optimizers_)
      names += text({names.empty() ? "" : " and ", optimizer.name()});
    return names;
  }

  /// Whether all have a rule, so that equal state is saved as equal bytes.
  bool all_have_rules() const { return std::ranges::all_of(optimizers_, &ManagedOptimizer::rule); }
  bool all_elementwise() const { return std::ranges::all_of(optimizers_, &ManagedOptimizer::is_elementwise); }

  /// The learning rate of the first group, if it has one.
  std::optional<double> first_rate() const {
    const auto& groups = optimizers_[0].optimizer().param_groups();
    if (!optimizers_[0].has_rate() || groups.empty()) return std::nullopt;
    return groups[0].options().get_lr();
  }

  /// Those of all optimizers, in order.
  const std::vector<OptimizerGroup>& groups() {
    std::size_t next = 0;
    for (const ManagedOptimizer& optimizer : optimizers_) {
      for (auto& group : optimizer.optimizer().param_groups()) {
        if (next < groups_.size()) groups_[next++].options = &group.options();
      }
    }
    return groups_;
  }

  void visit_options(c10::function_ref<void(const GroupOption&)> visit) {
    std::size_t number = 0;
    for (ManagedOptimizer& optimizer : optimizers_) {
      for (std::size_t group = 0; group < optimizer.optimizer().param_groups().size(); ++group, ++number) {
        optimizer.visit_options(group,
                                [&](const char* name, double& value) { visit({optimizer, number, name, value}); });
      }
    }
  }

  /// What the ranks must agree on, apart from the options.
  [[gnu::cold]] Strings facts() const {
    Strings lines{"the optimizer " + name()};
    for (std::size_t i = 0; i < holders_.size(); ++i) {
      const NamedTensor& parameter = registry_.parameters()[i];
      if (parameter.tensor.requires_grad())
        lines.push_back(text({parameter.name, " in optimizer group ", group_of_[i]}));
    }
    return lines;
  }

  void add_layout(Hash& hash) const {
    for (const ManagedOptimizer& optimizer : optimizers_) {
      for (const auto& group : optimizer.optimizer().param_groups()) {
        hash.word(group.params().size());
        for (const at::Tensor& tensor : group.params())
          hash.word(reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl()));
      }
    }
  }

  /// Catches up with the user. `layout_changed` says whether the parameters or the groups are not as they were.
  void refresh(bool layout_changed) {
    if (layout_changed) list_parameters();
    const bool replaced = state_identity() != identity_;
    state_replaced_ = state_replaced_ || replaced;
    if (layout_changed || replaced) align_state();
  }

  /// Whether the user has loaded or erased state since this was last asked.
  bool take_state_replaced() { return std::exchange(state_replaced_, false); }

  [[gnu::cold]] void align_state() {
    std::vector<StateLayout> now;
    for (std::size_t i = 0; i < layouts_.size(); ++i) {
      const at::Tensor& weight = registry_.parameters()[i].tensor;
      now.push_back(
          {weight.device(), weights_.needs_master(weight) ? at::kFloat : weight.scalar_type(), weight.sizes().vec()});
      if (!weights_.needs_master(weight) || weight.sizes() != layouts_[i].sizes) weights_.masters()[i].reset();
    }
    const bool replaced = state_identity() != identity_;
    for (ManagedOptimizer& optimizer : optimizers_) {
      optimizer.align_state(layouts_, now);
      if (replaced) optimizer.widen_opaque_state();
    }
    layouts_ = std::move(now);
    identity_ = state_identity();
  }

  /// The parameters' shapes are now those of their state, which the caller is about to set or has edited.
  void accept_shapes() {
    for (std::size_t i = 0; i < layouts_.size(); ++i)
      layouts_[i].sizes = registry_.parameters()[i].tensor.sizes().vec();
  }

  void update(const Gradients& gradients, const Label& label) {
    for (ManagedOptimizer& optimizer : optimizers_) optimizer.update(gradients, label);
    identity_ = state_identity();
  }

  bool needs_closure() const { return optimizers_[0].needs_closure(); }

  void update_with_closure(const torch::optim::Optimizer::LossClosure& closure) {
    if (weights_.trains_in_16_bits())
      fail({"the optimizer ", name(), " needs weights of 32 bits or more; add Autocast"});
    optimizers_[0].optimizer().step(closure);
    // LBFGS keeps scratch room of undefined tensors, which its own `save` cannot write.
    for (const auto& entry : optimizers_[0].optimizer().state()) {
      if (auto* const state = dynamic_cast<torch::optim::LBFGSParamState*>(entry.second.get())) state->al().reset();
    }
    identity_ = state_identity();
  }

 private:
  std::uint64_t state_identity() const {
    std::uint64_t sum = 0;
    for (const ManagedOptimizer& optimizer : optimizers_) sum += optimizer.state_identity();
    return sum;
  }

  /// Finds out who holds what, and throws if those are the wrong parameters.
  [[gnu::cold]] void list_parameters() {
    const NamedTensors& parameters = registry_.parameters();
    holders_.assign(parameters.size(), -1);
    group_of_.assign(parameters.size(), 0);
    groups_.clear();
    for (std::size_t holder = 0; holder < optimizers_.size(); ++holder) {
      optimizers_[holder].held.clear();
      for (std::size_t group = 0; group < optimizers_[holder].optimizer().param_groups().size(); ++group)
        list_group(static_cast<int>(holder), group);
    }
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (holders_[i] >= 0 || !parameters[i].tensor.requires_grad()) continue;
      fail({"parameter ", parameters[i].name, " requires a gradient, but ",
            optimizers_.size() == 1 ? "the optimizer does not hold it" : "none of the optimizers holds it",
            "; add it, or turn its requires_grad off"});
    }
  }

  [[gnu::cold]] void list_group(int holder, std::size_t group) {
    ManagedOptimizer& optimizer = optimizers_[holder];
    Tensors& tensors = optimizer.optimizer().param_groups()[group].params();
    std::string least = text({"\x7f", groups_.size()});
    for (std::size_t position = 0; position < tensors.size(); ++position) {
      const auto index = registry_.index_of(tensors[position]);
      if (!index) refuse_stranger(tensors[position], group, position);
      const std::string& name = registry_.parameters()[*index].name;
      if (holders_[*index] >= 0) {
        if (holders_[*index] != holder) fail({"parameter ", name, " is in two optimizers; leave it out of one"});
        if (group_of_[*index] != groups_.size()) fail({"parameter ", name, " is in two of the optimizer's groups"});
        // `parameters()` lists a tied weight twice, and the optimizer's own `step` would update it twice.
        if (!optimizer.rule()) tensors.erase(tensors.begin() + static_cast<std::ptrdiff_t>(position--));
        continue;
      }
      if (weights_.shards().in_pieces(*index) && !optimizer.is_elementwise()) {
        fail({"parameter ", name, " is sharded in pieces, which ", optimizer.name(),
              " cannot update; build a new trainer"});
      }
      holders_[*index] = holder;
      group_of_[*index] = groups_.size();
      optimizer.held.push_back({registry_.parameters()[*index], *index, group});
      least = std::min(least, name);
    }
    groups_.push_back({.name = least, .place = {holder, group}});
  }

  [[noreturn, gnu::cold]] void refuse_stranger(const at::Tensor& tensor, std::size_t group,
                                               std::size_t position) const {
    for (const NamedTensor& frozen : registry_.frozen()) {
      if (frozen.tensor.is_same(tensor))
        fail({"the optimizer holds ", frozen.name, ", which belongs to a Frozen model; leave it out"});
    }
    fail({"the optimizer holds a tensor that belongs to none of the trainer's models: ", shape_of(tensor),
          ", parameter ", position, " of group ", group, "; add its model to Wrapped<...>, or leave it out"});
  }

  const Registry& registry_;
  Weights& weights_;
  std::vector<ManagedOptimizer> optimizers_;
  std::vector<OptimizerGroup> groups_;
  // By parameter.
  std::vector<int> holders_;           // The optimizer, or -1.
  std::vector<std::size_t> group_of_;  // Counted across the optimizers.
  std::vector<StateLayout> layouts_;   // As last seen.

  std::uint64_t identity_ = 0;
  bool state_replaced_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
