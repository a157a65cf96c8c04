// Which ranks run each pass together, under CrossRankLoss.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/comm/agree.hpp"
#include "lockstep/comm/joint_pass.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The i-th pass is run by the ranks that have an i-th batch.
class PassGroups {
 public:
  /// Each rank runs its passes alone.
  PassGroups() = default;

  /// A collective among `ranks`.
  PassGroups(Communicator& ranks, std::size_t own_batches, const Label& label)
      : ranks_(&ranks), batches_(gather_numbers(ranks, static_cast<std::int64_t>(own_batches), label)), label_(label) {}

  bool joint() const { return ranks_ != nullptr; }
  std::int64_t most_batches() const { return *std::max_element(batches_.begin(), batches_.end()); }

  /// Whether some rank runs a pass without this one, whose buffers then miss that pass.
  bool misses_a_pass() const { return joint() && batches_[ranks_->rank()] < most_batches(); }

  /// Null unless passes are joint. This rank has that batch.
  Communicator* of(std::size_t batch) const {
    if (!joint()) return nullptr;
    std::vector<int> members;
    for (int member = 0; member < ranks_->size(); ++member) {
      if (std::cmp_greater(batches_[member], batch)) members.push_back(ranks_->world_ranks()[member]);
    }
    if (std::ssize(members) == ranks_->size()) return ranks_;
    return members.size() == 1 ? &ranks_->job().alone() : &ranks_->job().group(members, label_);
  }

 private:
  Communicator* ranks_ = nullptr;
  std::vector<std::int64_t> batches_;  // By member.
  Label label_;
};

/// Runs `forward` after each `read` that gives a batch, together with the other ranks that still have one.
inline void infer_jointly(Communicator& ranks, const Label& label, c10::function_ref<bool()> read,
                          c10::function_ref<void()> forward) {
  for (bool has_batch = true;;) {
    has_batch = has_batch && read();
    const PassGroups groups(ranks, has_batch ? 1 : 0, label);
    if (groups.most_batches() == 0) return;
    if (!has_batch) continue;
    const JointPass joint(*groups.of(0), label);
    forward();
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
