// The usual job: epochs or steps, with evaluation, checkpoints and logs. Only the pass over the data is a template.
#pragma once

#include <optional>

#include "lockstep/checkpoint/checkpointer.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/loop/metrics_log.hpp"
#include "lockstep/loop/progress.hpp"
#include "lockstep/loop/tensorboard.hpp"
#include "lockstep/loop/windows.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What a pass tells the run that it belongs to.
class PassListener {
 public:
  /// `size` is how many batches the data says that it has. Returns how many to expect on this rank.
  virtual std::int64_t begin_pass(LoaderTraits loader, std::optional<std::int64_t> size) = 0;
  virtual void before_step() = 0;
  /// `batches` is how many a rank with enough data has had in this pass. Returns whether the pass goes on.
  virtual bool after_step(StepResult result, std::int64_t batches) = 0;
  /// The pass has ended with its sampler, and the data had more.
  virtual void note_unused_batches() = 0;

 protected:
  ~PassListener() = default;
};

/// The members of a trainer that depend on its policies or on the data.
struct FitCalls {
  c10::function_ref<void(PassListener&)> pass;
  c10::function_ref<void()> synchronize;
};

[[gnu::cold]] StepResult run_fit(Runner& runner, Checkpointer& checkpointer, Sampler& sampler,
                                 const FitOptions& options, const FitCalls& calls);

/// Returns the last evaluation, or else the last step's result.
StepResult fit_epochs(auto& trainer, Runner& runner, Checkpointer& checkpointer, Sampler& sampler, auto& data,
                      auto& loss, const FitOptions& options) {
  const auto pass = [&](PassListener& listener) {
    auto&& batches = pass_over(sampler, data);
    const LoaderTraits loader = loader_traits_of(batches);
    const std::int64_t expected = listener.begin_pass(loader, size_of(batches));
    const Windows<decltype(batches)&> windows(runner, batches, {.batches = expected, .exact = loader.is_loader});
    for (auto&& window : windows) {
      listener.before_step();
      if (listener.after_step(trainer.step(window, loss), windows.batches_so_far())) continue;
      // A loader refuses another pass while its workers hold batches of this one.
      state_of(sampler).cursor.taken = sampler.samples();
      if (loader.is_loader) windows.discard_rest();
      return;
    }
    if (windows.has_unused_batches()) listener.note_unused_batches();
  };
  const auto synchronize = [&] { trainer.synchronize(); };
  return run_fit(runner, checkpointer, sampler, options, {pass, synchronize});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
