// An exported model under Capture, against the run without it: with CUDA graphs on a GPU, and else with the double.
#pragma once

#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>

#include "twin.hpp"
#include "unit/recording_double.hpp"

// A CUDA graph records a package's kernels. The double sees only what goes through the dispatcher, and a package calls
// its kernels directly. So while the double records, this program makes a package's whole run one operator.
TORCH_LIBRARY(lockstep_tests, library) {
  library.def("run_package(Tensor[] arguments, int runner) -> Tensor[]");
  library.impl("run_package", c10::DispatchKey::CompositeExplicitAutograd,
               [](at::TensorList arguments, std::int64_t runner) {
                 // NOLINTNEXTLINE(performance-no-int-to-ptr)
                 return reinterpret_cast<torch::inductor::AOTIModelContainerRunner*>(runner)->run(arguments.vec());
               });
}

// The linker prefers this definition to LibTorch's, which does as its first line, but frees the arguments early.
// NOLINTNEXTLINE(misc-definitions-in-headers): one file includes it, and an inline one might not be emitted.
std::vector<Tensor> torch::inductor::AOTIModelContainerRunner::boxed_run(std::vector<Tensor>&& inputs,
                                                                         void* stream_handle) {
  if (!c10::impl::tls_is_dispatch_key_included(recording::key)) return run(inputs, stream_handle);
  torch::jit::Stack stack{inputs, reinterpret_cast<std::int64_t>(this)};
  c10::Dispatcher::singleton().findSchemaOrThrow("lockstep_tests::run_package", "").callBoxed(stack);
  return stack.at(0).toTensorVector();
}

namespace exported_tests {

inline int loss_calls = 0;

inline Tensor counted_loss(ls::Exported& net, const Batch& batch) {
  ++loss_calls;
  return Forward{.compiled = true}.loss(net, batch);
}

/// The losses of 24 steps on two shapes of batch, and then the weights, the buffers and the next random number.
template <class... Policies>
Tensor train_on_two_shapes() {
  ls::Exported net = load();
  torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.02).momentum(0.9));
  ls::Trainer<ls::Exported, ls::Sharded, Policies...> trainer(world(), net, optimizer);
  ls::seed(world(), 1);
  loss_calls = 0;
  Tensors losses;
  for (int i = 0; i < 24; ++i) losses.push_back(trainer.step(batch_of(i, 3 + i % 2), counted_loss).loss);
  return flat({flat(losses), flat(state_of(net)), torch::rand({1}, world().device())});
}

TEST_CASE("exported: Capture replays it, with the results of the run without" * doctest::test_suite("any kernels")) {
  const recording::OnTheCpu recorder;
  const Tensor expected = train_on_two_shapes<>();
  CHECK(distance(train_on_two_shapes<ls::Capture>(), expected) <= (world().device().is_cpu() ? 0 : 1e-4));
  CHECK(loss_calls == 2 * (3 + 1 + 9));  // For each shape: to warm up, to record, and to check its replays.
}

}  // namespace exported_tests
