// Tensors whose memory comes and goes. Each has a spare dispatch key, which its views inherit, so that
// compat/operator_fallback.hpp sees every operator that uses it.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include <c10/core/CPUAllocator.h>
#include "lockstep/compat/storage.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/heap.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr c10::DispatchKey managed_key = c10::DispatchKey::DeferredInit;

// LibTorch 2.10 cannot undo `take_memory`, but for a private flag. An explicit instantiation may name that.
inline bool& throws_on_access(c10::StorageImpl& storage);
template <auto Flag>
struct ThrowsOnAccess {
  friend bool& throws_on_access(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct ThrowsOnAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

/// Frees the memory, and keeps its size. Every access then throws `message`; with a size of 0, many would crash.
inline void take_memory(c10::StorageImpl& storage, std::string message) {
  storage.set_data_ptr_noswap(at::DataPtr(nullptr, storage.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}

/// For a storage whose memory is its own, and is about to be taken for long. Pinned memory has to keep its pages.
inline void drop_pages(c10::StorageImpl& storage) {
  if (storage.allocator() == c10::GetCPUAllocator()) drop_pages(storage.mutable_data(), storage.nbytes());
}

/// `from` is a new tensor, and is left without any.
inline void give_memory(c10::StorageImpl& storage, const at::Tensor& from) {
  throws_on_access(storage) = false;
  storage.set_data_ptr_noswap(storage_of(from).set_data_ptr(at::DataPtr(nullptr, from.device())));
}

/// The manager of one storage.
class ManagedMemory : Immovable {
 public:
  virtual ~ManagedMemory() = default;

  /// Makes the memory present until `unpin`, or throws.
  virtual void pin(bool writes) = 0;
  virtual void unpin() = 0;
  /// Whether it has seen to `to.copy_(from)` without the memory.
  virtual bool takes_over_copy(const at::Tensor& /*to*/, const at::Tensor& /*from*/) { return false; }
  /// Before `tensor.set_data` takes the tensor off this storage. It may throw.
  virtual void before_set_data(const at::Tensor& /*tensor*/) {}
  /// Autocast has made `copy` of `source`, which lies in this storage.
  virtual void note_cast(const at::Tensor& /*source*/, const at::Tensor& /*copy*/) {}
  /// Whether it needs no other rank. Then `settle` brings the memory back for good.
  virtual bool is_local() const { return false; }
  virtual void settle() {}

  /// Null for an ordinary tensor.
  static std::shared_ptr<ManagedMemory> of(const at::Tensor& tensor) {
    if (!tensor.key_set().has(managed_key) || !tensor.has_storage()) return nullptr;
    const std::scoped_lock lock(table().mutex);
    const auto found = table().managers.find(&storage_of(tensor));
    return found == table().managers.end() ? nullptr : found->second;
  }

  /// A manager keeps the storage's address from being reused. Null removes it.
  static void set(const c10::StorageImpl* storage, std::shared_ptr<ManagedMemory> manager) {
    const std::scoped_lock lock(table().mutex);
    std::swap(table().managers[storage], manager);
    if (!table().managers[storage]) table().managers.erase(storage);
  }

 private:
  struct Table {
    std::mutex mutex;
    std::unordered_map<const c10::StorageImpl*, std::shared_ptr<ManagedMemory>> managers;
  };

  /// It is never destroyed, since a static model may outlive it.
  static Table& table() {
    static auto* const only = new Table;
    return *only;
  }
};

/// Keeps the memory of some tensors present while it lives.
class Pins : Immovable {
 public:
  ~Pins() { clear(); }

  void clear() {
    for (const auto& each : std::exchange(pinned_, {})) each->unpin();
  }

  void add(const at::Tensor& tensor, bool writes = false) { add(ManagedMemory::of(tensor), writes); }

  void add(std::shared_ptr<ManagedMemory> manager, bool writes = false) {
    if (!manager) return;
    manager->pin(writes);
    pinned_.push_back(std::move(manager));
  }

 private:
  std::vector<std::shared_ptr<ManagedMemory>> pinned_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
