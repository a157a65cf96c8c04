// The policies' section of a checkpoint. docs/checkpoint-format.md lists its names.
#pragma once

#include <optional>
#include <string>

#include "lockstep/checkpoint/checkpointable.hpp"
#include "lockstep/compose/policy_set.hpp"
#include "lockstep/compose/policy_state.hpp"
#include "lockstep/optim/weights.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A policy may keep a 32-bit copy of every parameter under its name. Those that equal a frozen parameter that is left
/// out are left out too, and listed under this key: the copy's name, and then the parameter's.
inline constexpr const char* frozen_copies_key = "frozen_copies";
/// A `Frozen` model's tensors are saved among the policies' state, and only once the run has changed them.
inline constexpr const char* frozen_model_prefix = "frozen/";
/// In a rank's own section, for the policies' values that belong to it alone.
inline constexpr const char* own_values_prefix = "policies/";

/// Names may hold any character, so their length goes first.
inline std::string prefix_of(const PolicyHandle& policy) {
  return text({std::string_view(policy.name).size(), ":", policy.name, "/"});
}

/// The sharded weight of which a policy keeps a piece under this key: its name, or a prefix, a slash and its name.
[[gnu::cold]] inline std::optional<std::size_t> weight_of_piece(const PolicySet& policies, const Weights& weights,
                                                                const std::string& key) {
  for (const PolicyHandle& policy : policies.all()) {
    if (!includes(policy.traits, Trait::keeps_pieces) || !key.starts_with(prefix_of(policy))) continue;
    for (std::size_t i = 0; i < weights.parameters().size(); ++i) {
      const std::string& name = weights.parameters()[i].name;
      if (key.ends_with(name) && key.ends_with("/" + name) && weights.shards().keeps_only_a_piece(i)) return i;
    }
  }
  return std::nullopt;
}

[[gnu::cold]] inline HeldPiece piece_of(const Weights& weights, std::size_t parameter) {
  const Span own = weights.shards().own(parameter, weights.parameters()[parameter].tensor.numel());
  return {weights.piece(parameter), own.begin};
}

[[gnu::cold]] inline void omit_frozen_copies(const PolicySet& policies, const NamedTensors& parameters,
                                             CollectedState& state) {
  Strings listed;
  for (const auto& [name, weight] : parameters) {
    if (!state.omitted.contains(name) || !weight.is_floating_point()) continue;
    for (const PolicyHandle& policy : policies.all()) {
      const auto found = state.policies.find(prefix_of(policy) + name);
      if (found == state.policies.end() || !found->second.isTensor()) continue;
      const at::Tensor copy = found->second.toTensor();
      if (ManagedMemory::of(weight) || copy.sizes() != weight.sizes()) continue;
      if (copy.scalar_type() != widened(weight.scalar_type()) || !copy.equal(weight.detach().to(copy))) continue;
      listed.insert(listed.end(), {found->first, name});
      state.policies.erase(found);
    }
  }
  if (!listed.empty()) state.policies[frozen_copies_key] = pack_strings(listed);
}

/// `state.omitted` is known by now. What belongs to this rank goes to its own section, so that replicas stay equal.
[[gnu::cold]] inline void save_policies(const PolicySet& policies, const Step& step, CollectedState& state) {
  Strings titles;
  const PolicyHandle* offering = nullptr;  // The one with the least name, so that the policies' order does not matter.
  for (const PolicyHandle& policy : policies.all()) {
    if (!policy.save) continue;
    if (std::find(titles.begin(), titles.end(), policy.name) != titles.end())
      fail({"two policies have the name ", policy.name});
    titles.emplace_back(policy.name);
    if (includes(policy.traits, Trait::offers_weights) && (!offering || titles.back() < offering->name))
      offering = &policy;
    for (const auto& [name, value] : policy.save(policy.policy, step)) {
      if (is_ranks_own(name, value)) {
        state.rank[text({own_values_prefix, prefix_of(policy), name})] = value;
      } else {
        state.policies[prefix_of(policy) + name] = value;
      }
    }
  }
  state.policies["titles"] = pack_strings(titles);
  if (offering) state.policies["offered"] = prefix_of(*offering);
  omit_frozen_copies(policies, step.parameters(), state);
}

/// The policies' state, read and checked.
class PendingPolicies {
 public:
  /// A policy that is new is left as it is. One that is gone may take counters with it, but no tensors.
  [[gnu::cold]] PendingPolicies(const PolicySet& policies, const Step& step, const Weights& weights, SavedState& saved)
      : policies_(policies), step_(step), weights_(weights) {
    saved.read_policies(weights.shards().ranks(), [&](SavedValues& section) {
      for (const std::string& name : section.names("")) values_[name] = held_part(name, section.read(name));
    });
    if (values_.contains(frozen_copies_key)) weights.with_access([&] { restore_frozen_copies(); });
    read_own_values(saved);
    titles_ = unpack_strings(values_.at("titles").toStringRef());
    for (const auto& [name, value] : values_) {
      bool claimed = !value.isTensor() || name.starts_with(frozen_model_prefix);
      for (const PolicyHandle& policy : policies.all())
        claimed = claimed || (policy.load && name.starts_with(prefix_of(policy)));
      if (!claimed) fail({"it holds ", name.substr(name.find(':') + 1), ", and this trainer lacks that policy"});
    }
  }

  [[gnu::cold]] void install() {
    for (const PolicyHandle& policy : policies_.all()) {
      if (!policy.load || std::find(titles_.begin(), titles_.end(), policy.name) == titles_.end()) continue;
      before_.add_copy(policy, step_);
      policy.load(policy.policy, step_, under_prefix(values_, prefix_of(policy)));
    }
  }

  void undo() const { before_.restore(step_); }

  /// The whole section.
  const Values& values() const { return values_; }

 private:
  c10::IValue held_part(const std::string& name, const c10::IValue& value) const {
    const std::optional<std::size_t> i = value.isTensor() ? weight_of_piece(policies_, weights_, name) : std::nullopt;
    if (!i || value.toTensor().numel() != weights_.parameters()[*i].tensor.numel()) return value;
    return piece_of(weights_, *i).cut_from(value.toTensor());
  }

  [[gnu::cold]] void restore_frozen_copies() {
    Values weights;
    for (const auto& [name, weight] : step_.parameters()) weights[name] = weight;
    const Strings listed = unpack_strings(values_[frozen_copies_key].toStringRef());
    for (std::size_t i = 0; i + 1 < listed.size(); i += 2) {
      const at::Tensor weight = on_host(weights.at(listed[i + 1]).toTensor());
      values_[listed[i]] =
          held_part(listed[i], weight.to(widened(weight.scalar_type()), /*non_blocking=*/false, /*copy=*/true));
    }
  }

  /// This rank's own, or if the ranks are regrouped the mean over all that saved.
  [[gnu::cold]] void read_own_values(SavedState& saved) {
    const int first = saved.regrouped() ? 0 : saved.replica();
    const int count = saved.regrouped() ? saved.ranks() : 1;
    for (int rank = first; rank < first + count; ++rank) {
      for (const auto& [name, value] : saved.read_rank(rank, own_values_prefix)) {
        const at::Tensor term = count > 1 ? value.toTensor() / count : value.toTensor();
        values_[name] = values_.contains(name) ? values_[name].toTensor() + term : term;
      }
    }
  }

  const PolicySet& policies_;
  Step step_;
  const Weights& weights_;
  Values values_;
  Strings titles_;
  PolicySnapshot before_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
