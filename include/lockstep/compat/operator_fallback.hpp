// Pins managed memory around each operator that uses it, in forward and in backward.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <string_view>

#include "lockstep/compat/managed_memory.hpp"
#include "lockstep/compat/operator_arguments.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// While one is `current`, it hears of each tensor that an operator returns on this thread.
class ResultListener {
 public:
  virtual void on_result(const at::Tensor& tensor) = 0;
  static inline thread_local ResultListener* current = nullptr;

 protected:
  ~ResultListener() = default;
};

inline bool reads_no_values(std::string_view name) {
  return name.ends_with("_like") || name.starts_with("aten::new_") || name == "aten::detach" || name == "aten::alias" ||
         name == "aten::_has_compatible_shallow_copy_type" || name == "aten::is_same_size";
}

/// The key lies above autograd's and autocast's, and the operators that those call come here again.
inline void run_with_memory(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, schema.arguments().size());
  const at::Tensor first = !arguments.empty() && arguments[0].isTensor() ? arguments[0].toTensor() : at::Tensor();
  const std::shared_ptr<ManagedMemory> manager = ManagedMemory::of(first);
  if (manager && schema.name() == "aten::copy_" && manager->takes_over_copy(first, arguments[1].toTensor()))
    return torch::jit::drop(*stack, arguments.size() - 1);
  // `set_data` is no operator, but it asks this one first.
  if (manager && schema.name() == "aten::_has_compatible_shallow_copy_type" && !first.is_same(arguments[1].toTensor()))
    manager->before_set_data(first);

  ResultListener* const listener = std::exchange(ResultListener::current, nullptr);
  const auto listen_again = c10::make_scope_exit([&] { ResultListener::current = listener; });
  Pins pins;
  for (std::size_t i = 0; i < arguments.size() && !reads_no_values(schema.name()); ++i)
    visit_tensors_in(arguments[i], [&](const at::Tensor& each) { pins.add(each, is_written(schema.arguments()[i])); });
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, managed_key), stack);

  const c10::ArrayRef<c10::IValue> results = torch::jit::last(*stack, schema.returns().size());
  if (manager && schema.name() == "aten::_to_copy") {
    const at::Tensor& copy = results[0].toTensor();
    const bool is_cast = copy.device() == first.device() && copy.element_size() < first.element_size();
    if (is_cast && copy.is_floating_point()) manager->note_cast(first, copy);
  }
  for (std::size_t i = 0; listener && i < results.size(); ++i)
    visit_tensors_in(results[i], [&](const at::Tensor& each) { listener->on_result(each); });
}

/// A key takes one fallback in a process, and this one stays.
inline void register_fallback() {
  [[maybe_unused]] static const auto* const registration =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(
          managed_key, c10::KernelFunction::makeFromBoxedFunction<&run_with_memory>(), "lockstep's sharded weights"));
}

inline void set_managed_key(const at::Tensor& tensor, bool managed) {
  struct Access : c10::TensorImpl {
    static constexpr auto keys() { return &Access::key_set_; }
  };
  register_fallback();
  c10::DispatchKeySet& keys = tensor.unsafeGetTensorImpl()->*Access::keys();
  keys = managed ? keys.add(managed_key) : keys.remove(managed_key);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
