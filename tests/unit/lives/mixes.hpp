// The lists of policies that lives are drawn from.
#pragma once

#include "trainer.hpp"

namespace lives {

struct Mix {
  Policies policies;
  std::unique_ptr<AnyTrainer> (*make)(ls::World&, const Net&, const OptimizerList&, const Settings&) = nullptr;
};

template <class... Ps>
Mix mix() {
  return {TrainerOf<Ps...>::policies(), TrainerOf<Ps...>::make};
}

/// These round nothing, so they can join any mix without blunting the comparison.
template <class... Ps>
Mix mix_with_extras() {
  return mix<ls::ClipNorm, ls::SkipNonFinite, ls::Schedule, ls::Ema, ls::ReduceOnPlateau, ls::Publish, Ps...>();
}

/// Every sync policy is here once without 16-bit numbers, where it must match to 1e-9.
inline const std::vector<Mix>& mixes() {
  static const std::vector<Mix> all{
      mix<>(),
      mix_with_extras<ls::Sharded, ls::SAM, ls::LocalBuffers>(),
      mix_with_extras<ls::SyncEveryBatch, ls::Sharded, ls::GlobalSAM>(),
      mix<ls::SyncEveryBatch, ls::SAM, ls::PowerSGD, Veto, ls::ReduceOnPlateau>(),
      mix_with_extras<ls::PowerSGD, ls::Sharded, ls::GlobalSAM>(),
      mix_with_extras<ls::HybridSharded, Veto>(),
      mix_with_extras<Local, ls::SAM, ls::LocalBuffers, Veto>(),
      mix<PostLocal, ls::PowerSGD, ls::Ema, ls::Schedule>(),
      mix_with_extras<PostLocal, ls::GlobalSAM, ls::HybridSharded>(),
      mix_with_extras<DiLoCo, ls::GlobalSAM>(),
      mix_with_extras<ls::HierarchicalSGD, ls::SAM, ls::LocalBuffers>(),
      mix_with_extras<Streaming, ls::HybridSharded>(),
      mix<Streaming, ls::SAM, ls::LocalBuffers, Veto>(),
      mix_with_extras<ls::Capture, ls::SyncEveryBatch, ls::Sharded, ls::SAM>(),
      mix<ls::FullySharded, ls::ClipNorm, ls::SkipNonFinite, ls::Schedule, ls::Ema, ls::LocalBuffers, Veto>(),
      mix<ls::FullySharded, ls::SAM, ls::PowerSGD, ls::Ema>(),

      mix<ls::MasterWeights, ls::FullySharded, ls::Ema>(),
      mix_with_extras<ls::MasterWeights, ls::Sharded>(),
      mix<ls::MasterWeights, ls::HierarchicalSGD, ls::Ema>(),
      mix<ls::MasterWeights, DiLoCo, ls::HybridSharded, ls::ClipNorm>(),
      mix<ls::MasterWeights, Streaming, ls::SkipNonFinite>(),

      mix_with_extras<AutocastFp16, CompressFp16, ls::Sharded, ls::SAM>(),
      mix<AutocastFp16, CompressFp16, ls::FullySharded, ls::GlobalSAM>(),
      mix<AutocastFp16, ls::PowerSGD, ls::ClipNorm>(),
      mix<AutocastFp16, ls::Capture, Local, ls::LocalBuffers>(),
      mix<AutocastFp16, CompressFp16, PostLocal, ls::GlobalSAM>(),
      mix<AutocastBf16, CompressBf16, ls::SyncEveryBatch, ls::HybridSharded>(),
      mix_with_extras<AutocastBf16, CompressBf16, DiLoCo>(),
      mix<CompressBf16, Streaming>(),
      mix<CompressFp16, ls::HierarchicalSGD, ls::SkipNonFinite>(),
  };
  return all;
}

/// For the lives that may also recompute their loss, and train their matrix with Muon.
inline const std::vector<Mix>& mixes_for_recipes() {
  static const std::vector<Mix> all{
      mix_with_extras<ls::CrossRankLoss, ls::Sharded, ls::SAM, ls::LocalBuffers>(),
      mix<ls::CrossRankLoss, ls::SyncEveryBatch, ls::GlobalSAM, ls::PowerSGD, Veto>(),
      mix<ls::CrossRankLoss, PostLocal, ls::HybridSharded, ls::Ema>(),
      mix_with_extras<ls::MasterWeights, ls::Sharded>(),
      mix_with_extras<AutocastBf16, CompressBf16, DiLoCo>(),
      mix<AutocastBf16, ls::FullySharded, ls::ClipNorm>(),
  };
  return all;
}

}  // namespace lives
