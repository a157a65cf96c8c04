// What the owner of the weights knows of those that a rank holds only a piece of. sharding/ has the rest.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class WeightPieces : Immovable {
 public:
  virtual ~WeightPieces() = default;

  /// From `unshard` to `reshard`, the parameters are ordinary tensors, and their pieces may be out of date.
  virtual bool are_whole() const = 0;
  /// This rank's elements, flat. It stays the same tensor.
  virtual const at::Tensor& piece(std::size_t parameter) const = 0;

  /// Takes the pieces from the parameters, if those are whole, and frees all that has been gathered. `swapped` says
  /// whether the pieces are about to hold other weights than the trained ones.
  virtual void reshard(bool swapped) = 0;

  // The rest are collectives among the shards' ranks.

  virtual void unshard() = 0;
  /// While `work` runs, a weight is gathered when an operator needs it. `meet` must follow before any other collective.
  virtual void with_access(c10::function_ref<void()> work) = 0;
  /// Serves the others' wishes for weights, until all have come here.
  virtual void meet() = 0;
  virtual bool has_access() const = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
