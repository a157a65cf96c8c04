// Moves each gradient from autograd into its bucket, as soon as it exists.
#pragma once

#include <mutex>
#include <vector>

#include "lockstep/compat/gradient_hook.hpp"
#include "lockstep/gradients/copies.hpp"
#include "lockstep/gradients/reducer.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Empties `.grad`, which is defined, and returns it as a strided tensor. A sparse one has a row for each lookup, and
/// is widened before they are added up: in bf16, a sum of equal rows stops growing at 256.
inline at::Tensor take_gradient(const at::Tensor& weight) {
  at::Tensor gradient = std::exchange(weight.mutable_grad(), at::Tensor());
  if (gradient.layout() == at::kStrided) return gradient;
  return gradient.to(widened(gradient.scalar_type())).to_dense();
}

/// The gradient, or a copy, that is dense and may be changed in place. Autograd's own tensor is nobody else's. One that
/// the loss put there may be.
inline at::Tensor owned(const at::Tensor& gradient) {
  const bool ours = gradient.use_count() == 1 && gradient.storage().use_count() == 1;
  const bool dense = gradient.is_non_overlapping_and_dense() && !gradient.is_neg() && !gradient._is_zerotensor();
  return ours && dense ? gradient : gradient.clone();
}

/// Taking a gradient at once frees its memory for the next one, and lets a full bucket leave during backward. Results
/// never depend on the hooks: `gather` takes whatever they missed.
class Collector final : GradientHook::Listener, Immovable {
 public:
  Collector(Buckets& buckets, Reducer& reducer) : buckets_(buckets), reducer_(reducer) {}

  /// Call it before the buckets are replaced.
  void detach() { hooks_.clear(); }

  void use_hooks(bool use) {
    uses_hooks_ = use;
    if (!use) detach();
  }

  /// Hooks the parameters that have no hook, or have lost it in a move.
  void attach() {
    if (buckets_.options.direct || !uses_hooks_) return;
    hooks_.resize(buckets_.slots.size());
    for (std::size_t i = 0; i < hooks_.size(); ++i) {
      const at::Tensor& weight = buckets_.slots[i].weight;
      if (!hooks_[i].listens_to(weight)) hooks_[i] = GradientHook(weight, *this, i);
    }
  }

  /// Runs `run_backward`, and adds `factor` times the gradients to the buckets. With `send_early`, each bucket but the
  /// last leaves, in order, once it has a gradient for every slot.
  void collect(double factor, bool send_early, c10::function_ref<void()> run_backward) {
    for (GradientSlot& slot : buckets_.slots) slot.arrived = false;
    for (Bucket& bucket : buckets_.buckets) bucket.waiting = bucket.last - bucket.first;
    queue_ = {};
    factor_ = factor;
    send_early_ = send_early && !buckets_.options.direct;
    {
      const FlagGuard listening(listening_);
      run_backward();
    }
    flush();
    gather(factor);
  }

  /// The same for `owned` gradients that exist already, by parameter. An unused one's is undefined.
  void collect_given(double factor, bool send_early, Tensors gradients) {
    collect(factor, send_early, [&] {
      for (GradientSlot& slot : buckets_.slots) {
        if (!gradients[slot.parameter].defined()) continue;
        place(slot, std::move(gradients[slot.parameter]));
        send_full_buckets(slot);
      }
    });
  }

  /// Adds `factor` times whatever is in `.grad`.
  void gather(double factor) {
    factor_ = factor;
    send_early_ = false;
    for (GradientSlot& slot : buckets_.slots) take(slot);
    flush();
  }

 private:
  void on_gradient(std::size_t index) override {
    if (!listening_) return;
    const std::scoped_lock lock(mutex_);  // Each GPU has an autograd thread of its own.
    GradientSlot& slot = buckets_.slots[index];
    const bool again = std::exchange(slot.arrived, true);  // Nested backward can reach a parameter twice.
    if (again) flush();
    take(slot);
    if (!again) send_full_buckets(slot);
  }

  void send_full_buckets(const GradientSlot& arrived) {
    if (!send_early_) return;
    --buckets_.buckets[arrived.bucket].waiting;
    while (reducer_.sent() + 1 < buckets_.buckets.size() && buckets_.buckets[reducer_.sent()].waiting == 0) {
      flush();
      reducer_.send_next();
    }
  }

  void take(GradientSlot& slot) {
    if (!slot.weight.grad().defined()) return;
    const PlainMath plain;
    const bool adopts = buckets_.options.direct && !slot.filled;
    place(slot, adopts ? owned(take_gradient(slot.weight)) : take_gradient(slot.weight));
  }

  void place(GradientSlot& slot, at::Tensor gradient) {
    const PlainMath plain;
    slot.used = true;
    if (buckets_.options.direct) return adopt(slot, gradient);
    if (slot.bucket < reducer_.sent()) return keep_late(slot, gradient);

    if (!buckets_.buckets[slot.bucket].started) {
      flush();
      reducer_.open(slot, send_early_);
    }
    if (!slot.views.empty() && slot.views[0].view.sizes() != gradient.sizes()) gradient = gradient.contiguous();
    for (const ShardView& piece : slot.views) queue_.push(piece.view, piece.of(gradient), factor_, slot.filled);
    slot.filled = true;
    if (std::cmp_greater(queue_.waiting_bytes(), buckets_.options.transient_bytes / 2)) flush();
  }

  void adopt(GradientSlot& slot, const at::Tensor& gradient) {
    if (std::exchange(slot.filled, true)) return queue_.push(slot.gradient, gradient, factor_, /*add=*/true);
    slot.gradient = alias(gradient, 0, gradient.sizes(), gradient.strides());
    if (factor_ != 1) unscaled_.push_back(slot.gradient);
  }

  void keep_late(GradientSlot& slot, const at::Tensor& gradient) const {
    const bool add = slot.late.defined();
    if (!add) slot.late = at::empty(gradient.sizes(), slot.gradient.options());
    deposit(slot.late, gradient, factor_, add);
  }

  void flush() {
    const PlainMath plain;
    queue_.flush();
    if (!unscaled_.empty()) at::_foreach_mul_(std::exchange(unscaled_, {}), factor_);
  }

  Buckets& buckets_;
  Reducer& reducer_;
  std::vector<GradientHook> hooks_;  // By slot.
  std::mutex mutex_;
  DepositQueue queue_;
  Tensors unscaled_;
  double factor_ = 1;
  bool uses_hooks_ = true;
  bool listening_ = false;
  bool send_early_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
