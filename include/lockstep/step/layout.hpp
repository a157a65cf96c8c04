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
  /// A trainable parameter of 16 bits, or null.
  const NamedTensor* narrow_parameter() const { return narrow_parameter_; }

  [[gnu::cold]] void warn_once_of_narrow_parameters() {
    if (!narrow_parameter_ || std::exchange(warned_, true)) return;
    warn({"parameter ", narrow_parameter_->name, " is ", c10::toString(narrow_parameter_->tensor.scalar_type()),
          ", in which small updates round to nothing; add the policy MasterWeights"});
  }

 private:
  [[gnu::cold]] void survey(const NamedTensors& parameters) {
    gradient_bytes_ = 0;
    narrow_parameter_ = nullptr;
    for (const NamedTensor& parameter : parameters) {
      if (!parameter.tensor.requires_grad()) continue;
      gradient_bytes_ += detail::gradient_bytes(parameter.tensor);
      if (!narrow_parameter_ && parameter.tensor.element_size() < 4) narrow_parameter_ = &parameter;
    }
  }

  std::uint64_t hash_ = 0;
  at::TensorOptions result_options_;
  std::int64_t gradient_bytes_ = 0;
  const NamedTensor* narrow_parameter_ = nullptr;
  bool warned_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
