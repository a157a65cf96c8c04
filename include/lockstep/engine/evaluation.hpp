// Running a loss over batches without training.
#pragma once

#include "lockstep/engine/engine.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Calls `next` until it returns false: in eval mode and without gradients. Ranks may call it different numbers of
/// times, so it may not communicate.
inline void without_training(Engine& engine, const char* what, c10::function_ref<bool()> next) {
  engine.collective(what, [&] {
    engine.refresh();
    const at::NoGradGuard no_grad;
    const EvalGuard eval(engine.registry);
    const FlagGuard in_loss(engine.job.in_loss);
    while (next()) continue;
  });
}

/// The means over all ranks of what each has added up.
inline StepResult conclude_evaluation(Engine& engine, Scores& scores) {
  const Label label = engine.label("evaluate()");
  scores.share_names(engine.job.world(), label);
  scores.all_reduce(engine.job.world(), engine.results.device(), label);
  StepResult result;
  scores.report(result, engine.results);
  result.count = scores.loss().count.read();
  result.ranks = engine.job.size();
  return result;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
