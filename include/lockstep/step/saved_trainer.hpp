// A trainer as a checkpoint sees it. Each owner saves and loads its own state, and this sorts that into sections.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/checkpoint/frozen_weights.hpp"
#include "lockstep/checkpoint/members.hpp"
#include "lockstep/optim/saved_optimizers.hpp"
#include "lockstep/step/run_checks.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A policy may keep a 32-bit copy of every parameter under its name. Those that equal a frozen parameter that is left
/// out are left out too, and listed under this key: the copy's name, and then the parameter's.
inline constexpr const char* frozen_copies_key = "frozen_copies";

/// The frozen parameters that the run has changed, and that are therefore never left out.
inline constexpr const char* changed_key = "round/changed";
/// A `Frozen` model's tensors are saved among the policies' state, and only once the run has changed them.
inline constexpr const char* frozen_model_prefix = "frozen/";

/// What the run has not changed, the next start supplies by itself.
struct UnchangedTensors {
  FrozenWeights parameters;
  FrozenWeights of_frozen_models;
};

[[gnu::cold]] inline NamedTensors tensors_of_frozen_models(Registry& registry) {
  NamedTensors all = registry.frozen();
  all.insert(all.end(), registry.buffers().frozen.begin(), registry.buffers().frozen.end());
  return dense_only(all);
}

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
      bool claimed = !value.isTensor() || name.starts_with(frozen_model_prefix);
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

  Values frozen_models() const { return under_prefix(values_, frozen_model_prefix); }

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
  [[gnu::cold]] PendingTrainer(TrainerParts& parts, UnchangedTensors& unchanged, SavedState& saved)
      : parts_(parts),
        unchanged_(unchanged),
        saved_(saved),
        optimizers_(parts.optimizers, parts.registry, saved),
        policies_(parts, saved),
        divergence_(parts.registry.parameters().size()),
        generators_before_(Generators::read(parts.layout.device())),
        settings_before_(parts.starting_values.read()),
        settings_(parts.starting_values.resume(policies_.settings())) {
    saved.read_rank(saved.replica(),
                    [&](SavedValues& section) { add_with_prefix(round_, "round/", section.read_all("round/")); });
    metrics_.load(round_);
    read_frozen_models();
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
    optimizers_.install_what_may_refuse();
    parts_.starting_values.write(settings_.options);
    policies_.install();
  }

  [[gnu::cold]] void undo() override {
    const PlainMath plain;
    optimizers_.undo();
    parts_.starting_values.write(settings_before_);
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
    unchanged_.parameters.set_changed(round_.contains(changed_key) ? unpack_strings(round_[changed_key].toStringRef())
                                                                   : Strings{});
    frozen_models_.install();
    unchanged_.of_frozen_models.set_changed(names_in_frozen_models_);
    parts_.gradients.discard();  // So that the next step notes what it trains.
    parts_.buffer_sync.load(saved_.regrouped() ? Values{} : round_, parts_.registry.buffers());
    parts_.spot_checks.forget_weights();
    parts_.topology.note_equal_state(saved_.regrouped() ? parts_.job.size()
                                                        : static_cast<int>(saved_.summary().group_size));
    parts_.starting_values.finish(settings_);
    if (!settings_.choice.empty() && parts_.job.rank() == 0)
      warn({"the checkpoint was saved with ", settings_.choice, ", and keeps that"});
    at::autocast::clear_cache();
  }

 private:
  [[gnu::cold]] void read_frozen_models() {
    const Values saved = policies_.frozen_models();
    NamedTensors live = tensors_of_frozen_models(parts_.registry);
    std::erase_if(live, [&](const NamedTensor& each) { return !saved.contains(each.name); });
    frozen_models_.add({.buffers = live}, saved);
    for (const NamedTensor& each : live) names_in_frozen_models_.push_back(each.name);
  }

  TrainerParts& parts_;
  UnchangedTensors& unchanged_;
  SavedState& saved_;
  PendingOptimizers optimizers_;
  PendingPolicies policies_;
  PendingTensors frozen_models_;
  Strings names_in_frozen_models_;
  Values round_;
  Divergence divergence_;
  MetricExchange metrics_;
  Generators generators_;
  Generators generators_before_;
  Values settings_before_;
  StartingValues::Resumed settings_;
};

class SavedTrainer final : public Checkpointable {
 public:
  explicit SavedTrainer(TrainerParts& parts) : parts_(parts) {}

  void enter(const char* what) override {
    detail::enter(parts_, what);
    confirm_replays(parts_);
  }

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
      state.omitted = unchanged_.parameters.unchanged(tensors().frozen);
      omit_frozen_copies(parts_, state);
    }
    state.rank[changed_key] = pack_strings(unchanged_.parameters.changed());
    const NamedTensors frozen_models = tensors_of_frozen_models(parts_.registry);
    const Values as_they_were = unchanged_.of_frozen_models.unchanged(frozen_models);
    for (const auto& [name, tensor] : frozen_models) {
      if (!as_they_were.contains(name)) state.policies[frozen_model_prefix + name] = tensor;
    }
    parts_.starting_values.save(state.policies);
    parts_.divergence.save(state.rank, parts_.registry.parameters());
    parts_.metrics.save(state.rank);
    parts_.trained.save(state.rank);
    parts_.buffer_sync.save(state.rank, parts_.registry.buffers());
    add_with_prefix(state.rank, "random/", Generators::read(parts_.layout.device()).save());
    return state;
  }

  void check_replicas() override { detail::check_replicas(parts_); }

  std::int64_t sharing_size(std::int64_t step) const override { return parts_.policies.sharing_size(step); }

  [[gnu::cold]] std::unique_ptr<PendingLoad> read(SavedState& saved) override {
    const PlainMath plain;
    refuse_inside_evaluation(parts_, "trainer.load()");
    return std::unique_ptr<PendingLoad>(new PendingTrainer(parts_, unchanged_, saved));
  }

  [[gnu::cold]] void note_start() override {
    unchanged_.parameters.note_start(tensors().frozen);
    unchanged_.of_frozen_models.note_start(tensors_of_frozen_models(parts_.registry));
    parts_.starting_values.note_construction();
  }

  [[gnu::cold]] std::uint64_t begin_fit(bool takes_saved) override {
    const PlainMath plain;
    detail::refresh(parts_);
    return parts_.starting_values.begin_fit(takes_saved);
  }

  void end_fit(bool has_returned) override { parts_.starting_values.end_fit(has_returned); }

 private:
  TrainerParts& parts_;
  UnchangedTensors unchanged_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
