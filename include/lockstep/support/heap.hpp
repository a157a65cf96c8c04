// When the process's memory goes back to the kernel.
#pragma once

#include <cstddef>
#include <cstdlib>

#include <sys/mman.h>
#include <unistd.h>
#include <memory>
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

inline std::size_t page_bytes() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

/// Takes the whole pages within a block out of the resident memory. Unless they are shared, they lose their contents.
///
/// Freeing a tensor does not do that. glibc 2.36 cannot even reuse its hole for another of the same size, so
/// tensors that come and go one at a time would end up as resident as all together.
inline void drop_pages(void* block, std::size_t bytes) {
  if (std::align(page_bytes(), page_bytes(), block, bytes))
    ::madvise(block, bytes - bytes % page_bytes(), MADV_DONTNEED);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
