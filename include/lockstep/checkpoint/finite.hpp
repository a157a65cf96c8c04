// Finding the NaN or infinity with which a run would replace a good checkpoint.
#pragma once

#include <algorithm>
#include <cmath>

#include "lockstep/checkpoint/members.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A tensor that is not finite when the run starts, such as a mask, may stay so, unless it trains and has a NaN.
class FiniteCheck {
 public:
  bool has_start() const { return has_start_; }

  void note_start(const CheckpointMembers& members) {
    exempt_ = non_finite(members, /*with_nan_parameters=*/false);
    has_start_ = true;
  }

  /// The first tensor that has ceased to be finite, or nothing.
  [[gnu::cold]] std::string first_spoilt(const CheckpointMembers& members) const {
    for (const std::string& name : non_finite(members, /*with_nan_parameters=*/true)) {
      if (std::find(exempt_.begin(), exempt_.end(), name) == exempt_.end()) return name;
    }
    return {};
  }

 private:
  [[gnu::cold]] static Strings non_finite(const CheckpointMembers& members, bool with_nan_parameters) {
    const at::NoGradGuard no_grad;
    Strings names;
    for (const CheckpointMember& member : members) {
      const ModelTensors model = member.state->tensors();
      for (const NamedTensors* list : model.all_lists()) {
        for (const NamedTensor& named : *list) {
          const at::Tensor& tensor = model.held(named);
          if (is_finite(tensor)) continue;
          const bool has_nan = tensor.isnan().any().item<bool>();
          if (!with_nan_parameters && list == &model.parameters && has_nan) continue;
          if (list == &model.frozen_models && !has_nan) continue;  // A teacher may fill its mask on first use.
          names.push_back(member.name.empty() ? named.name : text({named.name, " of '", member.name, "'"}));
        }
      }
    }
    return names;
  }

  /// The sum takes one pass and no memory, but may overflow by itself.
  static bool is_finite(const at::Tensor& tensor) {
    const bool has_floats = tensor.is_complex() || (tensor.is_floating_point() && tensor.element_size() > 1);
    if (!has_floats || tensor.layout() != at::kStrided || tensor.is_meta()) return true;
    const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
    return std::isfinite(real.sum().item<double>()) || real.isfinite().all().item<bool>();
  }

  Strings exempt_;
  bool has_start_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
