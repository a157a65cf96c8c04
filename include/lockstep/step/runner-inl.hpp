// The runner's methods, over a trainer's parts.
#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "lockstep/step/description.hpp"
#include "lockstep/step/inspection.hpp"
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

/// A collective. It averages if the ranks are apart, and else copies rank 0's buffers.
inline void synchronize_ranks(TrainerParts& parts) {
  if (parts.replicas.apart()) return parts.code.rejoin(parts);
  parts.replicas.copy_buffers_from_rank_0(parts.labels.of("synchronize()"));
}

inline void verify_if_asked(TrainerParts& parts) {
  if (parts.job.preferences().verify && !parts.replicas.apart()) parts.replicas.verify(parts.clock.steps());
}

LOCKSTEP_INLINE StepResult Runner::step(Passes passes) {
  TrainerParts& parts = *parts_;
  const Phase phase("lockstep::step", parts.timing.total);
  passes.rows = rows_of_batch_;
  refuse_inside_evaluation(parts, "trainer.step()");
  run_collectively(parts, "trainer.step()", [&] {
    change_weights([&] {
      parts.clock.begin_step();
      const auto end = c10::make_scope_exit([&] { parts.clock.end_step(); });
      begin_step(parts, passes, std::exchange(raised_requests_, {}));
      parts.step.interludes = interludes_;
      run_plan(parts);
      parts.starting_values.remember();
    });
    verify_if_asked(parts);
  });
  ++parts.timing.steps;
  shared_with_all_ = parts.step.result.ranks == parts.job.size();
  return std::move(parts.step.result);
}

LOCKSTEP_INLINE void Runner::synchronize() {
  TrainerParts& parts = *parts_;
  run_collectively(parts, "trainer.synchronize()", [&] {
    confirm_replays();
    change_weights([&] {
      refresh(parts);
      if (parts.replicas.apart() && parts.policies.settings().weights_swapped)
        fail({"other weights are swapped in; synchronize before you swap"});
      synchronize_ranks(parts);
    });
    verify_if_asked(parts);
  });
}

LOCKSTEP_INLINE void Runner::with_synchronized_weights(c10::function_ref<void()> work) {
  TrainerParts& parts = *parts_;
  std::optional<RunSnapshot> before;
  run_collectively(parts, "an evaluation", [&] {
    confirm_replays();
    change_weights([&] {
      refresh(parts);
      before.emplace(parts);
      synchronize_ranks(parts);
    });
  });
  std::exception_ptr error;
  try {
    const FlagGuard inspected(parts.inspected);
    work();
  } catch (...) {
    error = std::current_exception();
  }
  change_weights([&] { before->restore(); });
  if (error) std::rethrow_exception(error);
}

LOCKSTEP_INLINE void Runner::with_offered_weights(c10::function_ref<void()> work) {
  TrainerParts& parts = *parts_;
  with_synchronized_weights([&] {
    if (parts.shows_offered_weights || parts.policies.settings().weights_swapped)
      return parts.weights.with_access(work);
    std::optional<OfferedWeights> offered;
    run_collectively(parts, "an evaluation", [&] { change_weights([&] { offered.emplace(parts); }); });
    const auto put_back = c10::make_scope_exit([&] { change_weights([&] { offered->restore(); }); });
    parts.weights.with_access(work);
  });
}

LOCKSTEP_INLINE void Runner::check_replicas() {
  enter("comparing the replicas");
  run_on_all_ranks("comparing the replicas", [&] { parts_->registry.refuse_newcomers(); });
  detail::check_replicas(*parts_);
}

LOCKSTEP_INLINE void Runner::confirm_replays() {
  if (parts_->capture) run_collectively(*parts_, "confirming the replays", parts_->confirm_replays);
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
LOCKSTEP_INLINE std::string Runner::describe() const { return detail::describe(*parts_); }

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

LOCKSTEP_INLINE void Runner::enter(const char* what) const { detail::enter(*parts_, what); }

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

LOCKSTEP_INLINE void Runner::infer(const char* what, EvaluateOptions options, ReadBatch read,
                                   c10::function_ref<void()> forward) {
  TrainerParts& parts = *parts_;
  const auto all_passes = [&] {
    const at::AutoGradMode grad_mode(options.gradients);
    for (Role& role : parts.registry.roles()) role.model.train(false);
    const FlagGuard in_loss(parts.job.in_loss);
    const auto pass = [&] {
      const AutocastGuard autocast(parts.policies.settings().autocast, parts.weights.device().type());
      forward();
    };
    if (parts.policies.has(Trait::cross_rank_loss))
      return infer_jointly(parts.job.world(), parts.labels.of(what), read, pass);
    while (read()) pass();
  };
  // The failure is posted first, since the others may be waiting for this rank's weights.
  run_collectively(parts, what, [&] { with_offered_weights([&] { run_collectively(parts, what, all_passes); }); });
}

LOCKSTEP_INLINE StepResult Runner::evaluate(EvaluateOptions options, ReadBatch read,
                                            c10::function_ref<std::optional<std::int64_t>()> rows,
                                            c10::function_ref<LossSum()> loss) {
  LossTotals by_rows, by_batches;
  bool rows_unknown = false;
  infer("trainer.evaluate()", options, read, [&] {
    const std::optional<std::int64_t> batch_rows = rows();
    const LossSum sum = loss();
    const at::NoGradGuard no_grad;
    by_batches.add(sum, count_of(sum));
    rows_unknown = rows_unknown || !batch_rows;
    if (rows_unknown) return;
    const LossSum weighted = weigh_means(sum, *batch_rows);
    by_rows.add(weighted, count_of(weighted));
  });
  const Label label = parts_->labels.of("evaluate()");
  LossTotals& totals = parts_->job.world().any(rows_unknown, label) ? by_batches : by_rows;
  totals.share_names(parts_->job.world(), label);
  totals.all_reduce(parts_->job.world(), parts_->weights.device(), label);
  StepResult result;
  totals.report(result, parts_->weights.result_options());
  result.count = totals.loss.count.read();
  result.ranks = parts_->job.size();
  return result;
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

LOCKSTEP_INLINE void Runner::raise_requests(unsigned requests) {
  for (unsigned bit = 0; bit < request_bits; ++bit) raised_requests_[bit] = (requests >> bit & 1U) != 0;
}

LOCKSTEP_INLINE std::optional<unsigned> Runner::agreed_requests() const {
  unsigned requests = 0;
  for (unsigned bit = 0; bit < request_bits; ++bit) requests |= parts_->step.requests[bit] ? 1U << bit : 0;
  return shared_with_all_ ? std::optional(requests) : std::nullopt;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
