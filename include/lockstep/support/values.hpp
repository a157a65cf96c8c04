// Named values, for checkpoints.
#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <string>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each is a dense tensor, an integer, a double, a bool or a string. Tensors come back from a checkpoint on the CPU.
using Values = std::map<std::string, c10::IValue>;

}}  // namespace lockstep::LOCKSTEP_ABI
