// Running the models between steps, with the weights that a user would want, and without changing the run.
#pragma once

#include <c10/util/ScopeExit.h>
#include "lockstep/step/inspection.hpp"
#include "lockstep/step/runner-inl.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

LOCKSTEP_INLINE void Runner::with_synchronized_weights(c10::function_ref<void()> work) {
  TrainerParts& parts = *parts_;
  std::optional<RunSnapshot> before;
  run_collectively("an evaluation", [&] {
    confirm_replays();
    change_weights([&] {
      refresh(parts);
      before.emplace(parts);
      synchronize_ranks(parts);
    });
  });
  std::exception_ptr error;
  try {
    const FlagGuard evaluating(in_evaluation_);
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
    if (shows_offered_weights_ || parts.policies.settings().weights_swapped) return parts.weights.with_access(work);
    std::optional<OfferedWeights> offered;
    run_collectively("an evaluation", [&] {
      const Label label = parts.labels.of("gathering the optimizer's offered weights");
      change_weights([&] { offered.emplace(parts.optimizers, parts.weights, parts.topology, label); });
    });
    if (!offered->any()) return parts.weights.with_access(work);
    const FlagGuard showing(shows_offered_weights_);
    const auto put_back = c10::make_scope_exit([&] { change_weights([&] { offered->restore(); }); });
    parts.weights.with_access(work);
  });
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
  run_collectively(what, [&] { with_offered_weights([&] { run_collectively(what, all_passes); }); });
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

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
