// Gives cuDNN's RNN operator a kernel on the CPU. As in cuDNN, its dropout has a state that is in no generator.
#pragma once

#include <torch/library.h>

#include "support.hpp"

class StandInForCudnn {
 public:
  StandInForCudnn() { library_.impl("_cudnn_rnn", torch::CppFunction::makeFromBoxedFunction<&kernel>()); }

  /// With dropout, each call multiplies by another number.
  static Tensor rnn(const Tensor& x, double dropout) {
    return std::get<0>(at::_cudnn_rnn(x, {}, 0, {}, x, {}, 0, 1, 0, 2, false, dropout, true, false, {}, {}));
  }

 private:
  static void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    static int state = 1;
    const std::vector<c10::IValue> arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    const int factor = arguments[11].toDouble() > 0 ? ++state : 1;
    for (int i = 0; i < 5; ++i) stack->emplace_back(arguments[0].toTensor() * factor);
  }

  torch::Library library_{torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__};
};
