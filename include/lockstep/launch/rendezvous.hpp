// Ranks introduce themselves, and learn who runs where.
#pragma once

#include <sys/stat.h>
#include <torch/cuda.h>

#include <array>
#include <string>
#include <vector>

#include "lockstep/comm/monitor.hpp"
#include "lockstep/launch/environment.hpp"
#include "lockstep/support/file.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct RankInfo {
  std::string machine;  // Equal where ranks can share memory and the loopback interface.
  std::string wishes;   // What all ranks must have in common.
  std::string visible_gpus;
  int gpus = 0;
  int local_rank = -1;
};

struct RankTable {
  std::string prefix;  // Of this job's keys in the store.
  std::vector<RankInfo> ranks;

  bool one_machine() const { return neighbours(0, ranks.size()) == std::ssize(ranks); }

  /// How many of the first `first` ranks run on the machine of `rank`.
  int neighbours(int rank, std::size_t first) const {
    int count = 0;
    for (std::size_t other = 0; other < first; ++other) count += ranks[other].machine == ranks[rank].machine ? 1 : 0;
    return count;
  }

  int local_rank(int rank) const {
    return ranks[rank].local_rank >= 0 ? ranks[rank].local_rank : neighbours(rank, rank);
  }
};

[[gnu::cold]] inline RankInfo introduce(const Placement& place, const Preferences& preferences,
                                        const Environment& environment) {
  std::array<char, 256> boot{};
  const Descriptor file(::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  if (!file || ::read(file.get(), boot.data(), 36) <= 0) ::gethostname(boot.data(), boot.size() - 1);
  std::string machine = text({boot.data(), " ", place.node});
  for (const char* space : {"/proc/self/ns/pid", "/proc/self/ns/net"}) {
    struct stat status{};
    if (::stat(space, &status) == 0) machine += text({" ", status.st_ino});
  }
  return {.machine = machine,
          .wishes = text({"a world of ", place.size, " with LOCKSTEP_BACKEND='", preferences.backend,
                          "' LOCKSTEP_DEVICE='", preferences.device, "' LOCKSTEP_VERIFY=", preferences.verify ? 1 : 0}),
          .visible_gpus = environment.get("CUDA_VISIBLE_DEVICES"),
          .gpus = preferences.device == "cpu" ? 0 : static_cast<int>(torch::cuda::device_count()),
          .local_rank = place.local_rank};
}

/// The store may hold the keys of an earlier attempt, as it does when torchrun restarts a job. So rank 0 draws a fresh
/// prefix, and every other rank answers whichever prefix it sees until it finds its own fresh token in the table.
[[gnu::cold]] inline RankTable rendezvous(const StorePointer& store, const Placement& place, const RankInfo& self,
                                          double timeout) {
  Monitor monitor(store, place.rank, place.size, timeout);
  const std::string token = hex(nonce());
  const std::string hello =
      pack_strings({token, self.machine, self.wishes, self.visible_gpus, text({self.gpus, " ", self.local_rank})});
  Stopwatch waited;
  const auto keep_waiting = [&](const std::string& whom) {
    if (monitor.store_lost()) fail({"the job's store closed while rank ", place.rank, " was joining"});
    if (waited.seconds() > timeout) fail({monitor.timed_out("joining the job", whom)});
    waited.pause();
  };

  RankTable table;
  Strings hellos;
  if (place.rank == 0) {
    table.prefix = "lockstep/" + token;
    monitor.post("lockstep/prefix", table.prefix);
    for (hellos = {hello}; hellos.size() < static_cast<std::size_t>(place.size);) {
      const auto theirs = monitor.read(text({table.prefix, "/hello/", hellos.size()}));
      theirs ? hellos.push_back(*theirs) : keep_waiting(text({"rank ", hellos.size()}));
    }
    monitor.post(table.prefix + "/table", pack_strings(hellos));
  }
  while (hellos.size() <= static_cast<std::size_t>(place.rank) || hellos[place.rank] != hello) {
    keep_waiting(text({"rank 0 to count it in; do all ranks agree on the world's size, each with a rank of its own?"}));
    const std::string prefix = monitor.read("lockstep/prefix").value_or("");
    if (std::exchange(table.prefix, prefix) != prefix) monitor.post(text({prefix, "/hello/", place.rank}), hello);
    hellos = unpack_strings(monitor.read(prefix + "/table").value_or(""));
  }

  for (const std::string& packed : hellos) {
    const Strings fields = unpack_strings(packed);
    std::string_view numbers = fields.at(4);
    table.ranks.push_back({fields[1], fields[2], fields[3], static_cast<int>(take_number(numbers)),
                           static_cast<int>(take_number(numbers))});
  }
  return table;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
