// Collectives among some of the ranks, each with a handle to wait for.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "lockstep/support/label.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

class Communicator;
struct WorkState;

}  // namespace detail

/// A handle to one collective. Its tensors may be neither read nor written until `wait` has returned.
///
/// Copies share the collective. It keeps its tensors alive, may outlive a step, and may be waited for in any order and
/// more than once. Dropping it neither communicates nor blocks, and leaves the result unspecified.
class Work {
 public:
  /// One that is already complete.
  Work() = default;

  /// On a GPU this orders the current stream, and may leave the host running ahead.
  void wait();

 private:
  friend class detail::Communicator;
  std::shared_ptr<detail::WorkState> state_;
};

/// Some ranks of a World, numbered from 0 in the World's order. A cheap handle, valid for as long as the World is.
///
/// All members start the same collectives in the same order, from one thread; those that do not get an error that
/// names each one's `purpose`. Collectives work in place, on contiguous tensors, and record no gradient.
class Group {
 public:
  /// `context` gives the step, facts and explanation of every label.
  Group(detail::Communicator& communicator, const detail::Label& context);

  int rank() const;
  int size() const;
  int world_rank(int member) const;

  /// Every member gets the sum, bit for bit the same.
  [[nodiscard]] Work all_reduce(const at::Tensor& dense, const char* purpose) const;

  /// Member m gets the sum of the elements [bounds[m], bounds[m + 1]). Its other elements become unspecified.
  [[nodiscard]] Work reduce_scatter(const at::Tensor& flat, at::IntArrayRef bounds, const char* purpose) const;
  /// The same, with equal parts.
  [[nodiscard]] Work reduce_scatter(const at::Tensor& flat, const char* purpose) const;

  /// Every member gets the elements [bounds[m], bounds[m + 1]) from member m.
  [[nodiscard]] Work all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const char* purpose) const;
  /// The same, with equal parts.
  [[nodiscard]] Work all_gather(const at::Tensor& flat, const char* purpose) const;

  /// Of equal parts, the m-th goes to member m, and what that member sends takes its place.
  [[nodiscard]] Work all_to_all(const at::Tensor& flat, const char* purpose) const;

  /// Every member gets the tensor of member `root`.
  [[nodiscard]] Work broadcast(const at::Tensor& dense, int root, const char* purpose) const;

  /// Sends `send` to member `peer`, and fills `receive` with what that member sends. No other member takes part, and
  /// `peer` may be this one. The call itself may wait for the peer's, so members must pair up.
  [[nodiscard]] Work exchange(const at::Tensor& send, const at::Tensor& receive, int peer, const char* purpose) const;

 private:
  detail::Label label_for(const char* method, const char* purpose) const;

  detail::Communicator* communicator_;
  detail::Label context_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
