// Group and Work: checks the arguments, and passes them to the communicator.
#pragma once

#include <ATen/MemoryOverlap.h>

#include "lockstep/comm/job.hpp"
#include "lockstep/compat/storage.hpp"
#include "lockstep/extend/group.hpp"
#include "lockstep/parameters/tensor_lists.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

inline void require_contiguous(const at::Tensor& tensor, const char* method) {
  require_dense(tensor, method);
  if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg())
    fail({method, " works in place, and needs a contiguous tensor; this ", shape_of(tensor), " is not"});
}

/// The types that every transport can add.
inline bool summable(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16 || type == at::kInt ||
         type == at::kLong || type == at::kChar || type == at::kByte;
}

inline void require_summable(const at::Tensor& tensor, const char* method) {
  require_contiguous(tensor, method);
  if (summable(tensor.scalar_type())) return;
  fail({method, " adds floats of 16 to 64 bits and integers of 8, 32 or 64, but got ", shape_of(tensor)});
}

inline void require_bounds(const at::Tensor& flat, at::IntArrayRef bounds, int members, const char* method) {
  if (std::ssize(bounds) == members + 1 && bounds.front() == 0 && bounds.back() == flat.numel() &&
      std::is_sorted(bounds.begin(), bounds.end()))
    return;
  fail({method, " needs ", members + 1, " bounds that rise from 0 to the tensor's ", flat.numel(), " elements"});
}

inline void require_member(int member, int members, const char* method) {
  if (member < 0 || member >= members) fail({method, " names member ", member, " in a group of ", members});
}

inline std::vector<std::int64_t> equal_bounds(const at::Tensor& flat, int members, const char* method) {
  require_contiguous(flat, method);
  if (flat.numel() % members != 0)
    fail({method, " cannot cut ", flat.numel(), " elements into ", members, " equal parts; pass the bounds"});
  std::vector<std::int64_t> bounds(members + 1);
  for (int member = 0; member <= members; ++member) bounds[member] = flat.numel() / members * member;
  return bounds;
}

inline std::uint64_t shape_hash(const at::Tensor& tensor) {
  Hash hash;
  return add_shape(hash, tensor).value();
}

/// A view that every transport can carry: flat, and as bytes if its type is a rare one.
inline at::Tensor flat_view(const at::Tensor& dense) {
  const at::Tensor flat = dense.detach().as_strided({dense.numel()}, {1});
  return summable(flat.scalar_type()) ? flat : flat.view(at::kByte);
}

inline Work submit_dense(Communicator& communicator, Collective::Kind kind, const at::Tensor& dense,
                         at::IntArrayRef bounds, const Label& label) {
  mark_changed(dense);
  if (!communicator.communicates()) return {};
  if (dense.numel() == 0) return communicator.barrier(label, shape_hash(dense));
  const at::Tensor flat = kind == Collective::Kind::all_to_all ? as_bytes(dense.detach()) : flat_view(dense);
  std::vector<std::int64_t> scaled = bounds.vec();
  for (std::int64_t& bound : scaled) bound *= flat.numel() / dense.numel();
  return communicator.submit({kind, flat, label, scaled, shape_hash(dense)});
}

}  // namespace detail

LOCKSTEP_INLINE void Work::wait() {
  if (!state_ || state_->finished) return;
  if (!state_->owner) detail::fail({"the Work of ", state_->what, " was waited for after its World had ended"});
  state_->owner->wait(*state_);
}

// NOLINTNEXTLINE(modernize-pass-by-value)
LOCKSTEP_INLINE Group::Group(detail::Communicator& communicator, const detail::Label& context)
    : communicator_(&communicator), context_(context) {}

LOCKSTEP_INLINE int Group::rank() const { return communicator_->rank(); }
LOCKSTEP_INLINE int Group::size() const { return communicator_->size(); }

LOCKSTEP_INLINE int Group::world_rank(int member) const {
  detail::require_member(member, size(), "group.world_rank()");
  return communicator_->world_ranks()[member];
}

LOCKSTEP_INLINE Work Group::all_reduce(const at::Tensor& dense, const char* purpose) const {
  const char* const method = "group.all_reduce()";
  const detail::Label label = label_for(method, purpose);
  detail::require_summable(dense, method);
  communicator_->job().refuse_copied_buffer(dense, method);
  return submit_dense(*communicator_, detail::Collective::Kind::all_reduce, dense, {}, label);
}

LOCKSTEP_INLINE Work Group::reduce_scatter(const at::Tensor& flat, at::IntArrayRef bounds, const char* purpose) const {
  const char* const method = "group.reduce_scatter()";
  const detail::Label label = label_for(method, purpose);
  detail::require_summable(flat, method);
  detail::require_bounds(flat, bounds, size(), method);
  communicator_->job().refuse_copied_buffer(flat, method);
  return submit_dense(*communicator_, detail::Collective::Kind::reduce_scatter, flat, bounds, label);
}

LOCKSTEP_INLINE Work Group::reduce_scatter(const at::Tensor& flat, const char* purpose) const {
  return reduce_scatter(flat, detail::equal_bounds(flat, size(), "group.reduce_scatter()"), purpose);
}

LOCKSTEP_INLINE Work Group::all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const char* purpose) const {
  const char* const method = "group.all_gather()";
  const detail::Label label = label_for(method, purpose);
  detail::require_contiguous(flat, method);
  detail::require_bounds(flat, bounds, size(), method);
  return submit_dense(*communicator_, detail::Collective::Kind::all_gather, flat, bounds, label);
}

LOCKSTEP_INLINE Work Group::all_gather(const at::Tensor& flat, const char* purpose) const {
  return all_gather(flat, detail::equal_bounds(flat, size(), "group.all_gather()"), purpose);
}

LOCKSTEP_INLINE Work Group::all_to_all(const at::Tensor& flat, const char* purpose) const {
  const char* const method = "group.all_to_all()";
  const detail::Label label = label_for(method, purpose);
  detail::equal_bounds(flat, size(), method);
  return submit_dense(*communicator_, detail::Collective::Kind::all_to_all, flat, {}, label);
}

LOCKSTEP_INLINE Work Group::broadcast(const at::Tensor& dense, int root, const char* purpose) const {
  const char* const method = "group.broadcast()";
  const detail::Label label = label_for(method, purpose);
  detail::require_contiguous(dense, method);
  detail::require_member(root, size(), method);
  return submit_dense(*communicator_, detail::Collective::Kind::all_gather, dense,
                      communicator_->broadcast_bounds(dense.numel(), root), label);
}

LOCKSTEP_INLINE Work Group::exchange(const at::Tensor& send, const at::Tensor& receive, int peer,
                                     const char* purpose) const {
  const char* const method = "group.exchange()";
  const detail::Label label = label_for(method, purpose);
  detail::require_contiguous(send, method);
  detail::require_contiguous(receive, method);
  detail::require_member(peer, size(), method);
  detail::mark_changed(receive);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  at::Tensor outgoing = detail::flat_view(send);
  const at::Tensor incoming = detail::flat_view(receive);
  if (at::get_overlap_status(outgoing, incoming) != at::MemOverlapStatus::No) outgoing = outgoing.clone();

  if (peer == rank()) {
    if (detail::shape_hash(send) != detail::shape_hash(receive))
      detail::fail({method, " with oneself sends ", detail::shape_of(send), " into ", detail::shape_of(receive)});
    incoming.copy_(outgoing);
    return {};
  }
  // Both members hash the lower one's message first.
  const bool lower = rank() < peer;
  detail::Hash shapes;
  shapes.word(detail::shape_hash(lower ? send : receive)).word(detail::shape_hash(lower ? receive : send));
  const std::vector<int> pair{world_rank(lower ? rank() : peer), world_rank(lower ? peer : rank())};
  return communicator_->job().group(pair, label).swap(outgoing, incoming, label, shapes.value());
}

LOCKSTEP_INLINE detail::Label Group::label_for(const char* method, const char* purpose) const {
  communicator_->job().forbid_in_loss(method);
  detail::Label label = context_;
  label.what = purpose && *purpose ? purpose : method;
  return label;
}

}}  // namespace lockstep::LOCKSTEP_ABI
