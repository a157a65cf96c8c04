// What a policy says about itself at compile time.
#pragma once

#include <cstdint>
#include <limits>

#include "lockstep/plan/op.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// In place of a policy's number: the number is a setting, given at run time.
inline constexpr std::int64_t dynamic = std::numeric_limits<std::int64_t>::min();

/// A trainer has at most one policy in each slot, and any number in `any`.
enum class Slot : std::uint8_t {
  any,
  models,
  window,
  sync,  // An Averager, unless it is `Trait::always_global`.
  sweeps,
  state,
  clip,
  precision,
  wire,  // A Codec or a BucketCodec.
  finite,
  rate,
};

/// Which of the trainer's abilities a policy turns on. Traits combine with `|`. A trait alone says whether: a number in
/// `StepSettings` says only how many.
enum class Trait : std::uint16_t {
  none = 0,
  takes_windows = 1,           // `step` refuses a bare batch.
  always_global = 2,           // A policy in the sync slot under which all ranks share every gradient.
  reduces_each_batch = 4,      // Each pass reduces, and not only the window's last.
  shards = 8,                  // The optimizer's state is divided among consecutive ranks.
  shards_world = shards | 16,  // Those are all the ranks.
  skips_non_finite = 32,  // An op skips steps that are not finite, so no Codec or perturbation should see their values.
  needs_count = 64,       // A BucketCodec is told the sum of the counts, at the price of a small collective.
  cross_rank_loss = 128,  // The sharing ranks run their i-th passes together, so the loss may exchange tensors.
  captures_passes = 256,  // Passes are recorded as graphs and replayed.
  replicated_state = 512,  // The tensor that it saves under a parameter's name is equal wherever that parameter is.
  offers_weights = replicated_state | 1024,  // Those tensors are the weights that an import with `ema` takes.
  shards_weights = shards | reduces_each_batch | 2048,  // A rank holds only a piece of each large parameter.
  keeps_pieces = 4096,         // What it saves under a parameter's name is like that of `Step::local_parameters()`.
  reads_whole_weights = 8192,  // In its ops, so they cannot be sharded.
};

constexpr Trait operator|(Trait a, Trait b) {
  return static_cast<Trait>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

/// The hooks that a policy defines. Naming them as well is what makes a misspelt one a compiler error.
struct Hooks {
  bool before_update = false;
  bool after_step = false;
  bool save = false;
  bool load = false;
  bool configure = false;
  bool unwind = false;
};

/// A type is a policy if it has `static constexpr Declaration declaration{...}`, or for short only `hooks`.
///
/// A policy may instead hold only settings, and name a class `Algorithm` that has the declaration and all functions.
/// The trainer makes that from a reference to the settings, and keeps it.
struct Declaration {
  const char* name = nullptr;  // In messages and checkpoints. By default the type's.
  Slot slot = Slot::any;
  bool needs_settings = false;  // It has a field with no default.
  bool valid = true;            // If false, the policy's `static void refuse()` holds the static_assert that says why.
  Trait traits = Trait::none;
  Hooks hooks = {};
  detail::FixedList<Op, 12> ops = {};  // At most one for each stage, each with a `run(At<stage>, const Step&)`.
};

}}  // namespace lockstep::LOCKSTEP_ABI
