// The pass for one shape of batch, as two graphs. Between them the host reads the count, which sets backward's seed.
#pragma once

#include <memory>
#include <utility>

#include "lockstep/compat/custom_node.hpp"
#include "lockstep/compat/device_graph.hpp"
#include "lockstep/extend/loss.hpp"
#include "lockstep/gradients/collector.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The loss of the batch at hand, with these tensors in place of its own.
using LossOfTensors = c10::function_ref<LossSum(const Tensors&)>;

inline void copy_batch(const Tensors& to, const Tensors& from) {
  CopyList copies;
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (to[i].defined()) copies.add(to[i], from[i]);
  }
  copies.flush();
}

inline Tensors batch_on(at::Device device, const Tensors& batch) {
  Tensors copies;
  for (const at::Tensor& tensor : batch)
    copies.push_back(tensor.defined() ? at::empty_like(tensor, tensor.options().device(device)) : tensor);
  copy_batch(copies, batch);
  return copies;
}

inline LossSum without_history(LossSum loss) {
  const auto cut = [](at::Tensor& tensor) {
    if (tensor.defined()) tensor = without_history(tensor);
  };
  cut(loss.total);
  cut(loss.count.tensor);
  for (Metric& metric : loss.metrics) {
    cut(metric.total.tensor);
    cut(metric.count.tensor);
  }
  return loss;
}

/// Empties each trainable parameter's `.grad` into a list by parameter. The tensors are dense, and nobody else's.
inline Tensors take_gradients(const NamedTensors& parameters) {
  const PlainMath plain;
  Tensors gradients;
  for (const NamedTensor& each : parameters)
    gradients.push_back(each.tensor.grad().defined() ? owned(take_gradient(each.tensor)) : at::Tensor());
  return gradients;
}

/// Nothing of the trainer's is in the graphs: the seed is a tensor, and the gradients go to the buckets afterwards.
class RecordedPass : Immovable {
 public:
  /// `state` is all of the models' tensors. A `neighbour` is another pass of the same recorder, if there is one.
  [[gnu::cold]] RecordedPass(const NamedTensors& parameters, at::Device device, GraphRecorder& recorder,
                             const RecordedPass* neighbour, const NamedTensors& state, const Tensors& batch,
                             LossOfTensors loss)
      : parameters_(parameters), device_(device), inputs_(batch_on(device, batch)) {
    std::vector<std::int64_t> write_counts;
    for (const NamedTensor& each : state) write_counts.push_back(write_count(each.tensor));
    with_context(
        {"Capture cannot record this pass. A loss must not read a GPU value on the host, as item() and indexing by "
         "a mask do, nor copy a tensor from the host. The cause"},
        [&] { record(recorder, neighbour != nullptr ? neighbour->forward_.get() : nullptr, loss); });
    for (std::size_t i = 0; i < state.size(); ++i) {
      if (write_count(state[i].tensor) != write_counts[i]) written_.push_back(state[i]);
    }
  }

  /// The models' tensors that autograd has seen the pass change.
  const NamedTensors& written() const { return written_; }
  /// A copy of the last forward's batch, as it was given.
  Tensors last_batch() const { return batch_on(device_, changes_batch_ ? spare_inputs_ : inputs_); }

  const LossSum& forward(const Tensors& batch) {
    copy_batch(inputs_, batch);
    if (changes_batch_) copy_batch(spare_inputs_, inputs_);
    forward_->replay();
    // On a GPU, that is how a buffer is known to have changed.
    for (const NamedTensor& each : written_) mark_changed(each.tensor);
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (forward_gradients_[i].defined()) parameters_[i].tensor.mutable_grad() = forward_gradients_[i];
    }
    return loss_;
  }

  const Tensors& backward(double seed) {
    if (!backward_) return gradients_;
    // Filling would refuse a number that overflows 16 bits, where a loss scaler expects infinity.
    if (std::exchange(seed_value_, seed) != seed) seed_.fill_(1).mul_(seed);
    backward_->replay();
    return gradients_;
  }

 private:
  static std::int64_t changes_in(const Tensors& batch) {
    std::int64_t sum = 0;
    for (const at::Tensor& tensor : batch) sum += tensor.defined() ? write_count(tensor) : 0;
    return sum;
  }

  [[gnu::cold]] void record(GraphRecorder& recorder, DeviceGraph* neighbour, LossOfTensors loss) {
    // The loss may reshape its batch in place, or ask for its gradient.
    Tensors given;
    for (const at::Tensor& input : inputs_)
      given.push_back(input.defined() ? alias(input, 0, input.sizes(), input.strides()) : input);
    const std::int64_t changes_before = changes_in(given);

    LossSum result;
    const auto forward = [&] {
      result = loss(given);
      forward_gradients_ = take_gradients(parameters_);
    };
    forward_ = recorder.record(forward, neighbour);
    changes_batch_ = changes_in(given) != changes_before;
    if (changes_batch_) spare_inputs_ = batch_on(device_, inputs_);
    loss_ = without_history(result);
    gradients_.resize(forward_gradients_.size());
    if (!result.total.defined() || !result.total.requires_grad()) return;

    seed_ = at::ones_like(loss_.total);
    const auto backward = [&] {
      result.total.backward(seed_);
      gradients_ = take_gradients(parameters_);
    };
    backward_ = recorder.record(backward, forward_.get());
  }

  const NamedTensors& parameters_;
  at::Device device_;

  // What the graphs read.
  Tensors inputs_;
  at::Tensor seed_;
  double seed_value_ = 1;

  std::shared_ptr<DeviceGraph> forward_;
  std::shared_ptr<DeviceGraph> backward_;  // Null if the total needs no gradient.

  // What they write.
  LossSum loss_;
  Tensors forward_gradients_;  // From any backward that the loss runs itself.
  Tensors gradients_;
  NamedTensors written_;

  bool changes_batch_ = false;
  Tensors spare_inputs_;  // What the inputs were, if the loss changes them in place.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
