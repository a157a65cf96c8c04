// Gradient accumulation.
#pragma once

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A step takes a window of up to N batches.
template <std::int64_t N>
struct Accumulate {
  static constexpr std::int64_t batches = N;

  static constexpr Declaration declaration{.name = "Accumulate",
                                           .slot = Slot::window,
                                           .valid = N >= 1,
                                           .traits = N > 1 ? Trait::takes_windows : Trait::none,
                                           .hooks = {.configure = true}};
  static void refuse() {
    static_assert(N >= 1, "lockstep: a window holds at least one batch. Write Accumulate<1> or more.");
  }

  static void fields(Fields& field) { field("batches", batches); }
  static void configure(StepSettings& settings) { settings.batches = batches; }
};

template <>
struct Accumulate<dynamic> {
  std::int64_t batches = 0;

  static constexpr Declaration declaration{.name = "Accumulate",
                                           .slot = Slot::window,
                                           .needs_settings = true,
                                           .traits = Trait::takes_windows,
                                           .hooks = {.configure = true}};

  void fields(Fields& field) { field("batches", batches).at_least(1); }
  void configure(StepSettings& settings) const { settings.batches = batches; }
};

}}  // namespace lockstep::LOCKSTEP_ABI
