// Packs lists of tensors into flat blocks, and sums those.
#pragma once

#include "lockstep/extend/reductions.hpp"
#include "lockstep/parameters/tensor_lists.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Consecutive tensors of one device and widened type, copied into one flat tensor of about a bucket's size at most.
/// That lies in `spare` if it fits there.
struct FlatBlock {
  FlatBlock(const Tensors& tensors, std::size_t first, at::Tensor spare = {})
      : last(stretch_end(tensors, first, true, (25 << 20) / 4)) {
    std::int64_t elements = 0;
    for (std::size_t i = first; i < last; ++i) elements += tensors[i].numel();
    const at::ScalarType type = widened(tensors[first].scalar_type());
    const at::Device device = tensors[first].device();
    if (!spare.defined() || spare.numel() < elements || spare.scalar_type() != type || spare.device() != device) {
      spare.reset();
      spare = at::empty({elements}, at::dtype(type).device(device));
    }
    memory = std::move(spare);
    flat = alias(memory, 0, {elements});
    elements = 0;
    for (std::size_t i = first; i < last; elements += tensors[i++].numel()) {
      sources.push_back(tensors[i]);
      parts.push_back(alias(flat, elements, tensors[i].sizes()));
    }
    copy_all(parts, sources);
  }

  std::size_t last;
  at::Tensor memory;
  at::Tensor flat;  // At the start of `memory`.
  Tensors sources;
  Tensors parts;
};

inline void reduce_in_place(const Group& group, const Tensors& tensors, const char* purpose, bool mean) {
  const PlainMath plain;
  at::Tensor spare;  // Memory for each block would leave holes in the CPU's heap as large as all the tensors.
  for (std::size_t first = 0; group.size() > 1 && first < tensors.size();) {
    const FlatBlock block(tensors, first, std::exchange(spare, {}));
    spare = block.memory;
    first = block.last;
    if (block.flat.numel() == 0) continue;
    group.all_reduce(block.flat, purpose).wait();
    if (mean) block.flat.div_(group.size());
    copy_all(block.sources, block.parts);
  }
}

}  // namespace detail

LOCKSTEP_INLINE void sum_in_place(const Group& group, const Tensors& tensors, const char* purpose) {
  detail::reduce_in_place(group, tensors, purpose, /*mean=*/false);
}

LOCKSTEP_INLINE void mean_in_place(const Group& group, const Tensors& tensors, const char* purpose) {
  detail::reduce_in_place(group, tensors, purpose, /*mean=*/true);
}

LOCKSTEP_INLINE PendingChange::PendingChange(const Group& group, const Tensors& anchors, const Tensors& weights,
                                             detail::BucketCodecHandle codec)
    : codec_(group.size() > 1 ? codec : detail::BucketCodecHandle{}), ranks_(group.size()) {
  if (anchors.size() != weights.size()) {
    detail::fail({"mean_change() got ", anchors.size(), " anchors for ", weights.size(), " weights"});
  }
  if (!codec_) anchors_ = anchors;
  const detail::PlainMath plain;
  for (std::size_t first = 0; first < anchors.size(); first = changes_.size()) {
    // A codec loses less of a small change than of a weight. Without one the weights travel, and `wait` subtracts.
    const detail::FlatBlock block(codec_ ? anchors : weights, first);
    if (codec_) at::_foreach_sub_(block.parts, at::TensorList(weights.data() + first, block.parts.size()));
    changes_.insert(changes_.end(), block.parts.begin(), block.parts.end());
    if (block.flat.numel() == 0) continue;
    blocks_.push_back(block.flat);
    wires_.push_back(codec_ ? codec_.encode(codec_.policy, block.flat, 1) : block.flat);
    works_.push_back(group.all_reduce(wires_.back(), "the averaging of weights"));
  }
}

LOCKSTEP_INLINE const Tensors& PendingChange::wait() {
  const detail::PlainMath plain;
  for (Work& work : works_) work.wait();
  for (std::size_t i = 0; i < works_.size(); ++i) {
    if (codec_) codec_.decode(codec_.policy, wires_[i], blocks_[i], 1);
    blocks_[i].div_(codec_ ? ranks_ : -ranks_);
  }
  if (!anchors_.empty()) at::_foreach_add_(changes_, std::exchange(anchors_, {}));
  works_.clear();
  wires_.clear();
  return changes_;
}

}}  // namespace lockstep::LOCKSTEP_ABI
