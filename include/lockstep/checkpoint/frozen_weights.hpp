// Which frozen tensors a checkpoint may leave out.
#pragma once

#include <algorithm>

#include "lockstep/checkpoint/record.hpp"
#include "lockstep/parameters/model.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Leaving a parameter out relies on the next start to supply its values. That cannot work for one that this run has
/// changed by other means, such as a teacher that follows its student, or a layer that another trainer updates.
class FrozenWeights {
 public:
  /// Notes the values that the run starts with.
  [[gnu::cold]] void note_start(const NamedTensors& frozen) {
    at_start_.clear();
    for (const auto& [name, tensor] : frozen) {
      if (tensor.layout() == at::kStrided && !tensor.is_meta()) at_start_[name] = fingerprint(tensor);
    }
  }

  /// The fingerprints of those that have never changed, by name.
  [[gnu::cold]] Values unchanged(const NamedTensors& frozen) {
    Values found;
    for (const auto& [name, tensor] : frozen) {
      if (std::find(changed_.begin(), changed_.end(), name) != changed_.end()) continue;
      const std::string now = fingerprint(tensor);
      if (!at_start_.contains(name)) at_start_[name] = now;
      if (at_start_[name].toStringRef() == now) {
        found[name] = now;
      } else {
        changed_.push_back(name);
      }
    }
    return found;
  }

  const Strings& changed() const { return changed_; }
  void set_changed(Strings names) { changed_ = std::move(names); }

 private:
  Values at_start_;
  Strings changed_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
