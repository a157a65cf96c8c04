// A policy with its type erased, so that all which runs a step is compiled once.
#pragma once

#include <cstdint>

#include "lockstep/extend/fields.hpp"
#include "lockstep/extend/step.hpp"
#include "lockstep/plan/plan.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Each function takes `policy` first, and is null if the policy lacks it.
struct PolicyHandle {
  void* policy = nullptr;
  const char* name = "";  // Empty for what is the default anyway.
  Trait traits = Trait::none;

  void (*fields)(void*, Fields&) = nullptr;
  void (*configure)(void*, StepSettings&) = nullptr;
  void (*run)(void*, Stage, const Step&) = nullptr;
  void (*unwind)(void*) = nullptr;
  Values (*save)(void*, const Step&) = nullptr;
  void (*load)(void*, const Step&, const Values&) = nullptr;

  // A Codec's.
  void (*reduce)(void*, const Step&, const NamedTensors&) = nullptr;
  void (*conclude)(void*, bool) = nullptr;
  BucketCodecHandle bucket_codec = {};

  // An Averager's.
  std::int64_t (*sharing)(const void*, std::int64_t) = nullptr;
  std::int64_t (*next_meeting)(const void*, std::int64_t) = nullptr;
  bool (*average)(void*, const Step&) = nullptr;
  void (*synchronize)(void*, const Step&) = nullptr;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
