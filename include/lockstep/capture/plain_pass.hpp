// A pass that is not a replay, for a trainer that captures.
#pragma once

#include "lockstep/capture/forward_start.hpp"
#include "lockstep/capture/recorded_pass.hpp"
#include "lockstep/compat/autograd_history.hpp"
#include "lockstep/step/pass.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// It runs where the recorder would record, and hands over its loss and its gradients as a `RecordedPass` does.
class PlainPass {
 public:
  struct Watched {
    LossSum loss;
    OperatorWatch::Summary operators;
  };

  PlainPass(const NamedTensors& parameters, at::Device device, GraphRecorder& recorder)
      : parameters_(parameters), device_(device), recorder_(recorder) {}

  LossSum forward(const Tensors& batch, LossOfTensors loss) {
    LossSum result;
    batch_ = batch;
    recorder_.run([&] { result = loss(batch); });
    total_ = result.total;
    return without_history(std::move(result));
  }

  /// The same, and `start` hears of each operator.
  [[gnu::cold]] Watched watched_forward(const Tensors& batch, LossOfTensors loss, ForwardStart& start) {
    // A compiled model's kernels may reach the GPU's generator without an operator.
    if (!device_.is_cpu()) start.before_draw(default_generator(device_));
    Watched watched;
    watched.operators = OperatorWatch::run(start, [&] { watched.loss = forward(batch, loss); });
    return watched;
  }

  /// Between forward and backward.
  History history() const { return total_.requires_grad() ? history_of(total_) : History(); }

  Tensors backward(double seed) {
    Tensors gradients;
    recorder_.run([&] {
      if (total_.requires_grad()) seeded_backward(total_, seed);
      gradients = take_gradients(parameters_);
    });
    total_.reset();
    batch_.clear();
    return gradients;
  }

 private:
  const NamedTensors& parameters_;
  at::Device device_;
  GraphRecorder& recorder_;
  at::Tensor total_;  // With its history.
  Tensors batch_;     // Its memory is the caller's stream's, which could reuse it before the recorder's has read it.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
