// Collectives on lists of tensors, which travel together in flat blocks.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "lockstep/extend/group.hpp"
#include "lockstep/parameters/model.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// A BucketCodec with its type erased, or none.
struct BucketCodecHandle {
  const void* policy = nullptr;
  at::Tensor (*encode)(const void*, const at::Tensor&, double) = nullptr;
  void (*decode)(const void*, const at::Tensor&, const at::Tensor&, double) = nullptr;

  explicit operator bool() const { return policy != nullptr; }
};

}  // namespace detail

/// Replaces each tensor with its sum, or its mean, over the group. They add up in at least 32 bits.
void sum_in_place(const Group& group, const Tensors& tensors, const char* purpose);
void mean_in_place(const Group& group, const Tensors& tensors, const char* purpose);

/// What `Step::mean_change` has started. It may outlive the step, but not the trainer.
class PendingChange {
 public:
  PendingChange() = default;
  /// One that has arrived, as from a checkpoint.
  explicit PendingChange(Tensors changes) : changes_(std::move(changes)) {}
  PendingChange(const Group& group, const Tensors& anchors, const Tensors& weights, detail::BucketCodecHandle codec);

  /// Returns a change for each anchor. It may be called again.
  const Tensors& wait();

 private:
  Tensors changes_;  // They lie in the blocks.
  Tensors anchors_;  // Unless the changes themselves travel.
  Tensors blocks_;
  Tensors wires_;  // What travels for each block.
  std::vector<Work> works_;
  detail::BucketCodecHandle codec_;
  int ranks_ = 1;
};

}}  // namespace lockstep::LOCKSTEP_ABI
