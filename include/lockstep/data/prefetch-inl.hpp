// Copies that overlap with training.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "lockstep/compat/device_streams.hpp"
#include "lockstep/data/prefetch.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

LOCKSTEP_INLINE Uploader::Uploader(at::Device device) : device_(device) {
  if (!device.is_cuda()) return;
  stream_ = pooled_stream_of(device);
  device_ = stream_->device();
}

LOCKSTEP_INLINE void Uploader::start(at::Tensor& tensor) {
  if (!tensor.defined()) return;
  if (!stream_ || !tensor.is_cpu() || tensor.layout() != at::kStrided) {
    tensor = tensor.to(device_);
    return;
  }
  const c10::StreamGuard on_own_stream(*stream_);
  // Always a pinned copy of our own, since the source may reuse its memory for the next batch. LibTorch keeps that copy
  // until the transfer has ended.
  const at::Tensor pinned = at::empty_like(tensor, tensor.options().pinned_memory(true)).copy_(tensor);
  tensor = under_way_.emplace_back(pinned.to(device_, /*non_blocking=*/true));
}

LOCKSTEP_INLINE void Uploader::join() {
  if (!stream_ || under_way_.empty()) return;
  const c10::Stream consumer = current_stream_of(device_);
  c10::Event copied(device_.type());
  copied.record(*stream_);
  copied.block(consumer);
  // Otherwise a later copy could be given a tensor's memory while the step still reads it.
  for (const at::Tensor& tensor : under_way_) tensor.record_stream(consumer);
  under_way_.clear();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
