// What a pass changes for a while, and must change back.
#pragma once

#include <ATen/autocast_mode.h>

#include <optional>
#include <vector>

#include "lockstep/parameters/registry.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Gradients flow through frozen models, but none is computed for their weights.
class FrozenGuard : Immovable {
 public:
  explicit FrozenGuard(const Registry& registry) {
    for (const NamedTensor& frozen : registry.frozen()) {
      if (frozen.tensor.requires_grad()) thawed_.push_back(frozen.tensor.set_requires_grad(false));
    }
  }
  ~FrozenGuard() {
    for (const at::Tensor& tensor : thawed_) tensor.set_requires_grad(true);
  }

 private:
  Tensors thawed_;
};

/// Eval mode for all models; afterwards every submodule has the mode that it had.
class EvalGuard : Immovable {
 public:
  explicit EvalGuard(Registry& registry) : roles_(registry.roles()) {
    for (const Role& role : roles_) modes_.push_back(role.model.modes());
    for (Role& role : roles_) role.model.train(false);
  }
  ~EvalGuard() {
    for (std::size_t i = 0; i < roles_.size(); ++i) roles_[i].model.set_modes(modes_[i]);
  }

 private:
  std::vector<Role>& roles_;
  std::vector<std::vector<bool>> modes_;
};

/// Autocast keeps the casts of weights, which go stale when the weights change, so none outlives a forward.
class AutocastGuard : Immovable {
 public:
  AutocastGuard(std::optional<at::ScalarType> type, at::DeviceType device)
      : device_(device), active_(type.has_value()) {
    at::autocast::clear_cache();
    if (!type) return;
    was_enabled_ = at::autocast::is_autocast_enabled(device);
    was_type_ = at::autocast::get_autocast_dtype(device);
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::set_autocast_dtype(device, *type);
  }
  ~AutocastGuard() {
    at::autocast::clear_cache();
    if (!active_) return;
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, was_type_);
  }

 private:
  at::DeviceType device_;
  bool active_;
  bool was_enabled_ = false;
  at::ScalarType was_type_ = at::kFloat;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
