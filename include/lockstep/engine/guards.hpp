// What a step changes for a while, and must change back.
#pragma once

#include <ATen/autocast_mode.h>

#include <optional>
#include <vector>

#include "lockstep/engine/registry.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

class FlagGuard : Immovable {
 public:
  explicit FlagGuard(bool& flag) : flag_(flag), before_(std::exchange(flag, true)) {}
  ~FlagGuard() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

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
  std::vector<at::Tensor> thawed_;
};

/// Eval mode for the trained models; afterwards every submodule has the mode that it had.
class EvalGuard : Immovable {
 public:
  explicit EvalGuard(Registry& registry) {
    for (Role& role : registry.roles()) {
      if (!role.frozen) before_.emplace_back(&role.model, role.model.modes());
    }
    for (auto& [model, modes] : before_) model->train(false);
  }
  ~EvalGuard() {
    for (auto& [model, modes] : before_) model->set_modes(modes);
  }

 private:
  std::vector<std::pair<Model*, std::vector<bool>>> before_;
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

/// The trainer's own arithmetic is neither recorded nor autocast, whatever the caller has turned on.
struct PlainMath {
  at::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

/// Copies of tensors, to put back later. Their memory is reused from one step to the next.
class Snapshot {
 public:
  void take(const NamedTensors& tensors) {
    const PlainMath plain;
    copies_.resize(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i].tensor;
      at::Tensor& copy = copies_[i];
      const bool fits = copy.defined() && copy.sizes() == tensor.sizes() &&
                        copy.options().type_equal(tensor.options()) && copy.device() == tensor.device();
      copy = fits ? copy.copy_(tensor) : tensor.clone();
    }
  }

  void restore(const NamedTensors& tensors) const {
    const PlainMath plain;
    for (std::size_t i = 0; i < copies_.size(); ++i) {
      const at::Tensor& tensor = tensors.at(i).tensor;
      if (tensor.sizes() != copies_[i].sizes()) tensor.resize_(copies_[i].sizes());
      overwrite(tensor, copies_[i]);
    }
  }

 private:
  std::vector<at::Tensor> copies_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
