// Ranks introduce themselves, and learn who runs where.
#pragma once

#include <sys/stat.h>
#include <torch/cuda.h>

#include <array>
#include <string>
#include <vector>

#include "lockstep/comm/watch.hpp"
#include "lockstep/launch/environment.hpp"
#include "lockstep/support/file.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Member {
  std::string machine;  // Equal where ranks can share memory and the loopback interface.
  std::string wishes;   // What all ranks must have in common.
  std::string visible_gpus;
  int gpus = 0;
  int local_rank = -1;
};

struct Roster {
  std::string prefix;  // Of this job's keys in the store.
  std::vector<Member> members;

  bool one_machine(Block block) const {
    for (int rank = block.first; rank < block.first + block.size; ++rank) {
      if (members[rank].machine != members[block.first].machine) return false;
    }
    return true;
  }

  /// How many of the first `ranks` ranks run on the machine of `rank`.
  int neighbours(int rank, std::size_t ranks) const {
    int count = 0;
    for (std::size_t other = 0; other < ranks; ++other)
      count += members[other].machine == members[rank].machine ? 1 : 0;
    return count;
  }

  int local_rank(int rank) const {
    return members[rank].local_rank >= 0 ? members[rank].local_rank : neighbours(rank, rank);
  }
};

[[gnu::cold]] inline Member introduce(const Placement& place, const Preferences& preferences,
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
/// prefix, and every other rank answers whichever prefix it sees until it finds its own fresh token in the roster.
[[gnu::cold]] inline Roster call_roll(const StorePointer& store, const Placement& place, const Member& self,
                                      double timeout) {
  Watch watch(store, place.rank, timeout);
  const std::string token = hex(nonce());
  const std::string hello =
      pack_strings({token, self.machine, self.wishes, self.visible_gpus, text({self.gpus, " ", self.local_rank})});
  const auto start = Clock::now();
  const auto keep_waiting = [&](const std::string& whom) {
    if (watch.store_lost()) fail({"the job's store closed while rank ", place.rank, " was joining"});
    if (seconds_since(start) > timeout) fail({watch.timed_out("joining the job", whom)});
    back_off(start);
  };

  Roster roster;
  Strings hellos;
  if (place.rank == 0) {
    roster.prefix = "lockstep/" + token;
    watch.post("lockstep/prefix", roster.prefix);
    for (hellos = {hello}; hellos.size() < static_cast<std::size_t>(place.size);) {
      const auto theirs = watch.read(text({roster.prefix, "/hello/", hellos.size()}));
      theirs ? hellos.push_back(*theirs) : keep_waiting(text({"rank ", hellos.size()}));
    }
    watch.post(roster.prefix + "/roster", pack_strings(hellos));
  }
  while (hellos.size() <= static_cast<std::size_t>(place.rank) || hellos[place.rank] != hello) {
    keep_waiting(text({"rank 0 to count it in; do all ranks agree on the world's size, each with a rank of its own?"}));
    const std::string prefix = watch.read("lockstep/prefix").value_or("");
    if (std::exchange(roster.prefix, prefix) != prefix) watch.post(text({prefix, "/hello/", place.rank}), hello);
    hellos = unpack_strings(watch.read(prefix + "/roster").value_or(""));
  }

  for (const std::string& packed : hellos) {
    const Strings fields = unpack_strings(packed);
    std::string_view numbers = fields.at(4);
    roster.members.push_back({fields[1], fields[2], fields[3], static_cast<int>(take_number(numbers)),
                              static_cast<int>(take_number(numbers))});
  }
  return roster;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
