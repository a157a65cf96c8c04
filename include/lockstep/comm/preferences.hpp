// What the user has asked of a job, and what it then uses.
#pragma once

#include <c10/core/Device.h>

#include <string>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Sums of this many one-byte digits are exact in a float, which the reduction of counts relies on.
inline constexpr int max_ranks = 65536;

struct Preferences {
  std::string backend = {};  // Empty for the default.
  std::string device = {};
  double timeout = 1800;
  bool verify = false;
  bool tune_malloc = true;
};

struct Choice {
  std::string backend;
  c10::Device device = c10::kCPU;
  std::string notice = {};  // Why a GPU or NCCL was passed over, if one was.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
