// The runner, over the engine.
#pragma once

#include "lockstep/engine/engine.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

LOCKSTEP_INLINE World& Runner::world() const { return engine_.world; }

LOCKSTEP_INLINE std::int64_t Runner::steps() const { return engine_.steps; }

LOCKSTEP_INLINE std::int64_t Runner::window_size() {
  engine_.read_settings();
  return engine_.settings.batches;
}

LOCKSTEP_INLINE std::int64_t Runner::steps_to_meeting() const {
  return engine_.settings.cadence.steps_to_meeting(engine_.steps + 1);
}

LOCKSTEP_INLINE std::optional<double> Runner::learning_rate() const {
  const auto& groups = engine_.updater->optimizer().param_groups();
  if (!engine_.updater->has_rate() || groups.empty()) return std::nullopt;
  return groups[0].options().get_lr();
}

LOCKSTEP_INLINE void Runner::enter(const char* what) const { engine_.enter(what); }

LOCKSTEP_INLINE bool Runner::any(bool flag, const char* purpose) {
  return engine_.job.world().any(flag, engine_.label(purpose));
}

LOCKSTEP_INLINE std::vector<std::int64_t> Runner::gather(std::int64_t number, const char* purpose) {
  return gather_numbers(engine_.job.world(), number, engine_.label(purpose));
}

LOCKSTEP_INLINE void Runner::agree(const Strings& facts, const char* purpose, const char* complaint) {
  detail::agree(engine_.job.world(), facts, engine_.label(purpose), complaint);
}

LOCKSTEP_INLINE void Runner::run_on_all_ranks(const char* purpose, c10::function_ref<void()> work) {
  detail::run_on_all_ranks(engine_.job.world(), engine_.label(purpose), work);
}

LOCKSTEP_INLINE void Runner::infer(const char* what, ReadBatch read, c10::function_ref<void()> forward) {
  engine_.collective(what, [&] {
    engine_.refresh();
    const at::NoGradGuard no_grad;
    const EvalGuard eval(engine_.registry);
    const FlagGuard in_loss(engine_.job.in_loss);
    while (read()) {
      const AutocastGuard autocast(engine_.settings.autocast, engine_.results.device().type());
      forward();
    }
  });
}

LOCKSTEP_INLINE StepResult Runner::evaluate(ReadBatch read, c10::function_ref<LossSum()> loss) {
  Scores scores;
  infer("trainer.evaluate()", read, [&] {
    const LossSum sum = loss();
    scores.add(sum, count_of(sum));
  });
  const Label label = engine_.label("evaluate()");
  scores.share_names(engine_.job.world(), label);
  scores.all_reduce(engine_.job.world(), engine_.results.device(), label);
  StepResult result;
  scores.report(result, engine_.results);
  result.count = scores.loss().count.read();
  result.ranks = engine_.job.size();
  return result;
}

LOCKSTEP_INLINE StepResult Runner::mean_over_steps(c10::function_ref<bool(StepResult&)> step) {
  Scores scores;
  StepResult last;
  while (step(last)) {
    if (!last.skipped) scores.add(engine_.step.scores);
  }
  last.count = scores.loss().count.read();
  scores.report(last, engine_.results);
  return last;
}

LOCKSTEP_INLINE void Runner::raise_requests(unsigned requests) { engine_.raised_requests = requests; }

LOCKSTEP_INLINE std::optional<unsigned> Runner::agreed_requests() const {
  if (!engine_.step.sharing || engine_.step.sharing->size() != engine_.job.size()) return std::nullopt;
  return engine_.step.requests;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
