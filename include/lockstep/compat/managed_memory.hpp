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

#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr c10::DispatchKey managed_key = c10::DispatchKey::DeferredInit;

/// The manager of one storage.
class ManagedMemory : Immovable {
 public:
  virtual ~ManagedMemory() = default;

  /// Makes the memory present until `unpin`, or throws.
  virtual void pin(bool writes) = 0;
  virtual void unpin() = 0;
  /// Whether it has seen to `to.copy_(from)` without the memory.
  virtual bool takes_over_copy(const at::Tensor& /*to*/, const at::Tensor& /*from*/) { return false; }
  /// Autocast has made `copy` of `source`, which lies in this storage.
  virtual void note_cast(const at::Tensor& /*source*/, const at::Tensor& /*copy*/) {}
  /// Whether it needs no other rank. Then `settle` brings the memory back for good.
  virtual bool is_local() const { return false; }
  virtual void settle() {}

  /// Null for an ordinary tensor.
  static std::shared_ptr<ManagedMemory> of(const at::Tensor& tensor) {
    if (!tensor.key_set().has(managed_key) || !tensor.has_storage()) return nullptr;
    const std::scoped_lock lock(table().mutex);
    const auto found = table().managers.find(tensor.storage().unsafeGetStorageImpl());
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
  ~Pins() {
    for (const auto& each : pinned_) each->unpin();
  }

  void add(const at::Tensor& tensor, bool writes = false) {
    std::shared_ptr<ManagedMemory> manager = ManagedMemory::of(tensor);
    if (!manager) return;
    manager->pin(writes);
    pinned_.push_back(std::move(manager));
  }

 private:
  std::vector<std::shared_ptr<ManagedMemory>> pinned_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
