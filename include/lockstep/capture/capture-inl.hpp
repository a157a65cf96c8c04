// Decides for each pass whether it runs plainly, is recorded, or is replayed.
#pragma once

#include <c10/core/InferenceMode.h>

#include "lockstep/capture/graph_cache.hpp"
#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A plain pass gets the same copies of its batch as a replay, and hands over its gradients in the same way. So results
/// do not depend on which passes are replays, and a resumed run, which warms up anew, equals an unbroken one.
class CapturedPasses : Immovable {
 public:
  CapturedPasses(Job& job, const PolicySet& policies, Registry& registry, const Weights& weights, Collector& collector)
      : job_(job),
        registry_(registry),
        weights_(weights),
        collector_(collector),
        cache_(registry, policies.settings()) {}

  /// It borrows the window for this step.
  bool begin_step(const BatchAccess& window) {
    access_ = &window;
    if (steps_++ == 0 || cache_.device() != weights_.device()) move_to(weights_.device());
    // A hook would keep an autograd node of the default stream alive, which spoils a recording.
    collector_.use_hooks(cache_.recorder() == nullptr);
    return cache_.recorder() != nullptr;
  }

  LossSum forward(std::size_t index, PassCapture::ForwardGuards guards) {
    const auto loss = [&](const Tensors& tensors) { return guards([&] { return access_->forward(index, tensors); }); };
    const BatchContents batch = access_->contents(index);
    cache_.drop_stale_graphs(access_->loss);
    const bool recordable = cache_.can_record(batch.tensors);
    shape_ = recordable ? cache_.find(batch) : nullptr;
    if (warming_up() && ++shape_->sightings > cache_.recorder()->warm_up_runs()) {
      cache_.record(*shape_, batch.tensors, loss, steps_);
      if (cache_.drop_stale_graphs(access_->loss))
        fail({"the loss, a mode or a model's tensor was replaced while Capture recorded a pass"});
    }
    if (replaying()) {
      passes_without_replay_ = 0;
      return shape_->recorded->forward(batch.tensors, loss, steps_, [&] { return access_->keep(index); });
    }

    if (++passes_without_replay_ == patience) warn_of_no_replays();
    const Tensors tensors = recordable ? batch_on(cache_.device(), batch.tensors) : batch.tensors;
    plain_.emplace(registry_.parameters(), cache_.device(), *cache_.recorder());
    return warming_up() ? warm_up_forward(tensors, loss) : plain_->forward(tensors, loss);
  }

  Tensors backward(double seed) {
    if (replaying()) return shape_->recorded->backward(seed);
    return warming_up() ? warm_up_backward(seed) : plain_->backward(seed);
  }

  /// Throws if passes that were replayed may have differed from plain ones. It is called between steps.
  [[gnu::cold]] void confirm() {
    const c10::InferenceMode tracked(false);
    const FrozenGuard frozen(registry_);
    const FlagGuard in_loss(job_.in_loss);
    cache_.confirm();
  }

 private:
  static constexpr std::int64_t patience = 200;

  bool warming_up() const { return shape_ != nullptr && !shape_->recorded; }
  bool replaying() const { return shape_ != nullptr && shape_->recorded; }

  [[gnu::cold]] void move_to(at::Device device) {
    cache_.move_to(device);
    if (!cache_.recorder() && !device.is_cpu() && job_.rank() == 0)
      warn({"Capture does nothing on ", device.str(), ": it needs a GPU of NVIDIA's, and a build with NCCL"});
  }

  /// A warm-up is a plain pass that is searched for what a graph could not repeat.
  [[gnu::cold]] LossSum warm_up_forward(const Tensors& batch, LossOfTensors loss) {
    const at::Device device = cache_.device();
    ForwardStart start;
    const auto [result, operators] = plain_->watched_forward(batch, loss, start);
    if (operators.cudnn_dropout) cache_.obstacle = "the loss uses dropout inside one of cuDNN's RNNs";
    if (!device.is_cpu() && start.has_drawn_on(at::kCPU)) cache_.obstacle = "the loss draws random numbers on the CPU";
    // A graph counts random numbers from its own start, so backward's cannot go back to those of forward's.
    if (plain_->history().recomputes && start.has_drawn_on(device.type()))
      cache_.obstacle = "the loss both recomputes activations and draws random numbers";
    return result;
  }

  [[gnu::cold]] Tensors warm_up_backward(double seed) {
    const Tensors leaves = plain_->history().leaves;
    Tensors gradients = plain_->backward(seed);
    // A graph would add to the `.grad` that another's leaf has now, even once its owner has freed that.
    for (const at::Tensor& leaf : leaves) {
      if (leaf.use_count() > 1 && !registry_.index_of(leaf))
        cache_.obstacle = "the loss gives a gradient to a tensor that is not the trainer's; detach or freeze that";
    }
    return gradients;
  }

  [[gnu::cold]] void warn_of_no_replays() {
    if (std::exchange(warned_, true) || job_.rank() != 0) return;
    warn({"Capture has replayed none of the last ", patience, " passes, because ",
          cache_.obstacle != nullptr
              ? cache_.obstacle
              : "the batch's shape, the loss, a mode or a buffer's address keeps changing, or the batch "
                "is sparse or needs a gradient, or the models are on several devices"});
  }

  Job& job_;
  Registry& registry_;
  const Weights& weights_;
  Collector& collector_;
  GraphCache cache_;
  const BatchAccess* access_ = nullptr;
  std::int64_t steps_ = 0;
  std::int64_t passes_without_replay_ = 0;
  bool warned_ = false;

  // From a forward to its backward.
  BatchShape* shape_ = nullptr;
  std::optional<PlainPass> plain_;
};

LOCKSTEP_INLINE StepResult Runner::step(Passes passes, const FitExtras& extras, const BatchAccess& access) {
  enter("trainer.step()");
  TrainerParts& parts = *parts_;
  if (!capture_) {
    capture_ = new_shared<CapturedPasses>(parts.job, parts.policies, parts.registry, parts.weights,
                                          parts.gradients.collector());
    parts.confirm_replays = [this] { capture_->confirm(); };
  }
  const auto begin_step = [&] { return capture_->begin_step(access); };
  const auto forward = [&](std::size_t batch, PassCapture::ForwardGuards guards) {
    return capture_->forward(batch, guards);
  };
  const auto backward = [&](double seed) { return capture_->backward(seed); };
  const PassCapture capture{begin_step, forward, backward};
  passes.capture = &capture;
  return step(passes, extras);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
