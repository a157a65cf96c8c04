// Putting the ranks' outputs back in the order of the samples.
#pragma once

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/fit_checks.hpp"
#include "lockstep/loop/predictions.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

LOCKSTEP_INLINE void check_sampler_for_predict(Runner& runner, const Sampler& sampler) {
  const SamplerState& state = state_of(sampler);
  const World& world = runner.world();
  runner.enter("trainer.predict()");
  runner.run_on_all_ranks("predict()", [&] {
    if (state.rank != world.rank() || state.ranks != world.size()) {
      fail({"predict()'s sampler is for rank ", state.rank, " of ", state.ranks, ", not ", world.rank(), " of ",
            world.size(), "; build it as Sampler(world, ...)"});
    }
    if (state.cumulative_weights.defined() || state.options.drop_last)
      fail({"predict() needs every sample once, so its sampler can have neither weights nor drop_last"});
  });
  Strings facts = order_facts(state);
  if (state.options.shuffle) facts.push_back(text({"epoch ", sampler.position().epoch}));
  runner.agree(facts, "predict()", samplers_differ);
}

/// Whether batches that were made without a pass of `predict`'s can have the order of `epoch`.
inline bool may_be_in_order(const SamplerState& sampler, std::int64_t epoch, SourceTraits source) {
  if (source.is_loader) return false;
  // A seekable source is a pass that the sampler has made earlier, for another epoch.
  if (sampler.options.shuffle) return sampler.listed_epoch == epoch && !source.seekable;
  return sampler.listed_epoch >= 0 || (sampler.ranks == 1 && !sampler.grouping);
}

LOCKSTEP_INLINE at::Tensor gather_in_order(Runner& runner, const Sampler& sampler, std::int64_t epoch,
                                           SourceTraits loader, bool collected, const Tensors& outputs) {
  const SamplerState& state = state_of(sampler);
  World& world = runner.world();
  at::Tensor own = at::empty({0});
  runner.run_on_all_ranks("predict()", [&] {
    if (state.cursor.passes_since_seek == 0 && !may_be_in_order(state, epoch, loader)) {
      fail({"predict()'s data does not draw from its sampler; give it the tensors, a loader that is built on the ",
            "sampler, or a function that calls the sampler's batches()"});
    }
    const bool out_of_turn = state.has_made_batches() && *state.cursor.made < 0;
    if (collected || out_of_turn) {
      fail({"predict() cannot tell which sample a row belongs to if its data collects or reorders the sampler's ",
            "batches; return batches() as it is, or under a view such as transform"});
    }
    if (!loader.ordered) fail({"predict() cannot tell the rows of a loader without enforce_ordering apart"});
    if (!outputs.empty()) own = at::cat(outputs).cpu();
    const std::int64_t wanted = std::ssize(state.indices(state.rank, epoch));
    if (own.size(0) != wanted) {
      fail({"predict() got ", own.size(0), " rows for ", wanted, " samples; ",
            loader.drop_last ? "give it a loader without drop_last" : "return one row for each sample"});
    }
  });
  const Tensors parts = world.gather(own);
  std::vector<std::int64_t> sizes = parts[0].sizes().vec();
  sizes[0] = state.samples;
  at::Tensor all = at::empty(sizes, parts[0].options());
  for (int rank = 0; rank < world.size(); ++rank) {
    if (parts[rank].size(0) > 0) all.index_copy_(0, at::tensor(state.indices(rank, epoch), at::kLong), parts[rank]);
  }
  return all;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
