// Tensors that wait in a file while no operator uses them. That takes no other rank, so a constructor may call any.
#pragma once

#include <filesystem>
#include <set>

#include "lockstep/compat/operator_fallback.hpp"
#include "lockstep/sharding/paging.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/support/on_demand.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class PagedTensor final : public ManagedMemory {
 public:
  /// What the tensors of one model share. The file has no name, and ends with the last of them.
  struct Book {
    Book() : file(std::filesystem::temp_directory_path(), O_TMPFILE | O_RDWR, 0600) {}

    File file;
    std::size_t size = 0;
    std::vector<PagedTensor*> present;  // With the last used last.
  };

  PagedTensor(std::shared_ptr<Book> book, const at::Tensor& tensor)
      : book_(std::move(book)), storage_(tensor.storage().getWeakStorageImpl()), address_(&storage_of(tensor)) {}
  ~PagedTensor() override { std::erase(book_->present, this); }

  const c10::StorageImpl* address() const { return address_; }

  void pin(bool) override {
    std::erase(book_->present, this);
    // The one before stays, since its maker may still be filling it through a pointer.
    for (PagedTensor* other : std::vector(book_->present)) {
      if (other->pins_ == 0 && other != book_->present.back()) other->write_out();
    }
    read_in();
    book_->present.push_back(this);
    ++pins_;
  }
  void unpin() override { --pins_; }

  bool is_local() const override { return true; }

  void settle() override {
    read_in();
    std::erase(book_->present, this);
    set(address_, nullptr);
  }

 private:
  void write_out() {
    std::erase(book_->present, this);
    const auto storage = storage_.lock();
    if (!storage) return;
    if (room_ < storage->nbytes()) offset_ = std::exchange(book_->size, book_->size + (room_ = storage->nbytes()));
    const auto bytes = static_cast<std::int64_t>(storage->nbytes());
    const at::Tensor host = at::from_blob(storage->mutable_data(), {bytes}, options_for(*storage)).cpu();
    book_->file.write_at(offset_, bytes_of(host));
    drop_pages(*storage);
    take_memory(*storage, "lockstep: this tensor is from build_paged(), and only operators can reach its memory");
    is_present_ = false;
  }

  void read_in() {
    const auto storage = storage_.lock();
    if (is_present_ || !storage) return;
    const at::Tensor host = at::empty({static_cast<std::int64_t>(storage->nbytes())}, at::kByte);
    book_->file.read_all(offset_, host.data_ptr(), host.nbytes());
    give_memory(*storage, host.to(options_for(*storage)));
    is_present_ = true;
  }

  static at::TensorOptions options_for(const c10::StorageImpl& storage) {
    return at::dtype(at::kByte).device(storage.device());
  }

  std::shared_ptr<Book> book_;
  WeakStorage storage_;
  const c10::StorageImpl* address_;
  std::size_t offset_ = 0, room_ = 0;
  bool is_present_ = true;
  int pins_ = 0;
};

/// While it lives, it pages each large tensor that an operator makes on this thread.
class Pager final : ResultListener, Immovable {
 public:
  Pager() {
    register_fallback();
    current = this;
  }
  ~Pager() { current = outer_; }

  /// All but the model's parameters come back.
  void keep_only(const NamedTensors& parameters) const {
    std::set<const c10::StorageImpl*> kept;
    for (const NamedTensor& each : parameters) kept.insert(&storage_of(each.tensor));
    current = outer_;
    for (const auto& each : paged_) {
      if (!kept.contains(each->address())) each->settle();
    }
  }

 private:
  static constexpr std::size_t least_bytes = std::size_t{256} << 10U;

  void on_result(const at::Tensor& tensor) override {
    if (!tensor.has_storage() || tensor.is_meta() || tensor.storage().nbytes() < least_bytes) return;
    // Memory that another tensor has too was not made here.
    if (tensor.storage().use_count() > 1 || !tensor.storage().resizable() || ManagedMemory::of(tensor)) return;
    set_managed_key(tensor, true);
    ManagedMemory::set(&storage_of(tensor), paged_.emplace_back(new_shared<PagedTensor>(book_, tensor)));
    Pins().add(tensor);
  }

  ResultListener* outer_ = current;
  c10::impl::IncludeDispatchKeyGuard sees_every_operator_{managed_key};
  std::shared_ptr<PagedTensor::Book> book_ = new_shared<PagedTensor::Book>();
  std::vector<std::shared_ptr<PagedTensor>> paged_;
};

LOCKSTEP_INLINE void construct_paged(c10::function_ref<Model()> construct) {
  const Pager pager;
  pager.keep_only(construct().parameters());
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
