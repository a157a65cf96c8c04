// Modules' training flags as they were, for a forward that is run again later, or after an evaluation.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

#include <utility>
#include <vector>

#include "lockstep/parameters/model.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class SavedModes {
 public:
  SavedModes() = default;
  explicit SavedModes(const std::vector<Role>& roles) {
    for (const Role& role : roles) add(role.model);
  }

  void add(const Model& model) {
    if (!model.empty()) models_.emplace_back(model, model.modes());
  }

  /// Runs `work` in the saved modes, and then returns to the present ones.
  void apply_during(c10::function_ref<void()> work) const {
    SavedModes present;
    for (const auto& saved : models_) present.add(saved.first);
    const auto go_back = c10::make_scope_exit([&] { present.apply(); });
    apply();
    work();
  }

  void apply() const {
    for (const auto& [model, modes] : models_) {
      if (model.modes() != modes) model.set_modes(modes);
    }
  }

 private:
  std::vector<std::pair<Model, std::vector<bool>>> models_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
