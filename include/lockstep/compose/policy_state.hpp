// What policies keep from step to step. The trainer reaches it only through their `save` and `load`.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "lockstep/comm/agree.hpp"
#include "lockstep/compose/policy_handle.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Such a value differs between ranks by design, and only its mean over them matters.
inline bool is_ranks_own(const std::string& name, const c10::IValue& value) {
  return name.starts_with("mean/") && value.isTensor();
}

/// A collective. Each member gets the mean of those values. One that only some of them have is from a time when they
/// were apart, and stays as it is.
[[gnu::cold]] inline void average_own_values(const PolicyHandle& policy, const Step& step, Communicator& group,
                                             const Label& label) {
  if (!policy.save) return;
  const Values values = policy.save(policy.policy, step);
  Strings names;
  for (const auto& [name, value] : values) {
    if (is_ranks_own(name, value)) names.push_back(name);
  }
  for (const std::string& packed : gather_text(group, pack_strings(names), label)) {
    const Strings theirs = unpack_strings(packed);
    std::erase_if(names,
                  [&](const std::string& name) { return !std::binary_search(theirs.begin(), theirs.end(), name); });
  }
  Tensors tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names) tensors.push_back(values.at(name).toTensor());
  mean_in_place(Group(group, label), tensors, label.what);
  policy.load(policy.policy, step, values);
}

/// Some policies' state, to be loaded later.
class PolicySnapshot {
 public:
  /// Its tensors may be the live ones.
  void add(const PolicyHandle& policy, Values state) { states_.emplace_back(&policy, std::move(state)); }

  /// Of the state as it is now.
  [[gnu::cold]] void add_copy(const PolicyHandle& policy, const Step& step) {
    Values state = policy.save(policy.policy, step);
    for (auto& [name, value] : state) value = value.isTensor() ? value.toTensor().clone() : value;
    add(policy, std::move(state));
  }

  [[gnu::cold]] void restore(const Step& step) const {
    for (const auto& [policy, state] : states_) policy->load(policy->policy, step, state);
  }

 private:
  std::vector<std::pair<const PolicyHandle*, Values>> states_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
