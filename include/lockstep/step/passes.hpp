// What a step is given: its batches and its loss, with their types erased, and what `fit` adds.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "lockstep/extend/loss.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Runs the halves of a pass in place of the loss and of autograd. A trainer that has none compiles none.
struct PassCapture {
  /// Calls a loss under the guards of a forward.
  using ForwardGuards = c10::function_ref<LossSum(c10::function_ref<LossSum()>)>;

  /// Returns whether it takes this step's passes.
  c10::function_ref<bool()> begin_step;
  /// The result has no history, and is valid until the next forward.
  c10::function_ref<LossSum(std::size_t batch, ForwardGuards guards)> forward;
  /// The gradient of `seed` times the total, by parameter, and undefined for an unused one. The tensors are dense, may
  /// be changed in place, and are valid until the next forward.
  c10::function_ref<Tensors(double seed)> backward;
};

/// How many rows a batch of a window has, if its tensors tell.
using RowsOfBatch = c10::function_ref<std::optional<std::int64_t>(std::size_t)>;

/// A window.
struct Passes {
  std::size_t count = 0;
  c10::function_ref<LossSum(std::size_t)> forward;
  const PassCapture* capture = nullptr;
  RowsOfBatch rows = {};  // If given, a bare mean counts once for each row.
};

/// Flags that one rank raises and all obey. They travel with a step's counts, at no extra collective.
using RequestFlags = std::array<bool, 5>;

/// What `fit` adds to a step. Each call is made once, at the same place among the collectives on all ranks.
struct FitExtras {
  RowsOfBatch rows = {};
  RequestFlags* requests = nullptr;                 // This rank's, which become those of all sharing ranks.
  c10::function_ref<void()> during_reduction = {};  // The passes are over, and the last gradients are on their way.
  c10::function_ref<void()> before_update = {};     // All that precedes it is done, whether or not it is skipped.
};

struct BatchContents {
  Tensors tensors;
  std::vector<std::int64_t> lengths;  // Of its arrays and vectors.
};

/// What tells one loss, on one type of batch, from another.
struct LossIdentity {
  const void* types = nullptr;
  std::uintptr_t function = 0;
  std::string_view bytes = {};
};

/// A copy of a loss and of a batch's structure, which takes that batch's tensors. It outlives their step.
using KeptLoss = std::function<LossSum(const Tensors&)>;

/// What capturing needs to know of a window, beyond its `Passes`.
struct BatchAccess {
  LossIdentity loss;
  c10::function_ref<BatchContents(std::size_t)> contents;
  /// The loss of a batch that has these tensors in place of its own.
  c10::function_ref<LossSum(std::size_t, const Tensors&)> forward;
  c10::function_ref<KeptLoss(std::size_t)> keep;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
