// A sweep: the window's passes, and the reduction of their gradients.
#pragma once

#include <c10/util/ScopeExit.h>

#include <cmath>
#include <functional>
#include <span>

#include "lockstep/engine/engine.hpp"
#include "lockstep/engine/reducer.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The buckets hold the sum of the totals' gradients over this. A full window of mean losses is then already
/// normalised.
inline double gradient_unit(const Engine& engine, const Communicator& group) {
  return static_cast<double>(engine.settings.batches) * group.size();
}

class Sweep : Immovable {
 public:
  /// `op` is `probe`, `sweep` or `sweep_each`.
  Sweep(Engine& engine, Op op, Communicator& group)
      : engine_(engine),
        step_(engine.step),
        buckets_(*engine.buckets),
        group_(group),
        probe_(op == Op::probe),
        each_(op == Op::sweep_each),
        repeat_(step_.probed),
        releases_(each_ && engine.shares.sharded()),
        unit_(gradient_unit(engine, group)),
        label_(engine.label(probe_ ? "the first sweep's gradient reduction" : "the gradient reduction", !probe_)),
        reducer_(buckets_, *engine.collector, group, label_,
                 {.scatter = engine.shares.sharded() && !probe_, .into_share = !probe_, .wire = engine.settings.wire}) {
  }

  void run() {
    const std::size_t batches = step_.passes.count;
    const std::size_t rounds = each_ ? engine_.settings.batches : 1;
    if (repeat_) engine_.sweep_buffers.take(engine_.registry.all_buffers());
    for (std::size_t round = 0; round < rounds; ++round) {
      const std::size_t first = each_ ? std::min(round, batches) : 0;
      const std::size_t last = each_ ? std::min(round + 1, batches) : batches;
      round_count_ = 0;
      for (std::size_t batch = first; batch < last; ++batch) pass(batch, batch + 1 == last);
      if (first == last) prepare_round();
      if (round + 1 < rounds) finish_round(nullptr);
    }
    conclude();
  }

 private:
  /// A forward and its backward, under one set of guards. There is no other way to either.
  void pass(std::size_t batch, bool reduces) {
    const FrozenGuard frozen(engine_.registry);
    const FlagGuard in_loss(engine_.job.in_loss);
    const auto second_sweep_leaves_no_trace = c10::make_scope_exit([&] {
      if (repeat_) engine_.sweep_buffers.restore(engine_.registry.all_buffers());
    });

    const LossSum loss = forward(batch);
    const double count = count_of(loss);
    count_ += count;
    round_count_ += count;
    if (!repeat_) step_.scores.add(loss, count);
    reduces ? prepare_round() : buckets_.acquire();

    const Phase phase("lockstep::backward", engine_.timing.backward);
    engine_.collector->gather(1 / unit_);  // From any backward that the loss ran itself.
    if (!loss.total.requires_grad()) return;
    // Seeded like a mean, a large total does not overflow 16-bit paths. A power of two changes no digit.
    const double seed = engine_.settings.loss_scale * (count > 1 ? std::exp2(-std::ceil(std::log2(count))) : 1);
    const bool overlap = reduces && group_.overlaps(engine_.results.device());
    engine_.collector->backward(loss.total, seed, 1 / (seed * unit_), overlap ? &send_ : nullptr);
  }

  LossSum forward(std::size_t batch) {
    const Phase phase("lockstep::forward", engine_.timing.forward);
    const at::AutoGradMode grad_mode(true);
    const AutocastGuard autocast(engine_.settings.autocast, engine_.results.device().type());
    return step_.passes.forward(batch);
  }

  void prepare_round() {
    buckets_.acquire();
    reducer_.announce(round_count_ / unit_);
  }

  void finish_round(Tally* tally) {
    const Phase phase("lockstep::waiting", engine_.timing.waiting);
    reducer_.finish_round(tally);
    if (releases_) buckets_.release();
  }

  void conclude() {
    refuse_stray_gradients();
    step_.sharing = &group_;
    step_.probing = probe_;
    step_.probed = step_.probed || probe_;
    step_.count = count_;
    if (group_.communicates()) {
      put_tally();
      finish_round(&engine_.tally);
      const Phase phase("lockstep::waiting", engine_.timing.waiting);
      take_tally();
    } else {
      finish_round(nullptr);
    }
    if (probe_) return;
    step_.scores.report(step_.result, engine_.results);
    step_.result.count = step_.count;
    step_.result.ranks = group_.size();
    step_.result.skipped = step_.count == 0;
    if (step_.count > 0) look_into_unused();
  }

  /// A parameter that falls out of use may have been replaced.
  void look_into_unused() {
    bool any_used = false;
    bool newly_missed = false;
    for (Place& place : buckets_.places) {
      any_used = any_used || place.used;
      if (!place.used && !std::exchange(place.missed, true)) newly_missed = true;
    }
    if (!newly_missed) return;
    engine_.registry.refuse_newcomers();
    if (!any_used) warn({"the loss depends on none of the trainer's parameters, so this step trains nothing"});
  }

  /// Only trainable parameters have a place, and those are fixed for the step.
  void refuse_stray_gradients() const {
    for (const NamedTensor& parameter : engine_.registry.parameters()) {
      if (parameter.tensor.grad().defined())
        fail({"parameter ", parameter.name, " thawed inside the loss; change requires_grad between steps"});
    }
  }

  void put_tally() {
    Tally& tally = engine_.tally;
    tally.clear();
    tally.put_number(count_);
    tally.put_flag(step_.tainted);
    for (unsigned bit = 0; bit < Runner::request_bits; ++bit) tally.put_flag((step_.requests >> bit & 1U) != 0);
    tally.put_flag(reducer_.has_late());
    for (const Place& place : buckets_.places) tally.put_flag(place.used);
    if (probe_) return;

    const NamedTensors& buffers = engine_.registry.all_buffers();
    for (int rank = 0; !buffers.empty() && rank < group_.size(); ++rank) {
      tally.put_flag(rank == group_.rank() && step_.passes.count > 0);
    }
    // Rank 0 has nearly always run a batch, so its buffers go along, which saves a collective.
    if (buffers_ride(buffers)) {
      for (const NamedTensor& buffer : buffers) tally.put_bytes(memory_of(buffer.tensor), group_.rank() != 0);
    }
    step_.scores.put(tally, engine_.metric_names, engine_.results.device().is_cpu());
  }

  void take_tally() {
    Tally& tally = engine_.tally;
    step_.count = tally.take_number();
    step_.tainted = tally.take_flag();
    for (unsigned bit = 0; bit < Runner::request_bits; ++bit) step_.requests |= tally.take_flag() ? 1U << bit : 0;
    if (tally.take_flag()) reducer_.reduce_late();
    for (Place& place : buckets_.places) place.used = tally.take_flag();
    if (probe_) return;

    const NamedTensors& buffers = engine_.registry.all_buffers();
    int root = -1;
    for (int rank = 0; !buffers.empty() && rank < group_.size(); ++rank) {
      if (tally.take_flag() && root < 0) root = rank;
    }
    const bool rode = buffers_ride(buffers);
    for (std::size_t i = 0; rode && i < buffers.size(); ++i) {
      root <= 0 ? tally.take_bytes(memory_of(buffers[i].tensor)) : tally.skip_bytes(buffers[i].tensor.nbytes());
    }
    if (!rode || root > 0) broadcast_tensors(group_, buffers, std::max(root, 0), label_);
    const at::Device device = engine_.results.device();
    step_.scores.take(tally, engine_.metric_names, device.is_cpu(), group_, device, label_);
  }

  static bool buffers_ride(const NamedTensors& buffers) {
    std::size_t bytes = 0;
    for (const NamedTensor& buffer : buffers) {
      if (!buffer.tensor.is_cpu() || buffer.tensor.layout() != at::kStrided || !buffer.tensor.is_contiguous())
        return false;
      bytes += buffer.tensor.nbytes() + 1;
    }
    return bytes <= riding_buffer_bytes;
  }

  static std::span<char> memory_of(const at::Tensor& tensor) {
    return {static_cast<char*>(tensor.mutable_data_ptr()), tensor.nbytes()};
  }

  Engine& engine_;
  StepState& step_;
  Buckets& buckets_;
  Communicator& group_;
  bool probe_;
  bool each_;
  bool repeat_;    // SAM's second sweep, which gives only a gradient.
  bool releases_;  // No whole gradient is kept between batches.
  double unit_;
  Label label_;
  Reducer reducer_;
  std::function<void()> send_ = [this] { reducer_.send_next(); };
  double count_ = 0;
  double round_count_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
