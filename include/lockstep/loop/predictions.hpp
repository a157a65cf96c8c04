// Passes that do not train.
#pragma once

#include "lockstep/data/reader.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/data/window.hpp"
#include "lockstep/loop/batch_rows.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Holds one batch at a time for the runner, which does not know its type.
template <class Batches>
class BatchCursor {
 public:
  explicit BatchCursor(Batches& batches) : reader_(iterable(batches)) {}

  bool operator()() {
    batch_.reset();
    if (auto next = reader_.read()) batch_.emplace(std::move(*next));
    return batch_.has_value();
  }

  auto& batch() { return unwrap(*batch_); }

 private:
  Reader<Iterable<Batches>> reader_;
  std::optional<typename Reader<Iterable<Batches>>::Batch> batch_;
};

StepResult evaluate(Runner& runner, auto& batches, const auto& loss, EvaluateOptions options) {
  BatchCursor cursor(batches);
  return runner.evaluate(
      options, cursor, [&] { return BatchRows::of(cursor.batch()); }, [&] { return loss(cursor.batch()); });
}

/// Throws on every rank unless the ranks' shards are disjoint and complete.
[[gnu::cold]] void check_sampler_for_predict(Runner& runner, const Sampler& sampler);

/// `outputs` are this rank's, batch by batch, for a whole pass in `epoch`. A function that has `collected` the
/// sampler's batches before it returned may have put them in any order.
[[gnu::cold]] at::Tensor gather_in_order(Runner& runner, const Sampler& sampler, std::int64_t epoch,
                                         SourceTraits loader, bool collected, const Tensors& outputs);

/// One whole pass, which leaves the sampler as it was, even in the middle of another.
at::Tensor predict(Runner& runner, Sampler& sampler, auto& data, const auto& forward, EvaluateOptions options) {
  check_sampler_for_predict(runner, sampler);
  const SamplerLoan loan(state_of(sampler));
  const std::int64_t epoch = sampler.position().epoch;
  sampler.seek({epoch, 0});
  Tensors outputs;
  auto&& batches = pass_over(sampler, data);
  const bool collected = state_of(sampler).has_made_batches();
  BatchCursor cursor(batches);
  runner.infer("trainer.predict()", options, cursor, [&] { outputs.push_back(forward(cursor.batch()).detach()); });
  return gather_in_order(runner, sampler, epoch, traits_of(batches), collected, outputs);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
