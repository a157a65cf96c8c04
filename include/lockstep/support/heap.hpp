// Keeps the C library from returning each batch's memory to the kernel.
#pragma once

#include <cstddef>
#include <cstdlib>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// glibc keeps free memory up to twice the largest block that it has unmapped, counting blocks under 32 MB. Past that,
/// every batch faults its activations and gradients in anew. Freeing one such block, untouched, raises the allowance
/// to 64 MB just as freeing a tensor of that size would. Unlike mallopt, it leaves a user's own settings in force.
///
/// It changes the whole process, so only `launch` calls it.
[[gnu::cold]] inline void keep_freed_memory() {
  void* volatile block = std::malloc(std::size_t{31} << 20);  // Volatile, or the pair is optimised away.
  std::free(block);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
