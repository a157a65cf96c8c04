// What each policy means to the reference, and where its settings come from. To add one to the lives, give it a
// `declare` and, if it has settings, a `configure`, teach the reference its effect, and list it in mixes.hpp.
#pragma once

#include "../reference/recipe.hpp"
#include "../support.hpp"

namespace lives {

using reference::Policies, reference::Settings, reference::Sharding, reference::Sweeps, reference::Sync;

using Accumulate = ls::Accumulate<ls::dynamic>;
using Local = ls::LocalSGD<ls::dynamic>;
using PostLocal = ls::PostLocalSGD<ls::dynamic, ls::dynamic>;
using DiLoCo = ls::DiLoCo<ls::dynamic>;
using Streaming = ls::StreamingDiLoCo<ls::dynamic>;
using AutocastFp16 = ls::Autocast<torch::kFloat16>;
using AutocastBf16 = ls::Autocast<torch::kBFloat16>;
using CompressFp16 = ls::Compress<torch::kFloat16>;
using CompressBf16 = ls::Compress<torch::kBFloat16>;

struct Veto {
  static constexpr ls::Hooks hooks{.before_update = true};
  static bool before_update(const ls::Step& step) {
    return step.world().rank() + 1 < step.world().size() || !reference::vetoes(step.steps());
  }
};

inline void declare(Policies&, const ls::SyncEveryBatch&) {}
inline void declare(Policies&, const ls::Publish&) {}
inline void declare(Policies& p, const ls::Capture&) { p.capture = true; }
inline void declare(Policies& p, const Local&) { p.sync = Sync::local; }
inline void declare(Policies& p, const PostLocal&) { p.sync = Sync::post_local; }
inline void declare(Policies& p, const DiLoCo&) { p.sync = Sync::diloco; }
inline void declare(Policies& p, const ls::HierarchicalSGD&) { p.sync = Sync::hierarchical; }
inline void declare(Policies& p, const Streaming&) { p.sync = Sync::streaming; }
inline void declare(Policies& p, const ls::SAM&) { p.sweeps = Sweeps::sam; }
inline void declare(Policies& p, const ls::GlobalSAM&) { p.sweeps = Sweeps::global_sam; }
inline void declare(Policies& p, const ls::Sharded&) { p.sharding = Sharding::world; }
inline void declare(Policies& p, const ls::HybridSharded&) { p.sharding = Sharding::hybrid; }
inline void declare(Policies& p, const ls::FullySharded&) {
  p.sharding = Sharding::hybrid;
  p.shards_weights = true;
}
inline void declare(Policies& p, const AutocastFp16&) { p.autocast = torch::kFloat16; }
inline void declare(Policies& p, const AutocastBf16&) { p.autocast = torch::kBFloat16; }
inline void declare(Policies& p, const CompressFp16&) { p.compress = torch::kFloat16; }
inline void declare(Policies& p, const CompressBf16&) { p.compress = torch::kBFloat16; }
inline void declare(Policies& p, const ls::PowerSGD&) { p.power_sgd = true; }
inline void declare(Policies& p, const ls::ClipNorm&) { p.clip_norm = true; }
inline void declare(Policies& p, const ls::SkipNonFinite&) { p.skip_non_finite = true; }
inline void declare(Policies& p, const ls::Schedule&) { p.schedule = true; }
inline void declare(Policies& p, const ls::ReduceOnPlateau&) { p.plateau = true; }
inline void declare(Policies& p, const ls::Ema&) { p.ema = true; }
inline void declare(Policies& p, const Veto&) { p.veto = true; }
inline void declare(Policies& p, const ls::MasterWeights&) { p.master_weights = true; }
inline void declare(Policies& p, const ls::LocalBuffers&) { p.local_buffers = true; }
inline void declare(Policies& p, const ls::CrossRankLoss&) { p.cross_rank = true; }

/// Writes a policy's settings field by field. This one is for the policies that have none.
template <class Policy>
void configure(Policy&, const Settings&, Sync) {}

inline void configure(Accumulate& p, const Settings& s, Sync) { p.batches = s.batches; }
inline void configure(ls::HybridSharded& p, const Settings& s, Sync) { p.group_size = s.shard_group_size; }
inline void configure(ls::ClipNorm& p, const Settings& s, Sync) { p.max_norm = s.max_norm; }
inline void configure(ls::SkipNonFinite& p, const Settings&, Sync) { p.max_in_a_row = 1000; }
inline void configure(ls::Publish& p, const Settings&, Sync) { p.every = 3; }
inline void configure(ls::LocalBuffers& p, const Settings&, Sync) { p.names = {"cache"}; }

/// The same weights stay whole in every type.
inline void configure(ls::FullySharded& p, const Settings& s, Sync) {
  p = {.unit_bytes = s.patience == 0 ? 1 : 400, .min_bytes = 17 * s.cooldown, .group_size = s.shard_group_size};
}

inline void configure(Local& p, const Settings& s, Sync) {
  p.period = s.period;
  p.group_size = s.group_size;
}

inline void configure(PostLocal& p, const Settings& s, Sync) {
  p.period = s.period;
  p.warmup = s.warmup;
  p.group_size = s.group_size;
}

inline void configure(DiLoCo& p, const Settings& s, Sync) {
  p.period = s.period;
  p.lr = s.outer_lr;
  p.momentum = s.outer_momentum;
  p.group_size = s.group_size;
}

inline void configure(ls::HierarchicalSGD& p, const Settings& s, Sync) {
  p.levels.clear();
  for (const reference::Level& level : s.levels)
    p.levels.push_back({.period = level.period, .group_size = level.group_size});
  p.warmup = s.warmup;
}

inline void configure(Streaming& p, const Settings& s, Sync) {
  p.period = s.streaming_period;
  p.fragments = s.fragments;
  p.delay = s.delay;
  p.mix = s.mix;
  p.lr = s.outer_lr;
  p.momentum = s.outer_momentum;
  p.group_size = s.group_size;
}

template <class Policy>
  requires std::same_as<Policy, ls::SAM> || std::same_as<Policy, ls::GlobalSAM>
void configure(Policy& p, const Settings& s, Sync) {
  p.rho = s.rho;
  p.adaptive = s.adaptive;
}

inline void configure(AutocastFp16& p, const Settings& s, Sync) {
  p.initial_scale = reference::initial_loss_scale;
  p.growth_interval = s.growth_interval;
}

template <torch::Dtype Type>
void configure(ls::Compress<Type>& p, const Settings& s, Sync sync) {
  p.rounds = s.compress_rounds && sync != Sync::every_step;
}

inline void configure(ls::PowerSGD& p, const Settings& s, Sync) {
  p.rank = s.power_rank;
  p.warmup = s.warmup;
  p.min_ratio = static_cast<double>(s.min_ratio);
}

inline void configure(ls::Schedule& p, const Settings& s, Sync) {
  p.factor = [slope = s.schedule_slope](std::int64_t steps) { return reference::schedule_factor(slope, steps); };
}

inline void configure(ls::ReduceOnPlateau& p, const Settings& s, Sync) {
  p.factor = reference::plateau_factor;
  p.patience = s.patience;
  p.cooldown = s.cooldown;
}

inline void configure(ls::Ema& p, const Settings& s, Sync) {
  p.decay = s.decay;
  if (s.average_buffers) p.buffer_names = {"mean", "variance", "shift"};
}

}  // namespace lives
