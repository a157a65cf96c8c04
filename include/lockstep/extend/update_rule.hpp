// How an optimizer's step is taken, and how its state may be divided among ranks.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/optim/optimizer.h>

#include <vector>

#include "lockstep/parameters/model.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {
class ManagedOptimizer;
}

/// One parameter's part in an update. `weight` and `gradient` are dense, and alike in shape, type and order in memory.
struct Update {
  at::Tensor parameter;  // The model's own, by which state is kept.
  std::size_t group = 0;
  at::Tensor weight;  // To be changed in place: the parameter, its 32-bit copy, or this rank's flat piece of either.
  at::Tensor gradient;
  std::int64_t offset = 0;  // Where a piece starts among the parameter's elements.
};

/// LibTorch's optimizers have a rule, and so has an optimizer that also derives from this class. The trainer then
/// calls the rule in place of `step()`, and moves, shards, compares and saves the state through it. Any other optimizer
/// is stepped by its own `step()`.
class UpdateRule {
 public:
  virtual ~UpdateRule() = default;

  /// Whether each element's update is independent of the others', so that a parameter may be cut into flat pieces.
  /// If not, it may read the rest of its own parameter, but no other.
  virtual bool is_elementwise() const = 0;
  /// One that needs more of the other parameters than `sum_over_shards` gives cannot be sharded.
  virtual bool reads_all_parameters() const { return false; }

  /// `updates` are sorted by group.
  virtual void apply(const std::vector<Update>& updates) = 0;

  /// Calls `visit(name, value)` for each option of a group, the rate as "lr", and keeps what `visit` leaves there.
  virtual void visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) = 0;

  /// A parameter's state: numbers, and tensors like its `Update::weight`. Names have no slash. None at first.
  virtual Values state_of(const at::Tensor& parameter) const = 0;
  /// Replaces that state. With no values, it forgets it.
  virtual void set_state(const at::Tensor& parameter, const Values& state) = 0;
  /// Whether that tensor of state starts as the weights do, and not at zero, in rows that `edit_rows` appends.
  virtual bool is_copy_of_weights(const std::string& /*name*/) const { return false; }

  /// Numbers that belong to no parameter, and are the same in all shards.
  virtual Values shared_state() const { return {}; }
  virtual void set_shared_state(const Values& /*state*/) {}

  /// Whether other weights than the trained ones are to be evaluated and exported.
  virtual bool offers_weights() const { return false; }
  /// Those, in place of `piece.weight`. It has no gradient.
  virtual at::Tensor offered_weight(const Update& piece) const { return piece.weight; }

 protected:
  /// In `apply`, a collective among the ranks that share this optimizer. Each has its `apply` called, even with no
  /// updates.
  at::Tensor sum_over_shards(const at::Tensor& own) const { return sum_ ? sum_(own) : own; }

 private:
  friend class detail::ManagedOptimizer;
  c10::function_ref<at::Tensor(const at::Tensor&)> sum_;
};

/// An optimizer without a rule derives from this too, to declare that its `step()` treats each parameter on its own. It
/// can then be sharded, by whole parameters.
struct PerParameterStep {};

/// One whose `step` needs a closure, as LBFGS's does, derives from this too.
struct ClosureStep {};

/// One optimizer or several, which together hold each trained parameter once. It borrows them.
class Optimizers {
 public:
  explicit Optimizers(torch::optim::Optimizer& only) : all_{&only} {}
  explicit Optimizers(std::vector<torch::optim::Optimizer*> all) : all_(std::move(all)) {}

  const std::vector<torch::optim::Optimizer*>& all() const { return all_; }

 private:
  std::vector<torch::optim::Optimizer*> all_;
};

/// In place of a trainer's optimizer. They have one gradient, norm, skip and clock.
template <std::derived_from<torch::optim::Optimizer>... More>
Optimizers optimizers(torch::optim::Optimizer& first, More&... more) {
  return Optimizers(std::vector<torch::optim::Optimizer*>{&first, &more...});
}

}}  // namespace lockstep::LOCKSTEP_ABI
