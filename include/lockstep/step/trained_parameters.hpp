// Which parameters a run has ever trained.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/parameters/model.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A checkpoint may leave out only the others: one that has trained and is frozen now exists nowhere else.
class TrainedParameters {
 public:
  bool contains(const NamedTensor& parameter) const {
    return parameter.tensor.requires_grad() || std::binary_search(names_.begin(), names_.end(), parameter.name);
  }

  /// Adds those that require a gradient in the step that begins.
  [[gnu::cold]] void note_step(const NamedTensors& parameters) {
    Strings names;
    for (const NamedTensor& parameter : parameters) {
      if (contains(parameter)) names.push_back(parameter.name);
    }
    std::sort(names.begin(), names.end());
    names_ = std::move(names);
  }

  void save(Values& values) const { values["round/trained"] = pack_strings(names_); }

  /// Format 1 does not say, so there any may have trained.
  [[gnu::cold]] void load(const Values& values, const NamedTensors& parameters) {
    names_.clear();
    if (values.contains("round/trained")) {
      names_ = unpack_strings(values.at("round/trained").toStringRef());
    } else {
      for (const NamedTensor& parameter : parameters) names_.push_back(parameter.name);
    }
    std::sort(names_.begin(), names_.end());
  }

 private:
  Strings names_;  // Sorted.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
