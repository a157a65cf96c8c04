// Notices what the user has changed between steps, and has the other owners follow.
#pragma once

#include "lockstep/gradients/gradients.hpp"
#include "lockstep/step/labels.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Layout {
 public:
  /// It never communicates: ranks that now differ have different labels.
  void refresh(Registry& registry, OptimizerSet& optimizers, Gradients& gradients, Labels& labels) {
    Hash hash;
    registry.add_layout(hash);
    optimizers.add_layout(hash);
    const bool changed = hash.value() != hash_;
    if (changed) {
      hash_ = 0;  // So that a refusal below is repeated, even if the user goes back.
      gradients.discard();
      registry.refuse_newcomers();
    }
    optimizers.refresh(changed);
    if (!changed) return;
    result_options_ = registry.result_options();
    labels.note_new_layout();
    survey(registry.parameters());
    hash_ = hash.value();
  }

  /// The device and type of a step's results.
  const at::TensorOptions& result_options() const { return result_options_; }
  at::Device device() const { return result_options_.device(); }
  std::int64_t gradient_bytes() const { return gradient_bytes_; }
  /// Whether any parameter has 16 bits, and whether any that requires a gradient has.
  bool any_narrow_parameter() const { return any_narrow_parameter_; }
  bool any_narrow_gradient() const { return any_narrow_gradient_; }

 private:
  [[gnu::cold]] void survey(const NamedTensors& parameters) {
    gradient_bytes_ = 0;
    any_narrow_parameter_ = any_narrow_gradient_ = false;
    for (const auto& [name, weight] : parameters) {
      const bool narrow = weight.is_floating_point() && weight.element_size() < 4;
      any_narrow_parameter_ = any_narrow_parameter_ || narrow;
      if (!weight.requires_grad()) continue;
      gradient_bytes_ += detail::gradient_bytes(weight);
      any_narrow_gradient_ = any_narrow_gradient_ || narrow;
    }
  }

  std::uint64_t hash_ = 0;
  at::TensorOptions result_options_;
  std::int64_t gradient_bytes_ = 0;
  bool any_narrow_parameter_ = false;
  bool any_narrow_gradient_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
