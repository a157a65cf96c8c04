// Copies into and out of the buckets. A loop of our own is used where it beats ATen: on small tensors, whose dispatch
// costs more than the work, and on large ones if ATen has no second thread.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "lockstep/support/streaming.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline bool is_small(const at::Tensor& tensor) { return tensor.numel() <= 32768; }

inline bool are_plain_floats(const at::Tensor& to, const at::Tensor& from) {
  return to.is_cpu() && to.scalar_type() == at::kFloat && from.scalar_type() == at::kFloat && to.is_contiguous() &&
         from.is_contiguous() && !to.is_neg() && !from.is_neg() && !from._is_zerotensor();
}

/// `to = factor * from`, or `to += factor * from`. The bits do not depend on the number of threads.
inline void deposit(at::Tensor to, const at::Tensor& from, double factor, bool add) {
  const bool plain = are_plain_floats(to, from);
  if (plain && !add && (is_small(to) || at::get_num_threads() == 1)) {
    stream_into<true>(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes(), static_cast<float>(factor));
  } else if (plain && is_small(to)) {
    scale_into(to.mutable_data_ptr<float>(), from.const_data_ptr<float>(), to.numel(), static_cast<float>(factor), add);
  } else if (add) {
    to.add_(from, factor);
  } else if (to.scalar_type() != from.scalar_type()) {
    to.copy_(from).mul_(factor);
  } else {
    at::mul_out(to, from, at::scalar_tensor(factor, at::kDouble));
  }
}

/// `to.copy_(from)`, for tensors of one shape.
inline void transfer(const at::Tensor& to, const at::Tensor& from) {
  if (are_plain_floats(to, from) && (is_small(to) || at::get_num_threads() == 1)) {
    stream_into(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
    to.unsafeGetTensorImpl()->bump_version();
  } else {
    to.copy_(from);
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
