// What `fit` and `predict` make sure of before they rely on their options and on the ranks' samplers.
#pragma once

#include <algorithm>
#include <cmath>

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/epochs.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/step/runner.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// All that decides an epoch's order.
inline Strings order_facts(const SamplerState& sampler) {
  const at::Tensor& weights = sampler.cumulative_weights;
  return {text({sampler.samples, " samples"}),
          sampler.options.shuffle ? "seed " + std::to_string(sampler.options.seed) : "no shuffling",
          weights.defined()  ? "weights with the checksum " + hex(Hash().bytes(bytes_of(weights)).value())
          : sampler.grouping ? sampler.grouping->facts
                             : "no weights"};
}

inline constexpr const char* samplers_differ =
    "the ranks' samplers differ, so some samples would be missed and others repeated (give all ranks the same seed)";

/// Ranks may split one data set among all, or several among a few each, or each have its own. But those whose samplers
/// are alike must cover every shard equally often. Returns whether a position means the same at another world size.
inline bool check_samplers_for_fit(Runner& runner, const Sampler& sampler) {
  const char* const purpose = "fit()'s comparison of samplers";
  const SamplerState& own = state_of(sampler);
  Strings facts = order_facts(own);
  facts.push_back(text({own.ranks, " shards"}));
  facts.push_back(text({"a start at sample ", own.cursor.sought.sample}));
  const bool fixes_batches = own.options.drop_last || own.options.global_batch_size != 0;
  facts.push_back(own.options.drop_last ? "drop_last" : "no drop_last");
  facts.push_back(fixes_batches ? text({"global batches of ", own.global_batch()}) : "no global_batch_size");
  const auto own_kind = static_cast<std::int64_t>(Hash().bytes(pack_strings(facts)).value());
  const auto kinds = runner.gather(own_kind, purpose);
  const auto shards = runner.gather(own.rank, purpose);
  const auto batch_sizes = runner.gather(own.global_batch(), purpose);

  const int ranks = runner.world().size();
  const auto alike = std::count(kinds.begin(), kinds.end(), own_kind);
  std::int64_t with_own_shard = 0;
  for (int rank = 0; rank < ranks; ++rank)
    with_own_shard += kinds[rank] == own_kind && shards[rank] == own.rank ? 1 : 0;
  if (runner.any(with_own_shard * own.ranks != alike, purpose)) {
    runner.agree(facts, purpose, samplers_differ);
    fail({"the samplers have ", own.ranks, " shards, which the ", ranks,
          " ranks do not cover once each; build them as Sampler(world, ...)"});
  }
  if (alike == ranks && with_own_shard > 1 && runner.world().rank() == 0) {
    warn({with_own_shard,
          " ranks have the same sampler with the same shard. Unless their data differs, they train on "
          "the same batches; Sampler(world, ...) splits the data among them"});
  }
  return alike == ranks && with_own_shard == 1 &&
         std::count(batch_sizes.begin(), batch_sizes.end(), batch_sizes[0]) == ranks;
}

inline void check_fit_options(Runner& runner, const FitOptions& options, const Sampler& sampler) {
  Strings facts;
  runner.run_on_all_ranks("the start of fit()", [&] {
    const auto count = [&](const char* name, std::int64_t value) {
      if (value < 0) fail({"fit()'s ", name, " cannot be negative"});
      facts.push_back(text({name, " ", value}));
    };
    const auto flag = [&](const char* name, bool given) { facts.push_back(text({given ? "" : "no ", name})); };
    const auto needs_folder = [&](const char* name, bool given) {
      if (given && options.checkpoint.empty()) fail({"fit()'s ", name, " needs a checkpoint folder"});
    };
    const auto needs_evaluate = [&](const char* name, bool given) {
      if (given && !options.evaluate) fail({"fit()'s ", name, " needs a function in .evaluate"});
    };
    count("epochs", options.epochs);
    count("steps", options.steps);
    count("save_every", options.save_every);
    count("evaluate_every", options.evaluate_every);
    count("keep_last", options.keep_last);
    count("patience", options.patience);
    count("a sampler at epoch", state_of(sampler).cursor.sought.epoch);
    flag("checkpoint", !options.checkpoint.empty());
    flag("evaluate", static_cast<bool>(options.evaluate));
    flag("background saves", options.save.background);
    flag("keep_best", options.keep_best);
    flag("maximize", options.maximize);
    flag("on_signal", static_cast<bool>(options.on_signal));
    flag("on_step", static_cast<bool>(options.on_step));
    flag("rescue", options.rescue);
    flag("save_on_signal", options.save_on_signal);
    facts.push_back(text({"monitor ", options.monitor, " with min_delta ", options.min_delta}));

    needs_folder("save_every", options.save_every > 0);
    needs_folder("keep_last", options.keep_last > 0);
    needs_folder("keep_best", options.keep_best);
    needs_folder("on_signal", static_cast<bool>(options.on_signal));
    needs_evaluate("evaluate_every", options.evaluate_every > 0);
    needs_evaluate("keep_best", options.keep_best);
    needs_evaluate("patience", options.patience > 0);
    if (options.on_signal && !options.save_on_signal) fail({"fit()'s on_signal needs save_on_signal"});
    if (!(options.save_every_seconds >= 0)) fail({"fit()'s save_every_seconds cannot be negative"});
    if (!(options.min_delta >= 0 && std::isfinite(options.min_delta)))
      fail({"fit()'s min_delta is ", options.min_delta, ", but must be finite and not negative"});
  });
  runner.agree(facts, "the start of fit()", "the ranks' calls of fit() differ");
}

/// `steps` counts from the trainer's first step, and `epochs` from the sampler's epoch 0.
[[noreturn]] inline void refuse_finished_call(std::int64_t steps, Position position, const FitOptions& options) {
  if (options.steps > 0) {
    fail({"fit() has nothing to do, since the trainer has taken ", steps, " steps and .steps is ", options.steps,
          ", which counts earlier ones too. Raise it"});
  }
  fail({"fit() has nothing to do, since its sampler is at epoch ", position.epoch, " and .epochs is ", options.epochs,
        ", which counts earlier calls too. Raise it, or call seek({}) on the sampler"});
}

[[noreturn]] inline void refuse_empty_pass(const SamplerState& sampler, StreamKind stream, std::int64_t steps) {
  if (stream != StreamKind::none) fail({"fit()'s stream has no batches left after step ", steps});
  const std::int64_t global_batch = sampler.global_batch();
  const bool too_few = sampler.samples < global_batch;
  fail({"fit()'s data has no batches, so it trains nothing",
        too_few ? text({": it has ", sampler.samples, " samples, and drop_last would need ", global_batch}) : ""});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
