// Passes that do not train, and putting the ranks' outputs back in the order of the samples.
#pragma once

#include <c10/util/ScopeExit.h>

#include <vector>

#include "lockstep/data/reader.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/data/window.hpp"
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

StepResult evaluate(Runner& runner, auto& batches, const auto& loss) {
  BatchCursor cursor(batches);
  return runner.evaluate(cursor, [&] { return loss(cursor.batch()); });
}

/// `outputs` are this rank's, batch by batch, for a whole pass in `epoch`.
[[gnu::cold]] inline at::Tensor gather_in_order(Runner& runner, const Sampler& sampler, std::int64_t epoch,
                                                const std::vector<at::Tensor>& outputs) {
  at::Tensor own = at::empty({0});
  World& world = runner.world();
  runner.run_on_all_ranks("predict()", [&] {
    if (!outputs.empty()) own = at::cat(outputs).cpu();
    const std::int64_t wanted = std::ssize(sampler.shard(epoch));
    if (own.size(0) != wanted)
      fail({"predict() got ", own.size(0), " rows for ", wanted, " samples; return one row for each sample"});
  });
  const std::vector<at::Tensor> parts = world.gather(own);
  std::vector<std::int64_t> sizes = parts[0].sizes().vec();
  sizes[0] = sampler.samples();
  at::Tensor all = at::empty(sizes, parts[0].options());
  for (int rank = 0; rank < world.size() && rank < sampler.samples(); ++rank) {
    const Sampler theirs(rank, world.size(), sampler.samples(), sampler.options());
    all.index_copy_(0, at::tensor(theirs.shard(epoch), at::kLong), parts[rank]);
  }
  return all;
}

/// One whole pass, which leaves the sampler where it was.
at::Tensor predict(Runner& runner, Sampler& sampler, auto& data, const auto& forward) {
  const Position before = sampler.position();
  const auto back = c10::make_scope_exit([&] { sampler.seek(before); });
  sampler.seek({before.epoch, 0});
  std::vector<at::Tensor> outputs;
  auto&& batches = pass_over(sampler, data);
  BatchCursor cursor(batches);
  runner.infer("trainer.predict()", cursor, [&] { outputs.push_back(forward(cursor.batch())); });
  return gather_in_order(runner, sampler, before.epoch, outputs);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
