// Runs with and without Capture, for the CPU's double and for a GPU's graphs.
#pragma once

#include "output.hpp"

namespace capture_tests {

/// Batch norm, dropout and a layer that is never used.
struct NetImpl : nn::Module {
  nn::Sequential body = register_module("body", mlp(torch::kFloat32, /*batch_norm=*/true));
  nn::Linear unused = register_module("unused", nn::Linear(2, 2));
};
TORCH_MODULE(Net);

template <class... Policies>
struct Run {
  explicit Run(at::Device device, auto... settings)
      : device(device), trainer(world(), moved(net, device), optimizer, settings...) {
    ls::seed(world(), 3);
  }

  static Net moved(Net net, at::Device device) { return net->to(device), net; }

  /// The count is a tensor that changes, and with it backward's seed. The metric's count is a number.
  static ls::LossSum loss(Net& net, const Batch& b) {
    const Tensor errors = torch::dropout(net->body->forward(b.x), 0.2, true).to(torch::kFloat32) - b.y;
    const Tensor counted = b.y > -0.3;
    return {(errors.square() * counted).sum(), counted.sum(), {{"error", errors.abs().sum(), b.x.size(0)}}};
  }

  /// All that these steps report, and then the weights and buffers. There are two shapes, and some windows are short.
  Tensor train(int steps) {
    std::vector<Tensor> seen;
    for (int i = 0; i < steps; ++i) {
      const std::int64_t step = trainer.steps();
      ls::Window<Batch> window;
      for (int k = (step + rank()) % 5 == 4 ? 1 : 0; k < trainer.template policy<Accumulate>().batches; ++k) {
        const Batch b = batch_of(rank(), 2 * step + k, torch::kFloat32, 4 + (step % 3 == 2 ? 1 : 0));
        window.push_back({b.x.contiguous().to(device), b.y.contiguous().to(device)});
      }
      const ls::StepResult result = trainer.step(window, loss);
      seen.push_back(torch::tensor(result.count));
      if (result.count > 0) seen.insert(seen.end(), {result.loss, result.metrics.at("error")});
    }
    return flat({flat(seen), weights_of(net), flat(net->buffers()), torch::rand({1}, device)});
  }

  using Accumulate = ls::Accumulate<ls::dynamic>;
  at::Device device;
  Net net;
  torch::optim::SGD optimizer{net->parameters(), torch::optim::SGDOptions(0.02).momentum(0.9).weight_decay(0.1)};
  ls::Trainer<Net, Accumulate, Policies...> trainer;
};

template <class... Policies>
void compare(at::Device device, double tolerance, int batches, auto... settings) {
  const ls::Accumulate<ls::dynamic> window{batches};
  const Tensor expected = Run<Policies...>(device, window, settings...).train(16);
  CHECK(distance(Run<ls::Capture, Policies...>(device, window, settings...).train(16), expected) <= tolerance);
}

inline void compare_mixes(at::Device device, double tolerance) {
  using Half = ls::Autocast<torch::kFloat16>;
  for (const int batches : {1, 3}) {
    compare<>(device, tolerance, batches);
    compare<ls::Sharded, ls::SyncEveryBatch, ls::SAM, ls::ClipNorm>(device, tolerance, batches, ls::ClipNorm{0.5});
  }
  // The scale grows until it overflows.
  compare<Half, ls::LocalSGD<3>>(device, 100 * tolerance, 2, Half{.initial_scale = 4096, .growth_interval = 2});
}

inline void compare_resumed(at::Device device, double tolerance) {
  const SharedFolder folder;
  const ls::Accumulate<ls::dynamic> window{3};
  Run<ls::Capture> unbroken(device, window);
  unbroken.train(5);
  unbroken.trainer.save(folder.path);
  const Tensor expected = unbroken.train(7);

  Run<ls::Capture> resumed(device, window);
  for (auto* run : {&resumed, &unbroken}) {
    run->trainer.load(folder.path);
    CHECK(distance(run->train(7), expected) <= tolerance);
  }
}

}  // namespace capture_tests
