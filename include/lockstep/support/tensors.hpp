// Tensors as bytes and as words.
#pragma once

#include <ATen/ATen.h>

#include <string>
#include <string_view>

#include "lockstep/support/hash.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// At least 32 bits, for whatever adds up many values of `type`.
inline at::ScalarType widened(at::ScalarType type) { return type == at::kDouble ? at::kDouble : at::kFloat; }

/// A dense copy, or the tensor itself, whose memory holds its elements in logical order.
inline at::Tensor on_host(const at::Tensor& tensor) {
  return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
}

/// The memory of a contiguous CPU tensor.
inline std::string_view bytes_of(const at::Tensor& host) {
  return host.numel() == 0 ? "" : std::string_view(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
}

/// The memory of a contiguous tensor on any device, as a flat tensor.
inline at::Tensor as_bytes(const at::Tensor& dense) { return dense.as_strided({dense.numel()}, {1}).view(at::kByte); }

[[gnu::cold]] inline at::Tensor from_bytes(std::string_view bytes, at::IntArrayRef sizes, at::ScalarType type) {
  at::Tensor tensor = at::empty(sizes, type);
  bytes.copy(static_cast<char*>(tensor.mutable_data_ptr()), tensor.nbytes());
  return tensor;
}

/// `copy_`, for expanded tensors too, such as a buffer of position numbers.
inline void overwrite(at::Tensor to, at::Tensor from) {
  for (std::int64_t dim = 0; dim < to.dim(); ++dim) {
    if (to.stride(dim) != 0 || to.size(dim) <= 1) continue;
    to = to.narrow(dim, 0, 1);
    from = from.narrow(dim, 0, 1);
  }
  to.copy_(from);
}

/// As in "Float[8, 6]".
[[gnu::cold]] inline std::string shape_of(at::ScalarType type, at::IntArrayRef sizes) {
  return c10::toString(type) + bracketed(sizes);
}

inline std::string shape_of(const at::Tensor& tensor) { return shape_of(tensor.scalar_type(), tensor.sizes()); }

/// A tensor's type and sizes, as a line for `take_shape`.
inline std::string pack_shape(const at::Tensor& tensor) {
  return text({static_cast<int>(tensor.scalar_type()), " ", pack_numbers(tensor.sizes()), "\n"});
}

inline std::pair<at::ScalarType, std::vector<std::int64_t>> take_shape(std::string_view& rest) {
  const auto type = static_cast<at::ScalarType>(take_number(rest));
  return {type, unpack_numbers(take_until(rest, '\n'))};
}

[[gnu::cold]] inline std::uint64_t checksum(const at::Tensor& tensor) {
  const bool readable = tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous() &&
                        !tensor.is_conj() && !tensor.is_neg();
  return Hash().bytes(shape_of(tensor)).bytes(bytes_of(readable ? tensor : on_host(tensor.to_dense()))).value();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
