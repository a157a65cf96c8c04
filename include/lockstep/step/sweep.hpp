// A sweep: the window's passes, and the reduction of their gradients.
#pragma once

#include <c10/util/ScopeExit.h>

#include <cmath>

#include "lockstep/optim/equal_state.hpp"
#include "lockstep/step/pass.hpp"
#include "lockstep/step/pass_groups.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Leaves the sum of all totals' gradients over the sum of all counts in the buckets.
class Sweep : Immovable {
 public:
  /// A probe's gradient stays whole, and the loss and the buffers are its. The sweep after it gives only a gradient.
  Sweep(TrainerParts& parts, Communicator& group, bool probe)
      : parts_(parts),
        step_(parts.step),
        group_(group),
        probe_(probe),
        repeat_(step_.probed),
        codec_(probe ? nullptr : parts.policies.codec()),
        unit_(static_cast<double>(parts.policies.settings().batches) * group.size()),
        label_(parts.labels.of(probe ? "the first sweep's gradient reduction" : "the gradient reduction", !probe)),
        reducer_(parts.gradients.buckets(), route(), label_) {}

  void run() {
    parts_.gradients.begin_sweep(probe_);
    if (repeat_) parts_.buffers_after_probe.take(parts_.registry.buffers().all);
    const std::size_t batches = step_.passes.count;
    if (parts_.policies.has(Trait::cross_rank_loss)) {
      const Phase phase("lockstep::waiting", parts_.timing.waiting);
      pass_groups_ = {parts_.topology.sharing(), batches, parts_.labels.of("counting the ranks' batches")};
    }
    const bool each = !probe_ && parts_.gradients.buckets().options.accumulate;
    const std::size_t rounds = each ? parts_.policies.settings().batches : 1;
    for (std::size_t round = 0; round < rounds; ++round) {
      const std::size_t first = each ? std::min(round, batches) : 0;
      const std::size_t last = each ? std::min(round + 1, batches) : batches;
      last_round_ = round + 1 == rounds;
      round_count_ = 0;
      for (std::size_t batch = first; batch < last; ++batch) pass(batch, batch + 1 == last);
      if (first == last) reducer_.prepare_round(0, last_round_);
      if (last_round_) break;
      const Phase phase("lockstep::waiting", parts_.timing.waiting);
      reducer_.finish_round(nullptr);
    }
    refuse_stray_gradients();
    reduce();
    if (!probe_) report();
    for (GradientSlot& slot : parts_.gradients.buckets().slots) slot.used = slot.used && !(probe_ && count_ == 0);
    step_.probed = true;
  }

 private:
  /// A Codec does the summing itself, afterwards.
  Route route() const {
    if (codec_) return {.sharing = &parts_.job.alone()};
    const bool scatters = parts_.optimizers.shards().sharded() && !probe_;
    Communicator& replicas = parts_.topology.replicas();
    return {.sharing = &group_,
            .shards = scatters ? &parts_.topology.shards() : nullptr,
            .replicas = scatters && replicas.size() > 1 ? &replicas : nullptr,
            .into_shard = !probe_,
            .codec = parts_.policies.bucket_codec(),
            .codec_needs_count = parts_.policies.has(Trait::needs_count)};
  }

  void pass(std::size_t batch, bool reduces) {
    const auto repeat_leaves_no_trace = c10::make_scope_exit([&] {
      if (repeat_) parts_.buffers_after_probe.restore(parts_.registry.buffers().all);
    });
    Pass pass(parts_, reducer_, unit_, pass_groups_.of(batch));
    const double count = pass.forward(batch);
    count_ += count;
    round_count_ += count;
    if (!repeat_) step_.totals.add(pass.loss(), count);
    // Preparing may start a collective, which must not come between those of a joint pass.
    if (reduces && !pass_groups_.joint()) reducer_.prepare_round(round_count_ / unit_, last_round_);
    pass.backward(reduces);
    if (reduces && pass_groups_.joint()) reducer_.prepare_round(round_count_ / unit_, last_round_);
  }

  /// Only trainable parameters have a slot, and those are fixed for the step.
  void refuse_stray_gradients() const {
    for (const NamedTensor& parameter : parts_.registry.parameters()) {
      if (parameter.tensor.grad().defined())
        fail({"parameter ", parameter.name, " thawed inside the loss; change requires_grad between steps"});
    }
  }

  void reduce() {
    if (codec_) {
      reducer_.finish_round(nullptr);
      // A lossy code could hide a NaN.
      if (parts_.policies.has(Trait::skips_non_finite) && !std::isfinite(parts_.gradients.sum_of_squares(true).read()))
        step_.non_finite = true;
    }
    const Phase phase("lockstep::waiting", parts_.timing.waiting);
    if (group_.communicates()) {
      exchange();
    } else if (!codec_) {
      reducer_.finish_round(nullptr);
    }
    // The buckets hold the sum over `unit_`, so a full window of mean losses is normalised already.
    const at::Tensor factor =
        count_ == unit_ ? at::Tensor() : at::scalar_tensor(count_ > 0 ? unit_ / count_ : 0.0, at::kDouble);
    if (factor.defined()) parts_.gradients.scale(factor, /*whole=*/probe_ || codec_);
    if (codec_ && count_ > 0) run_codec();
  }

  /// Sends the last buckets with the trailer, and does what the trailer calls for.
  void exchange() {
    Trailer& trailer = parts_.trailer;
    trailer.start_writing();
    describe(trailer);
    if (codec_) {
      group_.all_reduce(trailer.cells(), label_);
    } else {
      reducer_.finish_round(&trailer);
    }
    trailer.start_reading();
    describe(trailer);

    if (late_) reducer_.reduce_late();
    if (probe_) return;
    parts_.buffer_sync.finish(parts_.registry.buffers(), group_, label_);
    if (group_.size() > 1) parts_.record->copied_buffers.note(parts_.registry.buffers().replicated);
    const at::Device device = parts_.layout.device();
    parts_.metrics.finish(step_.totals, device.is_cpu(), group_, device, label_);
    parts_.spot_checks.judge_sweep(group_, parts_.job);
    if (step_.state_replaced) refuse_unequal_state();
  }

  /// The trailer's format, for writing and for reading.
  void describe(Trailer& trailer) {
    late_ = reducer_.has_late();
    trailer.number(count_);
    trailer.flag(late_);
    trailer.flag(step_.non_finite);
    for (GradientSlot& slot : parts_.gradients.buckets().slots) trailer.flag(slot.used);
    if (probe_) return;

    trailer.flag(step_.state_replaced);
    for (unsigned bit = 1; bit < 1U << Runner::request_bits; bit <<= 1U) {
      bool raised = (step_.requests & bit) != 0;
      trailer.flag(raised);
      step_.requests |= raised ? bit : 0;
    }
    parts_.spot_checks.describe_sweep(trailer);
    parts_.buffer_sync.describe(trailer, parts_.registry.buffers(), group_,
                                step_.passes.count > 0 && !pass_groups_.misses_a_pass());
    parts_.metrics.describe(trailer, step_.totals, parts_.layout.device().is_cpu());
  }

  [[gnu::cold]] void refuse_unequal_state() const {
    Communicator& replicas = parts_.topology.replicas();
    for (ManagedOptimizer& optimizer : parts_.optimizers.all()) {
      if (!StateComparison(optimizer, parts_.registry, parts_.optimizers.shards(), replicas, replicas, label_)
               .differs())
        continue;
      fail({"the state of the optimizer ", optimizer.name(),
            " was loaded or erased between steps, and now differs between ranks; do that alike on all ranks"});
    }
  }

  void run_codec() {
    const PlainMath plain;
    if (step_.non_finite) return parts_.gradients.scale(at::scalar_tensor(NAN, at::kDouble), /*whole=*/true);
    const NamedTensors& parameters = parts_.registry.parameters();
    NamedTensors terms;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const GradientSlot* const slot = parts_.gradients.used_slot(i);
      if (slot) terms.push_back({parameters[i].name, parts_.gradients.buckets().whole(*slot)});
    }
    step_.codec_ran = true;
    codec_->reduce(codec_->policy, Step(parts_), terms);

    TransferQueue own_pieces;
    for (std::size_t i = 0, next = 0; i < parameters.size(); ++i) {
      const GradientSlot* const slot = parts_.gradients.used_slot(i);
      if (!slot) continue;
      const at::Tensor own = alias(terms[next++].tensor, slot->span.begin, slot->gradient.sizes());
      if (!own.is_alias_of(slot->gradient)) own_pieces.push(slot->gradient, own);
    }
    own_pieces.flush();
  }

  void report() const {
    step_.totals.report(step_.result, parts_.layout.result_options());
    step_.result.count = count_;
    step_.result.ranks = group_.size();
    step_.result.skipped = count_ == 0;
    if (count_ > 0) look_into_unused();
  }

  /// A parameter that falls out of use may have been replaced.
  void look_into_unused() const {
    bool any_used = false;
    bool newly_unused = false;
    for (GradientSlot& slot : parts_.gradients.buckets().slots) {
      any_used = any_used || slot.used;
      if (!slot.used && !std::exchange(slot.ever_unused, true)) newly_unused = true;
    }
    if (newly_unused) parts_.registry.refuse_newcomers();
    if (any_used) return;
    fail({"the loss of step ", parts_.clock.number(),
          " depends on no parameter that requires a gradient, so it would train nothing; look for a detach(), a "
          "NoGradGuard or another copy of the model. To pass over a batch, return a LossSum with a count of 0"});
  }

  TrainerParts& parts_;
  StepRecord& step_;
  Communicator& group_;
  bool probe_;
  bool repeat_;
  const PolicyHandle* codec_;
  double unit_;
  Label label_;
  Reducer reducer_;
  PassGroups pass_groups_;
  double count_ = 0;  // This rank's, and after `exchange` the group's.
  double round_count_ = 0;
  bool last_round_ = false;
  bool late_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
