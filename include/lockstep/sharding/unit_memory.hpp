// The memory into which units of weights are gathered.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cstddef>

#include "lockstep/parameters/tensor_lists.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// On the CPU, units pass a few blocks around. Were each freed, activations would settle in it, and the heap would grow
/// by the size of the model.
class UnitMemory {
 public:
  /// An uninitialised flat tensor for each weight, each with a storage of its own.
  Tensors room_for(const Tensors& weights) {
    std::size_t bytes = 0;
    for (const at::Tensor& weight : weights) bytes += aligned_bytes(weight);
    const bool is_pooled = bytes <= most_bytes && std::ranges::all_of(weights, &at::Tensor::is_cpu);
    const at::Tensor block = is_pooled ? idle_block(bytes) : at::Tensor();

    Tensors flats;
    char* next = block.defined() ? static_cast<char*>(block.data_ptr()) : nullptr;
    for (const at::Tensor& weight : weights) {
      if (!block.defined()) {
        flats.push_back(at::empty({weight.numel()}, weight.options()));
        continue;
      }
      flats.push_back(at::from_blob(next, {weight.numel()}, [block](void*) {}, weight.options()));
      next += aligned_bytes(weight);
    }
    return flats;
  }

 private:
  static constexpr std::size_t most_blocks = 4;
  /// glibc maps larger blocks by themselves, so they leave no hole.
  static constexpr std::size_t most_bytes = std::size_t{32} << 20;

  static std::size_t aligned_bytes(const at::Tensor& weight) { return (weight.nbytes() + 63) / 64 * 64; }

  /// Undefined if all are in use.
  at::Tensor idle_block(std::size_t bytes) {
    if (bytes > block_bytes_) blocks_.clear();
    block_bytes_ = std::max(block_bytes_, bytes);
    const auto idle = std::ranges::find(blocks_, 1U, &at::Tensor::use_count);
    if (idle != blocks_.end()) return *idle;
    if (blocks_.size() == most_blocks) return {};
    return blocks_.emplace_back(at::empty({static_cast<std::int64_t>(block_bytes_)}, at::kByte));
  }

  std::size_t block_bytes_ = 0;
  Tensors blocks_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
