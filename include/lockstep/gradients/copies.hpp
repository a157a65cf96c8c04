// Copies into and out of the buckets. A loop of our own is used where it beats ATen: on small tensors, whose dispatch
// costs more than the work, and on large ones if ATen has no second thread.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "lockstep/parameters/tensor_lists.hpp"
#include "lockstep/support/streaming.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline bool is_small(const at::Tensor& tensor) { return tensor.numel() <= 32768; }
inline bool runs_on_one_thread(const at::Tensor& tensor) { return is_small(tensor) || at::get_num_threads() == 1; }

inline bool are_plain_floats(const at::Tensor& to, const at::Tensor& from) {
  return to.is_cpu() && to.scalar_type() == at::kFloat && from.scalar_type() == at::kFloat && to.is_contiguous() &&
         from.is_contiguous() && !to.is_neg() && !from.is_neg() && !from._is_zerotensor();
}

/// `to = factor * from`, or `to += factor * from`. The bits do not depend on the number of threads.
inline void deposit(at::Tensor to, const at::Tensor& from, double factor, bool add) {
  const bool plain = are_plain_floats(to, from);
  if (plain && !add && runs_on_one_thread(to)) {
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

/// Deposits with one factor. On a GPU each call is a launch, so all but the CPU's quick cases wait for `flush`, and are
/// then made together. A target is deposited into once between two flushes.
class DepositQueue {
 public:
  void push(const at::Tensor& to, const at::Tensor& from, double factor, bool add) {
    if (to.is_cpu() && (are_plain_floats(to, from) || !is_small(to))) return deposit(to, from, factor, add);
    factor_ = factor;
    (add ? added_ : copied_).add(to, from);
    waiting_bytes_ += from.nbytes();
  }

  /// How much memory the waiting sources hold.
  std::size_t waiting_bytes() const { return waiting_bytes_; }

  void flush() {
    copy_all(copied_.to, copied_.from);
    if (!copied_.to.empty() && factor_ != 1) at::_foreach_mul_(copied_.to, factor_);
    if (!added_.to.empty()) at::_foreach_add_(added_.to, added_.from, factor_);
    *this = {};
  }

 private:
  CopyList copied_, added_;
  double factor_ = 1;
  std::size_t waiting_bytes_ = 0;
};

/// `to.copy_(from)`, for tensors of one shape. All but the CPU's quick case wait in `later`.
inline void transfer(const at::Tensor& to, const at::Tensor& from, CopyList& later) {
  if (are_plain_floats(to, from) && runs_on_one_thread(to)) {
    stream_into(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
  } else {
    later.add(to, from);
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
