// Stands in for CUDA graphs on the CPU. It records ATen's calls below autograd, and replays them on the same memory
// with their scalars frozen. As with the real thing, recording changes no tensor, and a read of a value is an error.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <lockstep/compat/device_graph.hpp>
#include <lockstep/compat/storage.hpp>
#include <lockstep/support/generators.hpp>
#include <lockstep/support/guards.hpp>

#include <cstring>
#include <map>

#include "support.hpp"

namespace recording {

/// LibTorch leaves this key to others, and it comes after autograd and autocast.
inline constexpr c10::DispatchKey key = c10::DispatchKey::Fake;

/// Since the program began.
inline std::int64_t replays = 0;

inline bool has_memory(const Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && tensor.storage().nbytes() > 0 && !tensor._is_zerotensor();
}

inline Tensor same_memory(const Tensor& tensor) {
  if (!has_memory(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  return ls::detail::alias(tensor, 0, tensor.sizes(), tensor.strides());
}

/// The value with each tensor's memory, shape and strides as they are now. The tensors are appended to `found`.
inline c10::IValue pinned(const c10::IValue& value, std::vector<Tensor>& found) {
  if (value.isTensor()) return found.emplace_back(same_memory(value.toTensor()));
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, pinned(list.get(i), found));
  return list;
}

inline torch::jit::Stack all_pinned(c10::ArrayRef<c10::IValue> values, std::vector<Tensor>& found) {
  torch::jit::Stack stack;
  for (const c10::IValue& value : values) stack.push_back(pinned(value, found));
  return stack;
}

class Graph final : public ls::detail::DeviceGraph {
 public:
  static inline Graph* recording = nullptr;

  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard top_level_only(key);
    recording->add(op, keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), *stack);
  }

  /// Puts back all memory that is older than the recording.
  void undo() {
    for (const auto& [tensor, bytes] : backups_)
      std::memcpy(tensor.storage().mutable_data(), bytes.data(), bytes.size());
    backups_.clear();
  }

  void replay() override {
    ++replays;
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    bool later = false;
    for (const std::weak_ptr<Graph>& each : *neighbours) {
      const std::shared_ptr<Graph> neighbour = each.lock();
      if (later && neighbour) neighbour->spoil();
      later = later || neighbour.get() == this;
    }
    for (const Call& call : calls_) {
      std::vector<Tensor> arguments, results;
      torch::jit::Stack stack = all_pinned(call.arguments, arguments);
      call.op.callBoxed(stack);
      all_pinned(stack, results);
      for (std::size_t i = 0; i < results.size(); ++i) {
        if (call.results[i].defined()) call.results[i].copy_(results[i]);
      }
    }
  }

  /// All that share their memory, in the order of recording.
  std::shared_ptr<std::vector<std::weak_ptr<Graph>>> neighbours;

 private:
  struct Call {
    c10::OperatorHandle op;
    torch::jit::Stack arguments;
    std::vector<Tensor> results;  // Undefined for one that has no memory of its own.
  };

  void add(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    const std::string& name = op.schema().name();
    for (const char* read : {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal"})
      TORCH_CHECK(name != read, "operation not permitted when stream is capturing");

    std::vector<Tensor> arguments;
    Call call{op, all_pinned(torch::jit::last(stack, op.schema().arguments().size()), arguments), {}};
    for (const Tensor& tensor : arguments) {
      if (is_new(tensor))
        backups_.emplace_back(
            tensor, std::string(static_cast<const char*>(tensor.storage().data()), tensor.storage().nbytes()));
    }
    op.redispatchBoxed(keys, &stack);
    all_pinned(torch::jit::last(stack, op.schema().returns().size()), call.results);
    for (Tensor& tensor : call.results) {
      if (!is_new(tensor)) tensor.reset();
    }
    // An allocation is no kernel.
    if (name.find("empty") == std::string::npos) calls_.push_back(std::move(call));
  }

  bool is_new(const Tensor& tensor) {
    return has_memory(tensor) && seen_.emplace(tensor.storage().unsafeGetStorageImpl(), tensor).second;
  }

  void spoil() const {
    for (const Call& call : calls_) {
      for (const Tensor& result : call.results) {
        if (result.defined()) std::memset(result.storage().mutable_data(), 0xff, result.storage().nbytes());
      }
    }
  }

  std::vector<Call> calls_;
  std::map<const void*, Tensor> seen_;
  std::vector<std::pair<Tensor, std::string>> backups_;
};

class Recorder final : public ls::detail::GraphRecorder {
 public:
  static inline int warm_up = 0;

  int warm_up_runs() const override { return warm_up; }
  void run(c10::function_ref<void()> work) override { work(); }

  std::shared_ptr<ls::detail::DeviceGraph> record(c10::function_ref<void()> work,
                                                  ls::detail::DeviceGraph* neighbour) override {
    [[maybe_unused]] static const torch::Library registration = [] {
      torch::Library library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
      library.fallback(torch::CppFunction::makeFromBoxedFunction<&Graph::intercept>());
      return library;
    }();

    const auto graph = std::make_shared<Graph>();
    graph->neighbours = neighbour != nullptr ? static_cast<Graph*>(neighbour)->neighbours
                                             : std::make_shared<std::vector<std::weak_ptr<Graph>>>();
    graph->neighbours->push_back(graph);
    const Tensor generator = ls::detail::generator_state(at::kCPU);
    const auto undo = c10::make_scope_exit([&] {
      graph->undo();
      ls::detail::set_generator_state(at::kCPU, generator);
    });
    Graph::recording = graph.get();
    const c10::impl::IncludeDispatchKeyGuard listening(key);
    work();
    return graph;
  }
};

/// While it lives, a trainer with Capture that takes its first step on the CPU records there.
class OnTheCpu : ls::detail::Immovable {
 public:
  explicit OnTheCpu(int warm_up_runs = 3) {
    Recorder::warm_up = warm_up_runs;
    ls::detail::make_cpu_recorder = []() -> std::shared_ptr<ls::detail::GraphRecorder> {
      return std::make_shared<Recorder>();
    };
  }
  ~OnTheCpu() { ls::detail::make_cpu_recorder = nullptr; }
};

}  // namespace recording
