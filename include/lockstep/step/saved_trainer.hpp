// A trainer as a checkpoint sees it. Each owner saves and loads its own state, and this sorts that into sections.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpointable.hpp"
#include "lockstep/checkpoint/frozen_weights.hpp"
#include "lockstep/optim/saved_optimizers.hpp"
#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A policy may keep a 32-bit copy of every parameter under its name. Those that equal a frozen parameter that is left
/// out are left out too, and listed under this key: the copy's name, and then the parameter's.
inline constexpr const char* frozen_copies_key = "frozen_copies";

[[gnu::cold]] inline void omit_frozen_copies(TrainerParts& parts, CollectedState& state) {
  Strings listed;
  for (const auto& [name, weight] : parts.registry.parameters()) {
    if (!state.omitted.contains(name) || !weight.is_floating_point()) continue;
    for (const PolicyHandle& policy : parts.policies.all()) {
      const auto found = state.policies.find(PolicySet::prefix(policy) + name);
      if (found == state.policies.end() || !found->second.isTensor()) continue;
      const at::Tensor copy = found->second.toTensor();
      if (copy.scalar_type() != widened(weight.scalar_type()) || !copy.equal(weight.detach().to(copy))) continue;
      listed.insert(listed.end(), {found->first, name});
      state.policies.erase(found);
    }
  }
  if (!listed.empty()) state.policies[frozen_copies_key] = pack_strings(listed);
}

[[gnu::cold]] inline void restore_frozen_copies(const Registry& registry, Values& policies) {
  if (!policies.contains(frozen_copies_key)) return;
  Values weights;
  for (const auto& [name, weight] : registry.parameters()) weights[name] = weight;
  const Strings listed = unpack_strings(policies[frozen_copies_key].toStringRef());
  for (std::size_t i = 0; i + 1 < listed.size(); i += 2) {
    const at::Tensor weight = on_host(weights.at(listed[i + 1]).toTensor());
    policies[listed[i]] = weight.to(widened(weight.scalar_type()), /*non_blocking=*/false, /*copy=*/true);
  }
}

/// The policies' state, read and checked.
class PendingPolicies {
 public:
  /// A policy that is new is left as it is. One that is gone may take counters with it, but no tensors.
  [[gnu::cold]] PendingPolicies(TrainerParts& parts, SavedState& saved) : parts_(parts) {
    saved.read_policies([&](SavedValues& section) { values_ = section.read_all(); });
    restore_frozen_copies(parts.registry, values_);
    read_own_values(saved);
    titles_ = unpack_strings(values_.at("titles").toStringRef());
    for (const auto& [name, value] : values_) {
      bool claimed = !value.isTensor();
      for (const PolicyHandle& policy : parts.policies.all())
        claimed = claimed || (policy.load && name.starts_with(PolicySet::prefix(policy)));
      if (!claimed) fail({"it holds ", name.substr(name.find(':') + 1), ", and this trainer lacks that policy"});
    }
  }

  [[gnu::cold]] void install() {
    for (const PolicyHandle& policy : parts_.policies.all()) {
      Values& before = before_.emplace_back();
      if (!was_saved(policy)) continue;
      before = policy.save(policy.policy, Step(parts_));
      for (auto& [name, value] : before) value = value.isTensor() ? value.toTensor().clone() : value;
      installed_ = before_.size();
      policy.load(policy.policy, Step(parts_), under_prefix(values_, PolicySet::prefix(policy)));
    }
  }

  [[gnu::cold]] void undo() {
    for (std::size_t i = installed_; i-- > 0;) {
      const PolicyHandle& policy = parts_.policies.all()[i];
      if (was_saved(policy)) policy.load(policy.policy, Step(parts_), before_[i]);
    }
  }

  /// Empty in format 1.
  std::string settings() const {
    return values_.contains(StartingValues::key) ? values_.at(StartingValues::key).toStringRef() : "";
  }

 private:
  bool was_saved(const PolicyHandle& policy) const {
    return policy.load && std::find(titles_.begin(), titles_.end(), policy.name) != titles_.end();
  }

  /// This rank's own, or if the ranks are regrouped the mean over all that saved.
  [[gnu::cold]] void read_own_values(SavedState& saved) {
    const int first = saved.regrouped() ? 0 : saved.replica();
    const int count = saved.regrouped() ? saved.ranks() : 1;
    for (int rank = first; rank < first + count; ++rank) {
      saved.read_rank(rank, [&](SavedValues& section) {
        for (const auto& [name, value] : section.read_all(PolicySet::own_prefix)) {
          const at::Tensor term = count > 1 ? value.toTensor() / count : value.toTensor();
          values_[name] = values_.contains(name) ? values_[name].toTensor() + term : term;
        }
      });
    }
  }

  TrainerParts& parts_;
  Values values_;
  Strings titles_;
  std::vector<Values> before_;  // By policy.
  std::size_t installed_ = 0;
};

class PendingTrainer final : public PendingLoad {
 public:
  [[gnu::cold]] PendingTrainer(TrainerParts& parts, FrozenWeights& frozen, SavedState& saved)
      : parts_(parts),
        frozen_(frozen),
        saved_(saved),
        optimizers_(parts.optimizers, parts.registry, saved),
        policies_(parts, saved),
        divergence_(parts.registry.parameters().size()),
        generators_before_(Generators::read(parts.layout.device())) {
    saved.read_rank(saved.replica(),
                    [&](SavedValues& section) { add_with_prefix(round_, "round/", section.read_all("round/")); });
    metrics_.load(round_);
    if (parts.policies.averager()) divergence_.load(round_, parts.registry.parameters());
    if (!parts.policies.is_local(saved.summary().steps + 1)) divergence_.note_rejoined();
    // A new rank keeps its own generators; with another's, it would draw the same dropout.
    if (parts.job.rank() >= saved.ranks()) return;
    saved.read_rank(parts.job.rank(),
                    [&](SavedValues& section) { generators_ = Generators::load(section.read_all("random/")); });
  }

  [[gnu::cold]] void install_what_may_refuse() override {
    const PlainMath plain;
    generators_.write(parts_.layout.device());
    policies_.install();
    optimizers_.install_what_may_refuse();
  }

  [[gnu::cold]] void undo() override {
    const PlainMath plain;
    optimizers_.undo();
    policies_.undo();
    generators_before_.write(parts_.layout.device());
  }

  [[gnu::cold]] void install() override {
    const PlainMath plain;
    optimizers_.install();
    parts_.clock.set(saved_.summary().steps);
    parts_.divergence = divergence_;
    parts_.metrics = metrics_;
    parts_.trained.load(round_, parts_.registry.parameters());
    frozen_.load(round_);
    parts_.gradients.discard();  // So that the next step notes what it trains.
    parts_.buffer_sync.load(saved_.regrouped() ? Values{} : round_, parts_.registry.buffers());
    parts_.spot_checks.forget_weights();
    parts_.topology.note_equal_state(saved_.regrouped() ? parts_.job.size()
                                                        : static_cast<int>(saved_.summary().group_size));
    parts_.starting_values.restore(policies_.settings(), parts_.policies, parts_.registry, parts_.job.rank() == 0);
    at::autocast::clear_cache();
  }

 private:
  TrainerParts& parts_;
  FrozenWeights& frozen_;
  SavedState& saved_;
  PendingOptimizers optimizers_;
  PendingPolicies policies_;
  Values round_;
  Divergence divergence_;
  MetricExchange metrics_;
  Generators generators_;
  Generators generators_before_;
};

class SavedTrainer final : public Checkpointable {
 public:
  explicit SavedTrainer(TrainerParts& parts) : parts_(parts) {}

  void enter(const char* what) override { detail::enter(parts_, what); }

  [[gnu::cold]] void refresh() override {
    const PlainMath plain;
    detail::refresh(parts_);
    refuse_swapped_weights(parts_);
    parts_.registry.refuse_newcomers();
  }

  [[gnu::cold]] ModelTensors tensors() override {
    const Registry::Buffers& buffers = parts_.registry.buffers();
    ModelTensors model{.buffers = buffers.trained, .local_buffers = buffers.local};
    for (const NamedTensor& parameter : parts_.registry.parameters())
      (parts_.trained.contains(parameter) ? model.parameters : model.frozen).push_back(parameter);
    return model;
  }

  [[gnu::cold]] CollectedState collect(bool omit_frozen) override {
    const PlainMath plain;
    CollectedState state{.summary = {.steps = parts_.clock.steps(),
                                     .group_size = parts_.topology.ranks_with_equal_state(),
                                     .shard_size = parts_.optimizers.shards().ranks(),
                                     .optimizer = parts_.optimizers.name()},
                         .optimizer = save_optimizers(parts_.optimizers, parts_.registry),
                         .optimizer_comparable = !parts_.optimizers.any_opaque()};
    parts_.policies.save(Step(parts_), state.policies, state.rank);
    if (omit_frozen) {
      state.omitted = frozen_.unchanged(tensors().frozen, /*warns=*/parts_.job.rank() == 0);
      omit_frozen_copies(parts_, state);
    }
    frozen_.save(state.rank);
    parts_.starting_values.save(state.policies, parts_.policies, parts_.registry);
    parts_.divergence.save(state.rank, parts_.registry.parameters());
    parts_.metrics.save(state.rank);
    parts_.trained.save(state.rank);
    parts_.buffer_sync.save(state.rank, parts_.registry.buffers());
    add_with_prefix(state.rank, "random/", Generators::read(parts_.layout.device()).save());
    return state;
  }

  std::int64_t sharing_size(std::int64_t step) const override { return parts_.policies.sharing_size(step); }

  [[gnu::cold]] std::unique_ptr<PendingLoad> read(SavedState& saved) override {
    const PlainMath plain;
    return std::unique_ptr<PendingLoad>(new PendingTrainer(parts_, frozen_, saved));
  }

  [[gnu::cold]] void note_start() override { frozen_.note_start(tensors().frozen); }

 private:
  TrainerParts& parts_;
  FrozenWeights frozen_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
