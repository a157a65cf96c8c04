// Tensors over given memory, and memory that comes and goes under its tensors.
#pragma once

#include <ATen/ATen.h>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A tensor of `type` over the memory of `base`, `offset` such elements from its start.
inline at::Tensor alias_as(const at::Tensor& base, caffe2::TypeMeta type, std::int64_t offset, at::IntArrayRef sizes,
                           at::IntArrayRef strides = {}) {
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(base.storage()), base.key_set(), type);
  c10::TensorImpl& impl = *made.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  if (strides.empty()) {
    impl.set_sizes_contiguous(sizes);
  } else {
    impl.set_sizes_and_strides(sizes, strides);
  }
  return made;
}

/// A tensor over the memory of `base`, `offset` elements on. Autograd does not count it as a view, which matters since
/// `zero_grad()` refuses those. Making it passes by the dispatcher, and works while the memory is released.
inline at::Tensor alias(const at::Tensor& base, std::int64_t offset, at::IntArrayRef sizes,
                        at::IntArrayRef strides = {}) {
  return alias_as(base, base.dtype(), base.storage_offset() + offset, sizes, strides);
}

/// Tells autograd of a write that it has not seen, as through an alias, so that a stale graph is still an error.
inline void mark_changed(const at::Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

/// How many writes in place autograd has seen.
inline std::int64_t write_count(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

inline c10::StorageImpl& storage_of(const at::Tensor& tensor) { return *tensor.storage().unsafeGetStorageImpl(); }

/// What a tensor has in common with its views. One without a storage, such as a sparse one, stands for itself.
inline const void* memory_identity(const at::Tensor& tensor) {
  if (tensor.has_storage()) return &storage_of(tensor);
  return tensor.unsafeGetTensorImpl();
}

/// The tensor itself if it fills its storage, and else all bytes of that.
inline at::Tensor whole_storage_of(const at::Tensor& tensor) {
  const std::size_t bytes = storage_of(tensor).nbytes();
  if (tensor.nbytes() == bytes && tensor.is_non_overlapping_and_dense()) return tensor;
  return alias_as(tensor, caffe2::TypeMeta::Make<std::uint8_t>(), 0, {static_cast<std::int64_t>(bytes)});
}

inline bool has_memory(const at::Tensor& tensor) { return tensor.storage().nbytes() >= tensor.nbytes(); }

/// Exchanges the memory of two tensors on one device. Their aliases follow, since they hold the storage and not its
/// memory. A tensor that is left with too little may not be used until it has enough again.
inline void swap_memory(const at::Tensor& a, const at::Tensor& b) {
  std::swap(a.storage().mutable_data_ptr(), b.storage().mutable_data_ptr());
  const std::size_t bytes_of_a = a.storage().nbytes();
  a.storage().set_nbytes(b.storage().nbytes());
  b.storage().set_nbytes(bytes_of_a);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
