// All that a policy is written against.
#pragma once

#include "lockstep/extend/averager.hpp"
#include "lockstep/extend/codec.hpp"
#include "lockstep/extend/fields.hpp"
#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/extend/step.hpp"
#include "lockstep/plan/declaration.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Fills no slot, and may be repeated: the other arm of a `std::conditional_t`.
struct None {};

}}  // namespace lockstep::LOCKSTEP_ABI
