// The owners that make up a trainer, and what the ops of one step pass on to each other.
#pragma once

#include "lockstep/comm/world.hpp"
#include "lockstep/step/buffer_sync.hpp"
#include "lockstep/step/divergence.hpp"
#include "lockstep/step/layout.hpp"
#include "lockstep/step/loss_totals.hpp"
#include "lockstep/step/phase.hpp"
#include "lockstep/step/runner.hpp"
#include "lockstep/step/spot_checks.hpp"
#include "lockstep/step/starting_values.hpp"
#include "lockstep/step/topology.hpp"
#include "lockstep/step/trained_parameters.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// It starts afresh with each step.
struct StepRecord {
  Passes passes;
  Regime regime;
  const Entry* op = nullptr;  // The one that is running.
  StepResult result;
  LossTotals totals;
  std::optional<double> rate;  // The first group's, as the update found it or would have.

  bool probed = false;      // An extra sweep has run, and counted the loss.
  bool non_finite = false;  // A NaN or inf was seen that the final gradient may not show, as in a probe's.
  bool routine_skip = false;
  bool vetoed = false;
  bool codec_ran = false;       // It has yet to be told of the outcome.
  bool met_all_ranks = false;   // The buffers have been copied among all.
  bool state_replaced = false;  // The user has loaded or erased optimizer state; after the sweep, on any sharing rank.
  unsigned requests = 0;        // This rank's; after the sweep, those of all sharing ranks.
  NamedTensors lent_weights;    // With master copies, while an op works on them.
};

/// Each keeps its own state private, and what it has to save, it saves itself.
struct TrainerParts : Immovable {
  TrainerParts(World& world, Blueprint blueprint)
      : world(world), job(job_of(world)), policies(std::move(blueprint), world.size()), topology(job) {
    record->has_local_policy = policies.averager() != nullptr;
    record->ranks_are_apart = [this] { return divergence.apart(); };
    job.add_trainer(record);
  }

  World& world;
  Job& job;
  PolicySet policies;
  Topology topology;
  Registry registry;
  OptimizerSet optimizers;
  Gradients gradients;
  Layout layout;
  StepClock clock;
  Labels labels{clock, registry, policies, optimizers};
  Divergence divergence;
  BufferSync buffer_sync;
  MetricExchange metrics;
  SpotChecks spot_checks;
  StartingValues starting_values{policies, optimizers, registry};
  TrainedParameters trained;
  Timing timing;
  StepRecord step;
  PassCapture* capture = nullptr;  // The runner's, once it has one.
  bool inspected = false;          // Inside `Runner::with_synchronized_weights`.
  std::shared_ptr<TrainerRecord> record = std::make_shared<TrainerRecord>();

  // Kept between steps only for their memory.
  Trailer trailer;
  Snapshot buffers_after_probe;
};

/// The start of every collective method of a trainer.
inline void enter(const TrainerParts& parts, const char* what) {
  parts.job.forbid_in_loss(what);
  if (parts.clock.running()) fail({what, " was called inside this trainer's own step"});
  parts.job.throw_if_failed();
}

/// A throw from `work` fails the world, since the other ranks would wait for this one.
inline void run_collectively(TrainerParts& parts, const char* what, c10::function_ref<void()> work) {
  enter(parts, what);
  try {
    work();
  } catch (...) {
    parts.job.fail_here();
    throw;
  }
}

/// The end of an evaluation would undo a part of what a step or a load had done.
inline void refuse_inside_evaluation(const TrainerParts& parts, const char* what) {
  if (parts.inspected)
    fail({what, " was called inside an evaluation, which leaves the run as it was; call it outside"});
}

inline void refuse_swapped_weights(const TrainerParts& parts) {
  if (parts.policies.settings().weights_swapped)
    fail({"other weights, such as Ema's averages, are swapped in; let the guard end before you step, save or load"});
}

/// Catches up with whatever the user has changed.
inline void refresh(TrainerParts& parts) {
  parts.policies.read_settings();
  parts.layout.refresh(parts.registry, parts.optimizers, parts.gradients, parts.labels);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
