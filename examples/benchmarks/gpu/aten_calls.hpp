// Counts the ATen calls that a step makes beyond the model's own. On a GPU each costs the host a launch, or more.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <lockstep/lockstep.hpp>

#include <atomic>
#include <cstdint>
#include <memory>

namespace bench {

/// The calls of `work` and of the backwards that it runs, without those that ATen's operators make themselves.
inline std::int64_t top_level_calls(c10::function_ref<void()> work) {
  static std::atomic<std::int64_t> calls;
  static thread_local int depth = 0;
  const auto enter = [](const at::RecordFunction&) {
    if (depth++ == 0) ++calls;
    return std::unique_ptr<at::ObserverContext>();
  };
  const auto leave = [](const at::RecordFunction&, at::ObserverContext*) { --depth; };
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::FUNCTION}));
  const auto remove = c10::make_scope_exit([&] { at::removeCallback(handle); });
  calls = 0;
  work();
  return calls;
}

/// The mean over four steps with AdamW on `layers` linear layers. They hold doubles, which on the CPU take the GPU's
/// way through the trainer, where floats have loops of their own.
template <class... Policies>
double calls_beyond_the_model(lockstep::World& world, int layers, auto... settings) {
  constexpr int steps = 4;
  torch::manual_seed(0);
  torch::nn::Sequential net;
  for (int i = 0; i < layers; ++i) net->push_back(torch::nn::Linear(6, 6));
  net->to(world.device(), torch::kFloat64);
  const torch::Tensor x = torch::full({3, 6}, 1.0 + world.rank(), net->parameters()[0].options());

  std::int64_t passes = 0;
  const auto loss = [&](torch::nn::Sequential& model, const torch::Tensor& batch) {
    ++passes;
    return model->forward(batch).square().mean();
  };
  const std::int64_t in_a_pass = top_level_calls([&] { loss(net, x).backward(); });

  torch::optim::AdamW optimizer(net->parameters(), 1e-3);
  lockstep::Trainer<torch::nn::Sequential, Policies...> trainer(world, net, optimizer, std::move(settings)...);
  const auto train = [&] {
    for (int i = 0; i < steps; ++i) trainer.step(x, loss);
  };
  // State is made tensor by tensor, once, and the replicas are compared at steps 1, 2, 4, 8 and 16.
  train();
  train();
  passes = 0;
  const std::int64_t calls = top_level_calls(train);
  return static_cast<double>(calls - passes * in_a_pass) / steps;
}

/// Calls `visit(name, count)` for each list of policies, where `count(layers)` gives the calls.
void for_each_mix(lockstep::World& world, const auto& visit) {
  namespace ls = lockstep;
  visit("plain", [&](int layers) { return calls_beyond_the_model<>(world, layers); });
  visit("Sharded", [&](int layers) { return calls_beyond_the_model<ls::Sharded>(world, layers); });
  visit("ClipNorm",
        [&](int layers) { return calls_beyond_the_model<ls::ClipNorm>(world, layers, ls::ClipNorm{1e-4}); });
  visit("Ema", [&](int layers) { return calls_beyond_the_model<ls::Ema>(world, layers, ls::Ema{0.9}); });
  visit("SAM", [&](int layers) { return calls_beyond_the_model<ls::SAM>(world, layers); });
  visit("DiLoCo<2>", [&](int layers) { return calls_beyond_the_model<ls::DiLoCo<2>>(world, layers); });
}

}  // namespace bench
