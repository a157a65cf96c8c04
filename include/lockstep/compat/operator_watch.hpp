// Seeing what arbitrary code does to tensors, through the callbacks that LibTorch keeps for its profiler.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// `RecordFunction::inputs()`. In a program without NDEBUG, that asserts a flag which a release build of LibTorch never
/// sets. An explicit instantiation may name the private member instead.
inline c10::ArrayRef<const c10::IValue> arguments_of(const at::RecordFunction& call);
template <auto Member>
struct ArgumentAccess {
  friend c10::ArrayRef<const c10::IValue> arguments_of(const at::RecordFunction& call) { return call.*Member; }
};
template struct ArgumentAccess<&at::RecordFunction::inputs_>;

/// While it lives, it tells a listener of the operators that this thread calls. Watches may nest.
class OperatorWatch : Immovable {
 public:
  struct Listener {
    virtual ~Listener() = default;
    /// Before an operator writes to a tensor that is older than the watch, and needs no gradient.
    virtual void before_write(const at::Tensor& tensor) = 0;
    /// Before an operator works on a device other than the CPU.
    virtual void before_use(at::Device device) = 0;
  };

  explicit OperatorWatch(Listener& listener)
      : listener_(listener),
        outer_(std::exchange(innermost(), this)),
        handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {}
  ~OperatorWatch() {
    at::removeCallback(handle_);
    innermost() = outer_;
  }

 private:
  static OperatorWatch*& innermost() {
    static thread_local OperatorWatch* watch = nullptr;
    return watch;
  }

  static const void* storage_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

  static void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().has_storage()) visit(value.toTensor());
    if (!value.isTensorList()) return;
    for (const c10::IValue& each : value.toListRef()) for_each_tensor(each, visit);
  }

  /// The schemas of the norms do not say that they write their running statistics.
  static bool is_written(const c10::Argument& argument) {
    return (argument.alias_info() && argument.alias_info()->isWrite()) || argument.name().starts_with("running_");
  }

  // Operators that other operators call are passed over.
  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
    if (innermost() && innermost()->depth_++ == 0) innermost()->look_at_arguments(call);
    return nullptr;
  }
  static void on_end(const at::RecordFunction& call, at::ObserverContext*) {
    if (innermost() && --innermost()->depth_ == 0) innermost()->look_at_results(call);
  }

  void look_at_arguments(const at::RecordFunction& call) {
    argument_storages_.clear();
    const c10::ArrayRef<const c10::IValue> values = arguments_of(call);
    std::vector<bool> written;  // Filled only if needed, since it copies the schema.
    const auto writes = [&](std::size_t position) {
      if (written.empty()) {
        if (const auto schema = call.operator_schema()) {
          for (const c10::Argument& argument : schema->arguments()) written.push_back(is_written(argument));
        }
        written.resize(values.size());
      }
      return static_cast<bool>(written[position]);
    };
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (values[i].isDevice()) note_device(values[i].toDevice());
      for_each_tensor(values[i], [&](const at::Tensor& tensor) {
        argument_storages_.push_back(storage_of(tensor));
        note_device(tensor.device());
        // Memory that no tensor owns, as with from_blob, may be gone when the listener comes back to it.
        if (tensor.requires_grad() || !tensor.storage().data_ptr().get_context()) return;
        for (OperatorWatch* watch = this; watch; watch = watch->outer_) {
          if (watch->new_storages_.count(storage_of(tensor)) == 0 && writes(i)) watch->listener_.before_write(tensor);
        }
      });
    }
  }

  void look_at_results(const at::RecordFunction& call) {
    for (const c10::IValue& value : call.outputs()) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (std::count(argument_storages_.begin(), argument_storages_.end(), storage_of(tensor)) > 0) return;
        for (OperatorWatch* watch = this; watch; watch = watch->outer_) watch->new_storages_.insert(storage_of(tensor));
      });
    }
  }

  void note_device(at::Device device) {
    if (device.is_cpu() || device.is_meta()) return;
    for (OperatorWatch* watch = this; watch; watch = watch->outer_) watch->listener_.before_use(device);
  }

  Listener& listener_;
  OperatorWatch* outer_;
  at::RecordFunctionGuard enabled_;
  at::CallbackHandle handle_;
  int depth_ = 0;
  std::vector<const void*> argument_storages_;  // Of the operator that is running.
  ska::flat_hash_set<const void*> new_storages_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
