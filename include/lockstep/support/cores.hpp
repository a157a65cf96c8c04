// How many cores this process may use.
#pragma once

#include <sched.h>

#include <algorithm>
#include <array>

#include "lockstep/support/file.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The affinity mask, or a container's quota if that is less.
[[gnu::cold]] inline int usable_cores() {
  cpu_set_t mask;
  std::int64_t cores =
      ::sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : ::sysconf(_SC_NPROCESSORS_ONLN);

  const Descriptor limit(::open("/sys/fs/cgroup/cpu.max", O_RDONLY | O_CLOEXEC));
  std::array<char, 64> content{};
  if (limit && ::read(limit.get(), content.data(), content.size() - 1) > 0) {
    std::string_view rest = content.data();
    const std::int64_t quota = take_number(rest);
    const std::int64_t period = take_number(rest, '\n');
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<std::int64_t>(cores, 1));
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
