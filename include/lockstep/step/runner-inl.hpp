// The runner's methods, over a trainer's parts.
#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "lockstep/step/description.hpp"
#include "lockstep/step/ops-inl.hpp"
#include "lockstep/step/run_checks.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Runs `work` without gradients, and outside inference mode, in which the tensors that it makes could not be kept.
inline void change_weights(c10::function_ref<void()> work) {
  // InferenceMode(false) also resets other thread state, so it is used only where needed.
  std::optional<c10::InferenceMode> tracked;
  if (c10::InferenceMode::is_enabled()) tracked.emplace(false);
  const at::NoGradGuard no_grad;
  work();
  at::autocast::clear_cache();
}

LOCKSTEP_INLINE void Runner::enter(const char* what) const {
  parts_->job.forbid_in_loss(what);
  if (parts_->clock.running()) fail({what, " was called inside this trainer's own step"});
  parts_->job.throw_if_failed();
  parts_->weights.pause_access();
}

LOCKSTEP_INLINE void Runner::refuse_inside_evaluation(const char* what) const {
  if (in_evaluation_) fail({what, " was called inside an evaluation, which leaves the run as it was; call it outside"});
}

LOCKSTEP_INLINE void Runner::run_collectively(const char* what, c10::function_ref<void()> work) {
  enter(what);
  try {
    work();
  } catch (...) {
    parts_->job.fail_here();
    throw;
  }
}

/// A collective. It averages if the ranks are apart, and else copies rank 0's buffers.
inline void synchronize_ranks(TrainerParts& parts) {
  if (parts.replicas.apart()) return parts.code.rejoin(parts);
  parts.replicas.copy_buffers_from_rank_0(parts.labels.of("synchronize()"));
}

LOCKSTEP_INLINE StepResult Runner::step(Passes passes, const FitExtras& extras) {
  TrainerParts& parts = *parts_;
  const Phase phase("lockstep::step", parts.timing.total);
  refuse_inside_evaluation("trainer.step()");
  run_collectively("trainer.step()", [&] {
    change_weights([&] {
      parts.clock.begin_step();
      const auto end = c10::make_scope_exit([&] { parts.clock.end_step(); });
      const StepInput input = begin_step(parts, passes, extras);
      run_plan(parts, input);
      parts.starting_values.remember();
    });
    parts.replicas.verify_if_asked(steps());
  });
  ++parts.timing.steps;
  return std::move(parts.step.result);
}

LOCKSTEP_INLINE void Runner::synchronize() {
  TrainerParts& parts = *parts_;
  run_collectively("trainer.synchronize()", [&] {
    confirm_replays();
    change_weights([&] {
      refresh(parts);
      if (parts.replicas.apart() && parts.policies.settings().weights_swapped)
        fail({"other weights are swapped in; synchronize before you swap"});
      synchronize_ranks(parts);
    });
    parts.replicas.verify_if_asked(steps());
  });
}

LOCKSTEP_INLINE void Runner::check_replicas() {
  enter("comparing the replicas");
  run_on_all_ranks("comparing the replicas", [&] { parts_->registry.refuse_newcomers(); });
  detail::check_replicas(*parts_);
}

LOCKSTEP_INLINE void Runner::confirm_replays() {
  if (parts_->confirm_replays) run_collectively("confirming the replays", parts_->confirm_replays);
}

LOCKSTEP_INLINE void Runner::unshard() {
  run_collectively("trainer.unshard()", [&] { parts_->weights.unshard(); });
}

LOCKSTEP_INLINE void Runner::verify() {
  enter("trainer.verify()");
  run_on_all_ranks("verify()", [&] { parts_->registry.refuse_newcomers(); });
  parts_->replicas.verify(steps());
}

LOCKSTEP_INLINE World& Runner::world() const { return parts_->world; }
LOCKSTEP_INLINE std::int64_t Runner::steps() const { return parts_->clock.steps(); }
LOCKSTEP_INLINE bool Runner::in_sync() const { return !parts_->replicas.apart(); }
LOCKSTEP_INLINE const Timing& Runner::timing() const { return parts_->timing; }
LOCKSTEP_INLINE std::string Runner::describe() const {
  return detail::describe(parts_->policies, parts_->registry, parts_->optimizers, parts_->topology, parts_->world);
}

LOCKSTEP_INLINE std::int64_t Runner::window_size() {
  parts_->policies.read_settings();
  return parts_->policies.settings().batches;
}

LOCKSTEP_INLINE std::int64_t Runner::steps_to_meeting() const {
  const std::int64_t left = parts_->policies.steps_to_meeting(steps() + 1);
  return steps() + left == INT64_MAX ? 1 : left;
}

LOCKSTEP_INLINE std::optional<double> Runner::learning_rate() const {
  return parts_->step.rate ? parts_->step.rate : parts_->optimizers.first_rate();
}

LOCKSTEP_INLINE bool Runner::had_learning_rate() const {
  bool found = learning_rate() != 0;
  parts_->optimizers.visit_options([&](const GroupOption& option) {
    found = found || (option.group > 0 && std::string_view(option.name) == "lr" && option.value != 0);
  });
  return found;
}

LOCKSTEP_INLINE at::Device Runner::device() const { return parts_->weights.device(); }

LOCKSTEP_INLINE bool Runner::any(bool flag, const char* purpose) {
  return parts_->job.world().any(flag, parts_->labels.of(purpose));
}

LOCKSTEP_INLINE std::vector<std::int64_t> Runner::gather(std::int64_t number, const char* purpose) {
  return gather_numbers(parts_->job.world(), number, parts_->labels.of(purpose));
}

LOCKSTEP_INLINE void Runner::agree(const Strings& facts, const char* purpose, const char* complaint) {
  detail::agree(parts_->job.world(), facts, parts_->labels.of(purpose), complaint);
}

LOCKSTEP_INLINE void Runner::run_on_all_ranks(const char* purpose, c10::function_ref<void()> work) {
  detail::run_on_all_ranks(parts_->job.world(), parts_->labels.of(purpose), work);
}

LOCKSTEP_INLINE std::string Runner::from_rank_0(const char* purpose, c10::function_ref<std::string()> work) {
  std::string result;
  run_on_all_ranks(purpose, [&] {
    if (parts_->job.rank() == 0) result = work();
  });
  return gather_text(parts_->job.world(), result, parts_->labels.of(purpose))[0];
}

LOCKSTEP_INLINE StepResult Runner::mean_over_steps(c10::function_ref<bool(StepResult&)> step) {
  LossTotals totals;
  StepResult last;
  while (step(last)) {
    if (!last.skipped) totals.add(parts_->step.totals);
  }
  last.count = totals.loss.count.read();
  totals.report(last, parts_->weights.result_options());
  return last;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
