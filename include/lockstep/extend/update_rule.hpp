// How an optimizer's step is taken, and how its state may be divided among ranks.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/optim/optimizer.h>

#include <vector>

#include "lockstep/parameters/model.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// One parameter's part in an update. `weight` and `gradient` are dense, and alike in shape, type and order in memory.
struct Update {
  at::Tensor parameter;  // The model's own, by which state is kept.
  std::size_t group = 0;
  at::Tensor weight;  // To be changed in place: the parameter, its 32-bit copy, or this rank's flat piece of either.
  at::Tensor gradient;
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

  /// `updates` are sorted by group.
  virtual void apply(const std::vector<Update>& updates) = 0;

  /// Calls `visit(name, value)` for each option of a group, the rate as "lr", and keeps what `visit` leaves there.
  virtual void visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) = 0;

  /// A parameter's state: numbers, and tensors like its `Update::weight`. Names have no slash. None at first.
  virtual Values state_of(const at::Tensor& parameter) const = 0;
  /// Replaces that state. With no values, it forgets it.
  virtual void set_state(const at::Tensor& parameter, const Values& state) = 0;
};

/// An optimizer without a rule derives from this too, to declare that its `step()` treats each parameter on its own. It
/// can then be sharded, by whole parameters.
struct PerParameterStep {};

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
