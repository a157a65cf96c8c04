// Seeding the ranks' generators.
#pragma once

#include <ATen/Context.h>

#include <cstdint>

#include "lockstep/comm/world.hpp"
#include "lockstep/support/hash.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Seeds Torch's default generators, differently on each rank and the same in every run with this `number`.
inline void seed(const World& world, std::uint64_t number) {
  // The CPU's generator reads only the low 32 bits, which an odd multiple of the rank keeps distinct.
  at::manual_seed(detail::scramble(number) + 0x9e3779b97f4a7c15U * static_cast<std::uint64_t>(world.rank()));
}

}}  // namespace lockstep::LOCKSTEP_ABI
