// Work on many tensors in a number of ATen calls that does not grow with theirs. On a GPU each call is a launch.
#pragma once

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <map>
#include <vector>

#include "lockstep/compat/storage.hpp"
#include "lockstep/parameters/model.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline NamedTensors dense_only(NamedTensors tensors) {
  std::erase_if(tensors, [](const NamedTensor& each) { return each.tensor.layout() != at::kStrided; });
  return tensors;
}

/// Adds the tensor's type and sizes.
inline Hash& add_shape(Hash& hash, const at::Tensor& tensor) {
  hash.word(static_cast<std::uint64_t>(tensor.scalar_type())).word(tensor.dim());
  for (const std::int64_t length : tensor.sizes()) hash.word(length);
  return hash;
}

/// Where the stretch of tensors that starts at `first` ends. Its tensors have one device and type, or with `widen` one
/// widened type. It has one tensor at least, and otherwise up to `most` elements.
inline std::size_t stretch_end(const Tensors& tensors, std::size_t first, bool widen, std::int64_t most) {
  const auto type = [&](std::size_t i) { return widen ? widened(tensors[i].scalar_type()) : tensors[i].scalar_type(); };
  std::int64_t elements = tensors[first].numel();
  std::size_t last = first + 1;
  while (last < tensors.size() && tensors[last].device() == tensors[first].device() && type(last) == type(first) &&
         (elements += tensors[last].numel()) <= most) {
    ++last;
  }
  return last;
}

/// Uninitialised tensors like the given ones, with their order in memory if they are dense, and with `widen` of at
/// least 32 bits. Neighbours of one device and type share an allocation.
inline Tensors empty_like_all(const Tensors& tensors, bool widen) {
  const auto room = [&](std::size_t i) { return (tensors[i].numel() + 15) / 16 * 16; };  // Kernels want alignment.
  Tensors made;
  made.reserve(tensors.size());
  for (std::size_t first = 0; first < tensors.size(); first = made.size()) {
    const std::size_t last = stretch_end(tensors, first, widen, INT64_MAX);
    const at::ScalarType type = tensors[first].scalar_type();
    std::int64_t offset = 0;
    for (std::size_t i = first; i < last; ++i) offset += room(i);
    const at::Tensor flat =
        at::empty({offset}, at::dtype(widen ? widened(type) : type).device(tensors[first].device()));
    offset = 0;
    for (std::size_t i = first; i < last; offset += room(i++)) {
      const at::Tensor& like = tensors[i];
      made.push_back(
          alias(flat, offset, like.sizes(), like.is_non_overlapping_and_dense() ? like.strides() : at::IntArrayRef()));
    }
  }
  return made;
}

/// `copy_` for each pair, expanded targets included. A GPU copies a list in one launch only if its targets are dense
/// and of one type, and under LibTorch 2.10 it may write all in the first one's type. So each kind has a call of its
/// own.
inline void copy_all(const Tensors& to, const Tensors& from) {
  std::map<std::pair<at::ScalarType, bool>, std::pair<Tensors, Tensors>> by_kind;
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (at::has_internal_overlap(to[i]) == at::MemOverlap::Yes) {
      overwrite(to[i], from[i]);
    } else {
      auto& [targets, sources] = by_kind[{to[i].scalar_type(), to[i].is_non_overlapping_and_dense()}];
      targets.push_back(to[i]);
      sources.push_back(from[i]);
    }
  }
  for (const auto& [kind, lists] : by_kind) at::_foreach_copy_(lists.first, lists.second);
}

/// Copies that are made together.
struct CopyList {
  Tensors to, from;

  /// Returns `source`.
  at::Tensor add(const at::Tensor& target, const at::Tensor& source) {
    to.push_back(target);
    return from.emplace_back(source);
  }
  void flush() { copy_all(std::exchange(to, {}), std::exchange(from, {})); }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
