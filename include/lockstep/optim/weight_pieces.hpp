// What the owner of the weights knows of those that a rank holds only a piece of. sharding/ has the rest.
#pragma once

#include <c10/util/FunctionRef.h>
#include <functional>
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// It has no virtual functions, for the reason in support/on_demand.hpp.
struct WeightPieces {
  /// By parameter: this rank's elements, flat, if it is sharded. Each stays the same tensor.
  Tensors own = {};
  /// From `unshard` to `reshard`, the parameters are ordinary tensors, and their pieces may be out of date.
  bool are_whole = true;
  bool has_access = false;

  /// Takes the pieces from the parameters, if those are whole, and frees all that has been gathered. `swapped` says
  /// whether the pieces are about to hold other weights than the trained ones.
  std::function<void(bool swapped)> reshard;

  // The rest are collectives among the shards' ranks.
  std::function<void()> unshard;
  /// While `work` runs, a weight is gathered when an operator needs it. `finish_gathering` must follow before any other
  /// collective.
  std::function<void(c10::function_ref<void()> work)> with_access;
  /// Serves the others' wishes for weights, until all have come here.
  std::function<void()> finish_gathering;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
