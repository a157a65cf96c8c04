// A sweep: the window's passes, and the reduction of their gradients.
#pragma once

#include <c10/util/ScopeExit.h>

#include "lockstep/replicas/buffer_sync.hpp"
#include "lockstep/step/pass.hpp"
#include "lockstep/step/pass_groups.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// They depend only on the step's settings and ranks, so that a resumed run adds up in the same order. The trailer has
/// a flag for each of `tensors`.
inline BucketOptions bucket_options(const PolicySet& policies, const Topology& topology, const Weights& weights,
                                    std::int64_t tensors) {
  const int ranks = topology.job().size();
  const bool one_batch = policies.settings().batches == 1;
  if (policies.codec()) return {};
  if (ranks == 1 && one_batch && !policies.bucket_codec() && !weights.trains_in_16_bits()) return {.direct = true};

  const bool sharded = weights.shards().sharded();
  const Communicator& carrier = sharded ? topology.shards() : topology.sharing();
  const bool overlaps = carrier.overlaps(weights.device());
  const bool each = policies.has(Trait::reduces_each_batch);
  const bool transient = sharded && (each || (one_batch && overlaps && weights.gradient_bytes() > bucket_bytes));
  const bool in_units = policies.has(Trait::shards_weights);
  return {.several = overlaps || transient,
          .transient = transient,
          .shared = carrier.shares_memory() && (!transient || in_units),
          .accumulate = each,
          .spare = carrier.communicates() && !sharded ? tensors + ranks + 1024 + riding_buffer_bytes / 2 : 0,
          .transient_bytes = in_units ? policies.settings().unit_bytes : transient_bucket_bytes};
}

/// All of `group` get the whole sum.
inline Route whole_route(const PolicySet& policies, Communicator& group) {
  return {.sharing = &group,
          .into_shard = false,
          .codec = policies.bucket_codec(),
          .codec_needs_count = policies.has(Trait::needs_count)};
}

/// Each of `group` gets its shard of the sum. If a Codec is to do the summing, each keeps its own term instead.
inline Route step_route(const PolicySet& policies, const Topology& topology, Communicator& group) {
  if (policies.codec()) return whole_route(policies, group.job().alone());
  Route route = whole_route(policies, group);
  route.into_shard = true;
  if (topology.shards().size() > 1) route.shards = &topology.shards();
  if (route.shards && topology.replicas().size() > 1) route.replicas = &topology.replicas();
  return route;
}

/// Run or repeat the passes, and then `reduce`.
class Sweep : Immovable {
 public:
  /// The gradients take `route`, and the trailer goes to `group`.
  Sweep(const PassParts& parts, const Route& route, Communicator& group, Label label)
      : parts_(parts),
        reducer_(parts.gradients.reducer()),
        group_(group),
        label_(std::move(label)),
        sums_gradients_(route.sharing == &group),
        unit_(static_cast<double>(parts.policies.settings().batches) * group.size()) {
    parts.gradients.begin_sweep(route, label_, parts.weights.gathering_end());
  }

  /// Returns this rank's loss and metrics.
  LossTotals run_passes(const Passes& window) {
    LossTotals totals;
    for_each_batch(window, [&](std::size_t batch, bool reduces) { run_pass(window, batch, reduces, &totals); });
    parts_.spot_checks.after_passes(parts_.registry, parts_.topology.job());
    return totals;
  }

  /// Runs them a second time, for the gradient alone. Each leaves the buffers as the first time has left them.
  void repeat_passes(const Passes& window) {
    Snapshot buffers;
    buffers.take(parts_.registry.buffers().all);
    for_each_batch(window, [&](std::size_t batch, bool reduces) {
      const auto leave_no_trace = c10::make_scope_exit([&] { buffers.restore(parts_.registry.buffers().all); });
      run_pass(window, batch, reduces, nullptr);
    });
  }

  /// False if this rank's buffers have missed what another's have seen.
  bool has_run_every_pass() const { return has_run_ && !pass_groups_.misses_a_pass(); }

  /// Sends the last buckets with a trailer, to which `join` adds, and divides the gradient. Returns the sum of the
  /// counts. `non_finite` becomes true if it is on any rank.
  double reduce(bool& non_finite, c10::function_ref<void(Trailer&)> join, c10::function_ref<void()> meanwhile = {}) {
    const Phase phase("lockstep::waiting", parts_.timing.waiting);
    Trailer& trailer = parts_.gradients.trailer();
    if (group_.communicates()) {
      trailer.number(count_);
      trailer.flag(non_finite);
      reducer_.join(trailer);
      join(trailer);
    }
    if (sums_gradients_) {
      reducer_.finish(group_.communicates() ? &trailer : nullptr, meanwhile);
    } else {
      trailer.exchange(group_, label_);
    }
    // The buckets hold the sum over `unit_`, so a full window of mean losses is normalised already.
    if (count_ != unit_) parts_.gradients.scale(at::scalar_tensor(count_ > 0 ? unit_ / count_ : 0.0, at::kDouble));
    return count_;
  }

 private:
  /// Calls `pass(batch, whether a reduction ends with it)`, and finishes all reductions but the one for `reduce`.
  void for_each_batch(const Passes& window, c10::function_ref<void(std::size_t, bool)> pass) {
    has_run_ = window.count > 0;
    if (parts_.policies.has(Trait::cross_rank_loss)) {
      const Phase phase("lockstep::waiting", parts_.timing.waiting);
      pass_groups_ = {parts_.topology.sharing(), window.count, parts_.labels.of("counting the ranks' batches")};
    }
    // Every rank takes part in as many reductions, however few batches it has.
    const std::size_t capacity = parts_.policies.settings().batches;
    const std::size_t stride = reducer_.reduces_each_pass() ? 1 : capacity;
    parts_.spot_checks.watch_generator(parts_.weights.device(), [&] {
      for (std::size_t first = 0; first < capacity; first += stride) {
        const std::size_t end = std::min(first + stride, window.count);
        in_last_reduction_ = first + stride == capacity;
        count_in_reduction_ = 0;
        for (std::size_t batch = first; batch < end; ++batch) pass(batch, batch + 1 == end);
        if (first >= end) announce_count();
        if (in_last_reduction_ && sums_gradients_) break;
        const Phase phase("lockstep::waiting", parts_.timing.waiting);
        reducer_.finish();
      }
    });
    refuse_stray_gradients();
  }

  void run_pass(const Passes& window, std::size_t batch, bool reduces, LossTotals* totals) {
    parts_.weights.gather_during([&] {
      Pass pass(parts_, window, unit_, pass_groups_.of(batch));
      const double count = pass.forward(batch);
      count_ += count;
      count_in_reduction_ += count;
      if (totals) totals->add(pass.loss(), count);
      // Announcing may start a collective, which must not come between those of a joint pass.
      if (reduces && !pass_groups_.joint()) announce_count();
      pass.backward(reduces);
      if (reduces && pass_groups_.joint()) announce_count();
    });
  }

  void announce_count() { reducer_.announce(count_in_reduction_ / unit_, in_last_reduction_); }

  /// Only trainable parameters have a place in the buckets, and those are fixed for the step.
  void refuse_stray_gradients() const {
    for (const NamedTensor& parameter : parts_.registry.parameters()) {
      if (parameter.tensor.grad().defined())
        fail({"parameter ", parameter.name, " thawed inside the loss; change requires_grad between steps"});
    }
  }

  PassParts parts_;
  Reducer& reducer_;
  Communicator& group_;
  Label label_;
  bool sums_gradients_;  // Over the group, and does not leave that to a Codec.
  double unit_;
  PassGroups pass_groups_;
  bool has_run_ = false;
  double count_ = 0;  // This rank's, and after `reduce` the group's.
  double count_in_reduction_ = 0;
  bool in_last_reduction_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
