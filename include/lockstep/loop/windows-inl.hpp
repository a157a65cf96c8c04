// How the ranks agree on the end of a pass.
#pragma once

#include <algorithm>
#include <limits>

#include "lockstep/data/sampler.hpp"
#include "lockstep/loop/windows.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

LOCKSTEP_INLINE PassEnd::PassEnd(Runner& runner, PassLength length) : runner_(&runner), exact_(length.exact) {
  runner.enter("trainer.windows()");
  if (!length.batches) return;
  const auto all = runner.gather(*length.batches, "the start of windows()");
  longest_ = *std::max_element(all.begin(), all.end());
}

LOCKSTEP_INLINE std::size_t PassEnd::windows() const { return divide_up(longest_.value_or(0), runner_->window_size()); }

LOCKSTEP_INLINE bool PassEnd::goes_on(bool has_batch) {
  const bool beyond_expected = longest_ && count_.batches >= *longest_;
  count_.batches += std::min(runner_->window_size(), std::numeric_limits<std::int64_t>::max() - count_.batches);
  if (exact_ || (!beyond_expected && count_.promised-- > 0)) return true;
  runner_->enter("trainer.windows()");
  count_.promised = runner_->steps_to_meeting() - 1;
  return runner_->any(has_batch, "the check of windows() for more batches");
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
