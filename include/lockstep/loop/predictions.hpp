// Passes that do not train, and putting the ranks' outputs back in the order of the samples.
#pragma once

#include <c10/util/ScopeExit.h>

#include <vector>

#include "lockstep/data/reader.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/data/window.hpp"
#include "lockstep/engine/evaluation.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

template <class Batches>
void for_each_batch(Engine& engine, const char* what, Batches& batches, const auto& forward) {
  Reader<Iterable<Batches>> reader(iterable(batches));
  without_training(engine, what, [&] {
    auto batch = reader.read();
    const AutocastGuard autocast(engine.settings.autocast, engine.results.device().type());
    if (batch) forward(unwrap(*batch));
    return batch.has_value();
  });
}

/// `outputs` are this rank's, batch by batch, for a whole pass in `epoch`.
[[gnu::cold]] inline at::Tensor gather_in_order(World& world, const Sampler& sampler, std::int64_t epoch,
                                                const std::vector<at::Tensor>& outputs) {
  at::Tensor own = at::empty({0});
  run_on_all_ranks(job_of(world).world(), {"predict()"}, [&] {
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
at::Tensor predict(Engine& engine, Sampler& sampler, auto& data, const auto& forward) {
  const Position before = sampler.position();
  const auto back = c10::make_scope_exit([&] { sampler.seek(before); });
  sampler.seek({before.epoch, 0});
  std::vector<at::Tensor> outputs;
  auto&& batches = pass_over(sampler, data);
  for_each_batch(engine, "trainer.predict()", batches, [&](auto& batch) { outputs.push_back(forward(batch)); });
  return gather_in_order(engine.world, sampler, before.epoch, outputs);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
