// Seeing what arbitrary code does to tensors, through the callbacks that LibTorch keeps for its profiler.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/compat/operator_arguments.hpp"
#include "lockstep/compat/storage.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/hash.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// `RecordFunction::inputs()`. In a program without NDEBUG, that asserts a flag which a release build of LibTorch never
/// sets. An explicit instantiation may name the private member instead.
inline c10::ArrayRef<const c10::IValue> arguments_of(const at::RecordFunction& call);
template <auto Member>
struct ArgumentAccess {
  friend c10::ArrayRef<const c10::IValue> arguments_of(const at::RecordFunction& call) { return call.*Member; }
};
template struct ArgumentAccess<&at::RecordFunction::inputs_>;

/// Tells a listener of the operators that some work calls on this thread. Watches may nest.
class OperatorWatch : Immovable {
 public:
  struct Listener {
    virtual ~Listener() = default;
    /// Before an operator writes to a tensor that is older than the watch, unless autograd records the write.
    virtual void before_write(const at::Tensor& tensor) = 0;
    /// Before an operator takes a tensor that is older than the watch.
    virtual void before_read(const at::Tensor& tensor) = 0;
    /// Before an operator draws from a generator. A GPU's kernels do not say so, so any use of one counts.
    virtual void before_draw(const at::Generator& generator) = 0;
  };

  struct Summary {
    /// Of the differentiable operators in their order, with the numbers and flags that they were given. It is 0 if
    /// TorchScript ran, which rewrites its code between runs.
    std::uint64_t fingerprint = 0;
    /// Likewise of all operators, and of which older tensors they took.
    std::uint64_t trace = 0;
    /// cuDNN's RNNs draw their dropout from a state of their own, which cannot be rewound.
    bool cudnn_dropout = false;
  };

  static Summary run(Listener& listener, c10::function_ref<void()> work) {
    OperatorWatch watch(listener);
    work();
    return {watch.scripted_ ? 0 : watch.fingerprint_.value(), watch.trace_.value(), watch.cudnn_dropout_};
  }

 private:
  explicit OperatorWatch(Listener& listener)
      : listener_(listener),
        outer_(std::exchange(innermost(), this)),
        handle_(at::addThreadLocalCallback(
            at::RecordFunctionCallback(on_start, on_end)
                .needsInputs(true)
                .needsOutputs(true)
                .scopes({at::RecordScope::FUNCTION, at::RecordScope::TORCHSCRIPT_FUNCTION}))) {}
  ~OperatorWatch() {
    at::removeCallback(handle_);
    innermost() = outer_;
  }

  static OperatorWatch*& innermost() {
    static thread_local OperatorWatch* watch = nullptr;
    return watch;
  }

  static void for_each_watch(c10::function_ref<void(OperatorWatch&)> visit) {
    for (OperatorWatch* watch = innermost(); watch; watch = watch->outer_) visit(*watch);
  }

  /// Empty unless the call is an operator's. They are kept, since LibTorch hands out only copies.
  static const std::vector<c10::Argument>& parameters_of(const at::RecordFunction& call) {
    static thread_local std::unordered_map<std::string, std::vector<c10::Argument>> known;
    const auto [entry, added] = known.try_emplace(std::string(call.name()) + '.' + call.overload_name());
    if (!added) return entry->second;
    if (const auto schema = call.operator_schema()) entry->second = schema->arguments();
    return entry->second;
  }

  // Operators that other operators call matter only for what they draw.
  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
    OperatorWatch* const self = innermost();
    if (!self) return nullptr;
    if (call.scope() != at::RecordScope::FUNCTION) {
      for_each_watch([](OperatorWatch& watch) { watch.scripted_ = true; });
      return nullptr;
    }
    const bool outermost = self->depth_++ == 0;
    look_for_draws(call);
    if (outermost) self->look_at_arguments(call);
    return nullptr;
  }

  static void on_end(const at::RecordFunction& call, at::ObserverContext*) {
    OperatorWatch* const self = innermost();
    if (self && call.scope() == at::RecordScope::FUNCTION && --self->depth_ == 0) self->look_at_results(call);
  }

  static void look_for_draws(const at::RecordFunction& call) {
    const c10::ArrayRef<const c10::IValue> values = arguments_of(call);
    const std::vector<c10::Argument>& parameters = parameters_of(call);
    bool on_cpu = false;
    for (std::size_t i = 0; i < std::min(values.size(), parameters.size()); ++i) {
      visit_tensors_in(values[i], [&](const at::Tensor& tensor) { on_cpu = on_cpu || tensor.is_cpu(); });
    }
    for (std::size_t i = 0; i < std::min(values.size(), parameters.size()); ++i) {
      if (parameters[i].name() != "generator") continue;
      if (values[i].isGenerator() && values[i].toGenerator().defined()) {
        note_draw(values[i].toGenerator());
      } else if (on_cpu) {
        note_draw(at::globalContext().defaultGenerator(at::kCPU));
      }
    }
    constexpr std::size_t dropout = 11, train = 12;
    if (std::string_view(call.name()) == "aten::_cudnn_rnn" && values[dropout].toDouble() > 0 && values[train].toBool())
      for_each_watch([](OperatorWatch& watch) { watch.cudnn_dropout_ = true; });
  }

  static void note_draw(const at::Generator& generator) {
    for_each_watch([&](OperatorWatch& watch) { watch.listener_.before_draw(generator); });
  }

  static void note_device(at::Device device) {
    if (!device.is_cpu() && !device.is_meta()) note_draw(at::globalContext().defaultGenerator(device));
  }

  void look_at_arguments(const at::RecordFunction& call) {
    argument_storages_.clear();
    running_ = Hash().bytes(call.name());
    const c10::ArrayRef<const c10::IValue> values = arguments_of(call);
    const std::vector<c10::Argument>& parameters = parameters_of(call);
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (values[i].isDevice()) note_device(values[i].toDevice());
      add_numbers(running_, values[i]);
      // The schemas of the norms do not say that they write their running statistics.
      const bool written =
          i < parameters.size() && (is_written(parameters[i]) || parameters[i].name().starts_with("running_"));
      visit_tensors_in(values[i], [&](const at::Tensor& tensor) { look_at_tensor(tensor, written); });
    }
  }

  static void add_numbers(Hash& hash, const c10::IValue& value) {
    if (value.isDouble()) hash.real(value.toDouble());
    if (value.isInt()) hash.word(value.toInt());
    if (value.isBool()) hash.word(value.toBool() ? 1 : 0);
    if (!value.isList()) return;
    for (const c10::IValue& each : value.toListRef()) add_numbers(hash, each);
  }

  void look_at_tensor(const at::Tensor& tensor, bool written) {
    argument_storages_.push_back(memory_identity(tensor));
    note_device(tensor.device());
    const bool differentiable = tensor.requires_grad() && at::GradMode::is_enabled();
    for_each_watch([&](OperatorWatch& watch) {
      if (watch.new_storages_.count(memory_identity(tensor)) > 0) return;
      if (written && !differentiable) watch.listener_.before_write(tensor);
      watch.listener_.before_read(tensor);
      watch.trace_.word(std::bit_cast<std::uintptr_t>(memory_identity(tensor)));
      if (tensor.has_storage()) watch.trace_.word(tensor.storage_offset()).word(tensor.numel());
    });
  }

  void look_at_results(const at::RecordFunction& call) {
    bool differentiable = false;
    for (const c10::IValue& value : call.outputs()) {
      visit_tensors_in(value, [&](const at::Tensor& tensor) {
        differentiable = differentiable || (tensor.requires_grad() && at::GradMode::is_enabled());
        if (std::count(argument_storages_.begin(), argument_storages_.end(), memory_identity(tensor)) > 0) return;
        for_each_watch([&](OperatorWatch& watch) { watch.new_storages_.insert(memory_identity(tensor)); });
      });
    }
    for_each_watch([&](OperatorWatch& watch) {
      watch.trace_.word(running_.value());
      if (differentiable) watch.fingerprint_.word(running_.value());
    });
  }

  Listener& listener_;
  OperatorWatch* outer_;
  at::RecordFunctionGuard enabled_;
  at::CallbackHandle handle_;
  ska::flat_hash_set<const void*> new_storages_;
  Hash fingerprint_;
  Hash trace_;
  bool scripted_ = false;
  bool cudnn_dropout_ = false;

  // Of the operator that is running.
  int depth_ = 0;
  Hash running_;
  std::vector<const void*> argument_storages_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
