// The owners that make up a trainer, what the ops of one step are given, and what they find.
#pragma once

#include <ATen/autocast_mode.h>

#include "lockstep/comm/world.hpp"
#include "lockstep/replicas/replicas.hpp"
#include "lockstep/step/labels.hpp"
#include "lockstep/step/loss_totals.hpp"
#include "lockstep/step/runner.hpp"
#include "lockstep/step/starting_values.hpp"
#include "lockstep/support/generators.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What is settled before a plan's first op. It refers to its caller's variables, so nothing keeps it.
struct StepInput {
  Passes window = {};
  FitExtras extras = {};
  Regime regime = {};
  Generators generators = {};  // Only for an optimizer that needs a closure.
};

/// What policies see and say through `Step`, and the runner reports afterwards. It starts afresh with each step.
struct StepRecord {
  const Entry* op = nullptr;  // The one that is running.
  StepResult result = {};
  LossTotals totals = {};  // From which the result's loss and metrics are divided.
  double own_count = 0;
  std::optional<double> rate = {};  // The first group's, as the update found it or would have.

  // What policies have said through `Step`.
  bool non_finite = false;  // A NaN or inf was seen that the final gradient may not show, as in a probe's.
  bool routine_skip = false;
  bool vetoed = false;
};

/// Only the functions of step/ and saving/ see them all. An owner knows those that it is constructed from.
struct TrainerParts : Immovable {
  TrainerParts(World& world, Blueprint blueprint)
      : world(world), code(*blueprint.code), policies(*blueprint.plan, std::move(blueprint.policies), world.size()) {}

  World& world;
  Job& job = job_of(world);
  const StepCode& code;
  PolicySet policies;
  Registry registry;
  Topology topology{job};
  Gradients gradients{registry};
  Weights weights{registry, topology};
  OptimizerSet optimizers{registry, weights};
  Replicas replicas{job, registry, /*has_local_policy=*/policies.averager() != nullptr};
  MetricExchange metrics;
  StepClock clock;
  Labels labels{clock, registry, policies, optimizers};
  StartingValues starting_values{policies, optimizers, registry};
  Timing timing;
  StepRecord step;
  std::function<void()> confirm_replays;  // From the first step with `Trait::captures_passes`.
  std::uint64_t layout = 0;  // A hash of the parameters and the optimizers' groups, as of the last `refresh`.
};

/// Catches up with whatever the user has changed. It never communicates: ranks that now differ have different labels.
inline void refresh(TrainerParts& parts) {
  parts.policies.read_settings();
  Hash layout;
  parts.registry.add_layout(layout);
  parts.optimizers.add_layout(layout);
  const bool changed = layout.value() != parts.layout;
  if (changed) {
    parts.layout = 0;  // So that a refusal below is repeated, even if the user goes back.
    parts.gradients.discard();
    parts.registry.refuse_newcomers();
  }
  parts.weights.refresh(changed);
  parts.optimizers.refresh(changed);
  if (changed) {
    parts.labels.note_new_layout();
    parts.starting_values.note_new_layout();
  }
  parts.layout = layout.value();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
