// What a list of policies asks for, as a plain value.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// In place of a policy's number: the number is a setting, given at run time.
inline constexpr std::int64_t dynamic = std::numeric_limits<std::int64_t>::min();

namespace detail {

/// A slot holds one policy, but for `none` and `hooks`, which hold any number.
enum class Slot : std::uint8_t {
  none,
  hooks,
  models,
  window,
  sync,
  sweeps,
  state,
  clip,
  precision,
  wire,
  finite,
  rate
};
inline constexpr std::size_t slot_count = static_cast<std::size_t>(Slot::rate) + 1;

enum class Sync : std::uint8_t { every, every_batch, local, post_local, diloco };
enum class Sweeps : std::uint8_t { one, sam, global_sam };
enum class Precision : std::uint8_t { full, bfloat16, float16, unsupported };

/// Why a list of policies is refused.
enum class Fault : std::uint8_t {
  none,
  // Seen in one type.
  unknown_type,
  module_not_holder,
  frozen_outside_wrapped,
  not_a_model,
  nothing_trained,
  hook_missing,
  hook_undeclared,
  hook_signature,
  policy_repeated,
  // Seen in the spec.
  two_models,
  slot_taken,
  empty_window,
  bad_period,
  bad_warmup,
  bad_precision,
  sharded_local,
  // Seen in the use of a trainer.
  no_model,
  stray_setting,
  setting_repeated,
  setting_missing,
  loss_signature,
  batch_for_window,
  absent_policy,
};

struct Spec {
  std::array<int, slot_count> taken{};
  Fault fault = Fault::none;  // The first that a single type showed.

  std::int64_t batches = 1;
  std::int64_t period = 1;
  std::int64_t warmup = 0;
  Sync sync = Sync::every;
  Sweeps sweeps = Sweeps::one;
  Precision autocast = Precision::full;
  Precision wire = Precision::full;
  bool sharded = false;
  bool clip = false;
  bool skip_non_finite = false;
  bool schedule = false;
  bool before_update = false;
  bool veto = false;
  bool after_step = false;

  constexpr void take(Slot slot) { ++taken[static_cast<std::size_t>(slot)]; }
  constexpr int count(Slot slot) const { return taken[static_cast<std::size_t>(slot)]; }
  constexpr void refuse(Fault found) { fault = fault == Fault::none ? found : fault; }

  constexpr bool local() const { return sync != Sync::every && sync != Sync::every_batch; }
  constexpr bool scales_loss() const { return autocast == Precision::float16; }
  constexpr bool skips_overflow() const { return skip_non_finite || scales_loss(); }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
