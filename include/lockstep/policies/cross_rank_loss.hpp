// Losses that need the other ranks' rows: contrastive ones, and those of models with SyncBatchNorm.
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// The sharing ranks run their i-th passes together, so the loss may call `world.all_gather`, `world.all_reduce` and
/// `SyncBatchNorm`. A rank with no i-th batch takes no part.
struct CrossRankLoss {
  static constexpr Declaration declaration{.name = "CrossRankLoss", .traits = Trait::cross_rank_loss};
};

}}  // namespace lockstep::LOCKSTEP_ABI
