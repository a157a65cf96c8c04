// The usual job: epochs or steps, with evaluation, checkpoints and logs. Only the pass over the data is a template.
#pragma once

#include "lockstep/checkpoint/checkpointer.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/loop/batch_rows.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/loop/metrics_log.hpp"
#include "lockstep/loop/progress.hpp"
#include "lockstep/loop/tensorboard.hpp"
#include "lockstep/loop/windows.hpp"
#include "lockstep/support/nested_tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One pass over the data, with its type erased.
struct DataPass {
  SourceTraits source;
  PassEnd& end;
  /// Drops it. Returns false at the end.
  c10::function_ref<bool()> read_batch;
  /// Calls its argument before each batch. Returns false, on all ranks, at the end.
  c10::function_ref<bool(c10::function_ref<void()>)> read_window;
  /// On that window.
  c10::function_ref<StepResult(FitExtras)> step;
};

/// What `fit` trains on, if its sampler only counts batches that it has no say in.
enum class StreamKind : std::uint8_t {
  none,
  multi_pass,   // Each pass starts afresh.
  single_pass,  // Each goes on where the last has left it.
  generator,    // Likewise, and it may depend on the model and on state that the checkpoint has.
};

/// The members of a trainer that depend on its policies or on the data.
struct FitCalls {
  /// Makes the sampler's next pass over the data, and hands it to the function.
  c10::function_ref<void(c10::function_ref<void(const DataPass&)>)> open_pass;
  /// Visits the tensors of a few samples, if the sampler makes the batches.
  c10::function_ref<void(c10::function_ref<void(at::Tensor&)>)> visit_samples;
  StreamKind stream = StreamKind::none;
  bool generator_is_read_ahead = false;
};

[[gnu::cold]] StepResult run_fit(Runner& runner, Checkpointer& checkpointer, Sampler& sampler,
                                 const FitOptions& options, const FitCalls& calls);

/// How many batches this rank has in a pass from `start`, for a source that does not say.
PassLength expected_length(const Sampler& sampler, Position start, SourceTraits source);

/// Calls `step_on(window, extras)` for each step. Returns the last evaluation, or else the last step's result.
template <class Data>
StepResult fit_epochs(Runner& runner, Checkpointer& checkpointer, Sampler& sampler, Data& data, const auto& step_on,
                      const FitOptions& options) {
  const auto open_pass = [&](c10::function_ref<void(const DataPass&)> train) {
    const Position start = sampler.position();
    auto&& batches = pass_over(sampler, data);
    const SourceTraits source = traits_of(batches);
    WindowReader<decltype(batches)&> windows(runner, batches, expected_length(sampler, start, source));
    const auto rows = [&](std::size_t i) { return BatchRows::of(unwrap(windows.window()[i])); };
    const auto step = [&](FitExtras extras) {
      // The ranks' shares of a global batch may differ, and must give the same step however it is divided.
      if (sampler.options().global_batch_size > 0) extras.rows = rows;
      return step_on(windows.window(), extras);
    };
    train({source, windows.pass_end(), [&] { return windows.drop_batch(); },
           [&](auto before_batch) { return windows.read(before_batch); }, step});
    abandon_pass(batches);
  };
  const auto visit_samples = [&]([[maybe_unused]] c10::function_ref<void(at::Tensor&)> visit) {
    if constexpr (SampledData<Data>) {
      Sampler few(0, 1, sampler.samples(), {.batch_size = 16});
      if (few.samples() == 0) return;
      auto batch = *few.batches(data).begin();
      visit_tensors(batch, visit);
    }
  };
  return run_fit(runner, checkpointer, sampler, options, {open_pass, visit_samples});
}

/// The same with a sampler of its own, which never runs out.
template <class Stream>
StepResult fit_stream(Runner& runner, Checkpointer& checkpointer, Stream& stream, const auto& step_on,
                      const FitOptions& options) {
  constexpr std::int64_t no_end = std::int64_t{1} << 60;
  using Range = std::remove_cv_t<Iterable<Stream>>;
  Sampler counter(runner.world(), no_end, {.shuffle = false});
  constexpr StreamKind kind = BatchGenerator<Range>           ? StreamKind::generator
                              : ranges::forward_range<Range&> ? StreamKind::multi_pass
                                                              : StreamKind::single_pass;
  const auto open_pass = [&](c10::function_ref<void(const DataPass&)> train) {
    counter.reset();
    const SourceTraits source = traits_of(stream);
    WindowReader<Stream&> windows(runner, stream, source.endless ? PassLength{no_end, true} : PassLength{});
    train({{.ordered = source.ordered, .stateful = source.stateful},
           windows.pass_end(),
           [&] { return windows.drop_batch(); },
           [&](auto before_batch) { return windows.read(before_batch); },
           [&](FitExtras extras) { return step_on(windows.window(), extras); }});
    abandon_pass(stream);
  };
  return run_fit(runner, checkpointer, counter, options, {open_pass, [](auto) {}, kind, generates_ahead<Range>});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
