// A trainer as a checkpoint sees it. Each owner saves and loads its own state, and this sorts that into sections.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/checkpoint/frozen_weights.hpp"
#include "lockstep/checkpoint/manifest.hpp"
#include "lockstep/checkpoint/members.hpp"
#include "lockstep/saving/saved_optimizers.hpp"
#include "lockstep/saving/saved_policies.hpp"
#include "lockstep/saving/trainer_moment.hpp"
#include "lockstep/step/run_checks.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The frozen parameters that the run has changed, and that are therefore never left out.
inline constexpr const char* changed_key = "round/changed";

/// What the run has not changed, the next start supplies by itself.
struct UnchangedTensors {
  FrozenWeights parameters;
  FrozenWeights of_frozen_models;
};

[[gnu::cold]] inline NamedTensors tensors_of_frozen_models(Registry& registry) {
  NamedTensors all = registry.frozen();
  append(all, registry.buffers().frozen);
  return dense_only(all);
}

class PendingTrainer final : public PendingLoad {
 public:
  [[gnu::cold]] PendingTrainer(TrainerParts& parts, UnchangedTensors& unchanged, SavedState& saved)
      : parts_(parts),
        unchanged_(unchanged),
        saved_(saved),
        optimizers_(parts.optimizers, parts.weights, saved),
        policies_(parts.policies, Step(parts), parts.weights, saved),
        divergence_(parts.registry.parameters().size()),
        generators_before_(Generators::read(parts.weights.device())),
        settings_before_(parts.starting_values.read()),
        settings_(parts.starting_values.resume(policies_.values())) {
    add_with_prefix(rank_, "round/", saved.read_rank(saved.replica(), "round/"));
    metrics_.load(rank_);
    read_frozen_models();
    const std::int64_t steps = saved.summary().steps;
    if (parts.policies.is_local(steps + 1) || (steps > 0 && parts.policies.is_local(steps)))
      divergence_ = Divergence(rank_, parts.registry);
    // A new rank keeps its own generators; with another's, it would draw the same dropout.
    if (parts.job.rank() < saved.ranks()) generators_ = Generators::load(saved.read_rank(parts.job.rank(), "random/"));
  }

  [[gnu::cold]] void install_what_may_refuse() override {
    const PlainMath plain;
    generators_.write(parts_.weights.device());
    optimizers_.install_what_may_refuse();
    parts_.starting_values.write(settings_.options);
    policies_.install();
  }

  [[gnu::cold]] void undo() override {
    const PlainMath plain;
    optimizers_.undo();
    parts_.starting_values.write(settings_before_);
    policies_.undo();
    generators_before_.write(parts_.weights.device());
  }

  [[gnu::cold]] void install() override {
    const PlainMath plain;
    optimizers_.install();
    parts_.clock.set(saved_.summary().steps);
    parts_.replicas.divergence = divergence_;
    parts_.metrics = metrics_;
    parts_.weights.load(rank_);
    unchanged_.parameters.set_changed(rank_.contains(changed_key) ? unpack_strings(rank_[changed_key].toStringRef())
                                                                  : Strings{});
    frozen_models_.install();
    unchanged_.of_frozen_models.set_changed(names_in_frozen_models_);
    parts_.gradients.discard();  // So that the next step notes what it trains.
    parts_.replicas.buffers.load(saved_.regrouped() ? Values{} : rank_);
    parts_.replicas.spot_checks.forget_weights();
    parts_.topology.note_equal_state(saved_.regrouped() ? parts_.job.size()
                                                        : static_cast<int>(saved_.summary().group_size));
    parts_.starting_values.finish(settings_);
    if (!settings_.choice.empty() && parts_.job.rank() == 0)
      warn({"the checkpoint was saved with ", settings_.choice, ", and keeps that"});
  }

 private:
  [[gnu::cold]] void read_frozen_models() {
    const Values saved = under_prefix(policies_.values(), frozen_model_prefix);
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
  Values rank_;  // What the owners have saved for this rank.
  Divergence divergence_;
  MetricExchange metrics_;
  Generators generators_;
  Generators generators_before_;
  Values settings_before_;
  StartingValues::Resumed settings_;
};

class SavedTrainer final : public Checkpointable {
 public:
  SavedTrainer(Runner& runner, TrainerParts& parts) : runner_(runner), parts_(parts) {}

  void enter(const char* what) override {
    runner_.enter(what);
    runner_.confirm_replays();
  }

  [[gnu::cold]] void refresh() override {
    const PlainMath plain;
    detail::refresh(parts_);
    parts_.policies.refuse_swapped_weights();
    if (runner_.shows_offered_weights()) fail({"a trainer cannot save inside with_offered_weights(); save outside it"});
    parts_.registry.refuse_newcomers();
  }

  [[gnu::cold]] ModelTensors tensors() override {
    const Registry::Buffers& buffers = parts_.registry.buffers();
    ModelTensors model{.buffers = buffers.trained,
                       .local_buffers = buffers.local,
                       .frozen_models = tensors_of_frozen_models(parts_.registry),
                       .changed_in_frozen_models = unchanged_.of_frozen_models.changed(),
                       .aliases = parts_.registry.aliases()};
    const NamedTensors& parameters = parts_.registry.parameters();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      (parts_.weights.has_trained(i) ? model.parameters : model.frozen).push_back(parameters[i]);
      if (parts_.weights.was_edited(i)) model.edited.push_back(parameters[i].name);
      if (parts_.weights.is_in_pieces(i)) model.pieces[parameters[i].name] = piece_of(parts_.weights, i);
    }
    return model;
  }

  [[gnu::cold]] CollectedState collect(bool omit_frozen) override {
    const PlainMath plain;
    CollectedState state{.summary = {.steps = parts_.clock.steps(),
                                     .group_size = parts_.topology.ranks_with_equal_state(),
                                     .shard_size = parts_.weights.shards().ranks(),
                                     .optimizer = parts_.optimizers.name()},
                         .optimizer = save_optimizers(parts_.optimizers, parts_.weights),
                         .optimizer_comparable = parts_.optimizers.all_have_rules()};
    if (omit_frozen) with_access([&] { state.omitted = unchanged_.parameters.unchanged(tensors().frozen); });
    save_policies(parts_.policies, Step(parts_), state);
    if (parts_.weights.keeps_pieces()) move_pieces_to_rank(state);
    state.rank[changed_key] = pack_strings(unchanged_.parameters.changed());
    const NamedTensors frozen_models = tensors_of_frozen_models(parts_.registry);
    const Values as_they_were = unchanged_.of_frozen_models.unchanged(frozen_models);
    for (const auto& [name, tensor] : frozen_models) {
      if (!as_they_were.contains(name)) state.policies[frozen_model_prefix + name] = tensor;
    }
    parts_.starting_values.save(state.policies);
    parts_.replicas.divergence.save(state.rank, parts_.registry);
    parts_.metrics.save(state.rank);
    parts_.weights.save(state.rank);
    parts_.replicas.buffers.save(state.rank);
    add_with_prefix(state.rank, "random/", Generators::read(parts_.weights.device()).save());
    return state;
  }

  void with_access(c10::function_ref<void()> work) override { parts_.weights.with_access(work); }
  void check_replicas() override { detail::check_replicas(parts_); }

  std::int64_t sharing_size(std::int64_t step) const override { return parts_.policies.sharing_size(step); }

  [[gnu::cold]] std::unique_ptr<PendingLoad> read(SavedState& saved) override {
    const PlainMath plain;
    runner_.refuse_inside_evaluation("trainer.load()");
    return std::unique_ptr<PendingLoad>(new PendingTrainer(parts_, unchanged_, saved));
  }

  [[gnu::cold]] void note_start() override {
    with_access([&] { unchanged_.parameters.note_start(tensors().frozen); });
    unchanged_.of_frozen_models.note_start(tensors_of_frozen_models(parts_.registry));
    parts_.starting_values.note_construction();
  }

  std::shared_ptr<Moment> make_moment() override { return new_shared<TrainerMoment>(*this, parts_); }

  [[gnu::cold]] std::uint64_t begin_fit() override {
    const PlainMath plain;
    detail::refresh(parts_);
    return parts_.starting_values.begin_fit();
  }

  void end_fit(bool has_returned) override { parts_.starting_values.end_fit(has_returned); }

 private:
  [[gnu::cold]] void move_pieces_to_rank(CollectedState& state) const {
    const Weights& weights = parts_.weights;
    const auto stand_in = [&](SharedSection section, const std::string& key, std::size_t i, const c10::IValue& piece) {
      if (parts_.job.rank() < weights.shards().ranks())
        state.rank[text({pieces_prefix, shared_sections[section], key})] = piece;
      return text({pieces_mark, pack_numbers(weights.parameters()[i].tensor.sizes())});
    };
    for (std::size_t i = 0; i < weights.parameters().size(); ++i) {
      const std::string& name = weights.parameters()[i].name;
      if (weights.is_in_pieces(i) && !state.omitted.contains(name))
        state.omitted[name] = stand_in(model_section, name, i, weights.piece(i));
    }
    for (auto& [key, value] : state.policies) {
      if (!value.isTensor()) continue;
      const std::optional<std::size_t> i = weight_of_piece(parts_.policies, weights, key);
      if (i && value.toTensor().sizes() == weights.piece(*i).sizes())
        value = stand_in(policies_section, key, *i, value);
    }
  }

  Runner& runner_;
  TrainerParts& parts_;
  UnchangedTensors unchanged_;
};

LOCKSTEP_INLINE std::shared_ptr<Checkpointable> Runner::checkpointable() {
  return new_shared<SavedTrainer>(*this, *parts_);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
