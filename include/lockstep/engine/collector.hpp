// Moves each gradient from autograd into its bucket, as soon as it exists.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "lockstep/engine/buckets.hpp"
#include "lockstep/engine/copies.hpp"
#include "lockstep/engine/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Taking a gradient at once frees its memory for the next one, and lets a full bucket leave during backward. Results
/// never depend on the hooks: `gather` takes whatever they missed.
class Collector : Immovable {
 public:
  [[gnu::cold]] explicit Collector(Buckets& buckets) : buckets_(buckets) {
    for (Place& place : buckets.places) {
      auto node = torch::autograd::impl::grad_accumulator(place.weight);
      if (!node) fail({"a parameter is computed from other tensors; register a leaf tensor instead"});
      const std::uintptr_t key = node->add_post_hook(std::make_unique<Hook>(*this, place));
      hooks_.emplace_back(std::move(node), key);
    }
  }

  ~Collector() {
    for (const auto& [node, key] : hooks_) node->del_post_hook(key);
  }

  /// How many buckets have left in this round.
  std::size_t sent = 0;

  /// Runs `total`'s backward, and adds `factor` times its gradients to the buckets. If `send` is given, it is called
  /// for each bucket but the last, in order, once that has a gradient for every place.
  void backward(const at::Tensor& total, double seed, double factor, const std::function<void()>* send) {
    for (Place& place : buckets_.places) place.fired = false;
    for (Bucket& bucket : buckets_.buckets) bucket.waiting = bucket.last - bucket.first;
    factor_ = factor;
    send_ = send;
    {
      const FlagGuard armed(armed_);
      total.backward(seed == 1 ? at::Tensor() : at::ones_like(total).mul_(seed));
    }
    gather(factor);
  }

  void gather(double factor) {
    for (Place& place : buckets_.places) take(place, factor);
  }

 private:
  struct Hook final : torch::autograd::FunctionPostHook {
    Hook(Collector& owner, Place& place) : owner(owner), place(place) {}
    torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                              const torch::autograd::variable_list&) override {
      if (owner.armed_) owner.on_gradient(place);
      return outputs;
    }
    Collector& owner;
    Place& place;
  };

  void on_gradient(Place& place) {
    const std::scoped_lock lock(mutex_);  // Each GPU has an autograd thread of its own.
    take(place, factor_);
    if (!send_ || std::exchange(place.fired, true)) return;
    --buckets_.buckets[place.bucket].waiting;
    while (sent + 1 < buckets_.buckets.size() && buckets_.buckets[sent].waiting == 0) (*send_)();
  }

  void take(Place& place, double factor) {
    if (!place.weight.grad().defined()) return;
    const PlainMath plain;
    at::Tensor gradient = std::exchange(place.weight.mutable_grad(), at::Tensor());
    if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
    place.used = true;
    if (place.bucket < sent) {
      // Nested backward can reach a parameter twice.
      const bool add = place.late.defined();
      if (!add) place.late = at::empty(gradient.sizes(), place.gradient.options());
      deposit(place.late, gradient, factor, add);
      return;
    }
    if (!place.runs.empty() && place.runs[0].view.sizes() != gradient.sizes()) gradient = gradient.contiguous();
    for (const Run& run : place.runs) {
      deposit(run.view, run.view.sizes() == gradient.sizes() ? gradient : run.of(gradient), factor, place.filled);
    }
    place.filled = true;
  }

  using Node = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

  Buckets& buckets_;
  std::vector<std::pair<Node, std::uintptr_t>> hooks_;
  std::mutex mutex_;
  bool armed_ = false;
  double factor_ = 1;
  const std::function<void()>* send_ = nullptr;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
