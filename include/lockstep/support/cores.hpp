// How many cores this process may use.
#pragma once

#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "lockstep/support/file.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The whole of a file under /proc or /sys. Empty if it cannot be read.
[[gnu::cold]] inline std::string system_file(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string content;
  std::array<char, 4096> chunk{};
  while (file) {
    const ssize_t got = ::read(file.get(), chunk.data(), chunk.size());
    if (got <= 0) break;
    content.append(chunk.data(), static_cast<std::size_t>(got));
  }
  return content;
}

/// What limits a process's use of the CPU.
struct CpuLimits {
  std::string affinity = {};     // A bit for each core that it may run on.
  int quota = 0;                 // In cores, rounded up; 0 if there is none.
  std::string quota_owner = {};  // Equal for the processes of one machine that share the quota.

  int allowed_cores() const {
    int cores = 0;
    for (const char byte : affinity) cores += std::popcount(static_cast<unsigned char>(byte));
    return std::max(cores, 1);
  }

  int usable_cores() const { return quota > 0 ? std::min(quota, allowed_cores()) : allowed_cores(); }

  bool overlaps(const CpuLimits& other) const {
    for (std::size_t i = 0; i < std::min(affinity.size(), other.affinity.size()); ++i) {
      if ((affinity[i] & other.affinity[i]) != 0) return true;
    }
    return false;
  }
};

/// Lowers `limits.quota` to that of one cgroup, of version 1 or 2.
[[gnu::cold]] inline void apply_quota(const std::string& cgroup, CpuLimits& limits) {
  std::string numbers = system_file(cgroup + "/cpu.max");
  if (numbers.empty()) numbers = system_file(cgroup + "/cpu.cfs_quota_us") + system_file(cgroup + "/cpu.cfs_period_us");
  std::replace(numbers.begin(), numbers.end(), '\n', ' ');
  std::string_view rest = numbers;
  const std::int64_t quota = take_number(rest);
  const std::int64_t period = take_number(rest);
  if (quota <= 0 || period <= 0) return;
  const auto cores = static_cast<int>(std::min<std::int64_t>((quota - 1) / period + 1, CPU_SETSIZE));
  if (limits.quota > 0 && limits.quota < cores) return;
  struct stat status{};
  ::stat(cgroup.c_str(), &status);
  limits.quota = cores;
  limits.quota_owner = text({status.st_ino});
}

/// This process's limits. Tests put a `root` before the paths of the cgroup files.
[[gnu::cold]] inline CpuLimits cpu_limits(const std::string& root = {}) {
  CpuLimits limits;
  cpu_set_t mask;
  // This fails only on a machine with more cores than the mask has bits.
  if (::sched_getaffinity(0, sizeof mask, &mask) == 0) {
    limits.affinity.assign(reinterpret_cast<const char*>(&mask), sizeof mask);
    limits.affinity.erase(limits.affinity.find_last_not_of('\0') + 1);
  } else {
    limits.affinity.assign(sizeof mask, '\xff');
  }

  const std::string cgroups = system_file(root + "/proc/self/cgroup");
  for (std::string_view lines = cgroups; !lines.empty();) {
    std::string_view path = take_until(lines, '\n');  // "id:controllers:path", with no controllers in version 2.
    take_until(path, ':');
    const std::string_view controllers = take_until(path, ':');
    if (!controllers.empty() && text({",", controllers, ","}).find(",cpu,") == std::string::npos) continue;
    // Every ancestor's quota applies too, and a container may see its own cgroup as the top one.
    for (;; path = path.substr(0, path.rfind('/'))) {
      apply_quota(text({root, "/sys/fs/cgroup/", controllers.empty() ? "" : "cpu", path}), limits);
      if (path.find('/') == std::string_view::npos) break;
    }
  }
  return limits;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
