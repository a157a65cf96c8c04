// What the kernel says of this process's memory.
#pragma once

#include <cstdint>
#include <fstream>
#include <string>

#include "../common/flags.hpp"

namespace bench {

/// From a line of /proc/self/status, such as VmRSS.
inline std::int64_t status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    std::int64_t kilobytes = 0;
    if (word == field + ":" && status >> kilobytes) return 1024 * kilobytes;
  }
  examples::fail("/proc/self/status has no ", field);
}

}  // namespace bench
