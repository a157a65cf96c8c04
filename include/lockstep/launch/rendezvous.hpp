// Ranks introduce themselves, and learn who runs where.
#pragma once

#include <sys/stat.h>

#include <string>
#include <utility>

#include "lockstep/comm/monitor.hpp"
#include "lockstep/compat/nccl.hpp"
#include "lockstep/launch/rank_table.hpp"
#include "lockstep/launch/store.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline RankInfo introduce(const Placement& place, const Environment& environment,
                                        const OpenStore& store) {
  const Preferences preferences = environment.preferences();
  const std::string boot = system_file("/proc/sys/kernel/random/boot_id");
  std::string machine = text({boot.empty() ? host_name() : boot, " ", place.node});
  for (const char* space : {"/proc/self/ns/pid", "/proc/self/ns/net"}) {
    struct stat status{};
    if (::stat(space, &status) == 0) machine += text({" ", status.st_ino});
  }
  const std::string nccl_host = environment.has("NCCL_HOSTID") ? environment.get("NCCL_HOSTID") : host_name() + boot;
  return {.machine = hex(Hash().bytes(machine).value()),
          .expectations =
              text({"a world of ", place.size, " with LOCKSTEP_BACKEND='", preferences.backend, "' LOCKSTEP_DEVICE='",
                    preferences.device, "' LOCKSTEP_VERIFY=", preferences.verify ? 1 : 0}),
          .nccl_host = hex(Hash().bytes(nccl_host).value()),
          .gpus = preferences.device == "cpu" ? Strings{} : visible_gpus(),
          .local_rank = place.local_rank,
          .cpu = cpu_limits(),
          .own_address = store.own_address,
          .store_address = store.store_address};
}

/// The store may hold the keys of an earlier attempt, as it does when torchrun restarts a job. So rank 0 draws a fresh
/// prefix, and every other rank answers whichever prefix it sees until it finds its own fresh token in the table.
class Rendezvous {
 public:
  static constexpr const char* prefix_key = "lockstep/prefix";

  Rendezvous(const OpenStore& store, const Placement& place, double timeout)
      : place_(place), monitor_(store.store, place.rank, place.size, timeout), hint_(place.hint + store.hint) {}

  [[gnu::cold]] RankTable run(const RankInfo& self) {
    const std::string hello = hex(nonce()) + self.pack();
    RankTable table;
    for (const std::string& theirs : place_.rank == 0 ? collect(hello) : answer(hello))
      table.ranks.push_back(RankInfo::unpack(std::string_view(theirs).substr(hex(0).size())));
    table.prefix = prefix_;
    return table;
  }

 private:
  [[gnu::cold]] Strings collect(const std::string& hello) {
    prefix_ = "lockstep/" + hex(nonce());
    monitor_.post(prefix_key, prefix_);
    if (monitor_.read(nccl_dump_key)) monitor_.store()->deleteKey(nccl_dump_key);
    Strings hellos{hello};
    while (std::ssize(hellos) < place_.size) {
      const bool ended = has_ended(std::ssize(hellos));
      if (const auto theirs = monitor_.read(text({prefix_, "/hello/", hellos.size()}))) {
        hellos.push_back(*theirs);
      } else {
        keep_waiting(std::ssize(hellos), ended, "");
      }
    }
    monitor_.post(prefix_ + "/table", pack_strings(hellos));
    require_store();
    return hellos;
  }

  [[gnu::cold]] Strings answer(const std::string& hello) {
    for (;;) {
      const bool ended = has_ended(0);
      const std::string prefix = monitor_.read(prefix_key).value_or("");
      if (std::exchange(prefix_, prefix) != prefix) monitor_.post(text({prefix, "/hello/", place_.rank}), hello);
      Strings hellos = unpack_strings(monitor_.read(prefix + "/table").value_or(""));
      if (place_.rank < std::ssize(hellos) && hellos[place_.rank] == hello) return hellos;
      keep_waiting(0, ended, " to count it in; do all ranks agree on the world's size, each with a rank of its own?");
    }
  }

  /// Only our own launcher says so. To be asked before the last look for what that rank should have posted.
  bool has_ended(std::int64_t rank) { return place_.store_descriptor >= 0 && monitor_.is_gone(rank); }

  void require_store() const {
    if (!monitor_.store_failure().empty()) fail({monitor_.store_failure()});
    if (monitor_.store_lost()) fail({"the job's store closed while rank ", place_.rank, " was joining"});
  }

  [[gnu::cold]] void keep_waiting(std::int64_t peer, bool ended, const char* detail) {
    require_store();
    if (ended) fail({"rank ", peer, " ended while rank ", place_.rank, " was joining the job"});
    const std::string whom = text({"rank ", peer, detail, hint_});
    if (waited_.seconds() > monitor_.timeout()) fail({monitor_.timed_out("joining the job", whom)});
    if (waited_.seconds() > seconds_before_reminder(monitor_.timeout()) && !std::exchange(reminded_, true))
      warn({"rank ", place_.rank, " of ", place_.size, " is still waiting for ", whom});
    waited_.pause();
  }

  const Placement& place_;
  Monitor monitor_;
  std::string hint_;
  std::string prefix_;
  Stopwatch waited_;
  bool reminded_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
