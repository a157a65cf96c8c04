// Who runs where, and with which GPUs and cores.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/launch/addresses.hpp"
#include "lockstep/support/cores.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What a rank tells the others about itself.
struct RankInfo {
  std::string machine = {};       // Equal where ranks can share memory and the loopback interface.
  std::string expectations = {};  // What all ranks must have in common.
  std::string nccl_host = {};     // Equal where NCCL takes ranks to be on one host.
  Strings gpus = {};
  int local_rank = -1;
  CpuLimits cpu = {};
  std::string own_address = {};  // The two ends of its connection to a TCP store.
  std::string store_address = {};

  [[gnu::cold]] std::string pack() const {
    return pack_strings({machine, expectations, nccl_host, pack_strings(gpus), text({local_rank}), cpu.affinity,
                         text({cpu.quota}), cpu.quota_owner, own_address, store_address});
  }

  [[gnu::cold]] static RankInfo unpack(std::string_view packed) {
    const Strings fields = unpack_strings(packed);
    if (fields.size() != 10) fail({"the ranks run different versions of lockstep"});
    const auto number = [](const std::string& digits) { return parse_number<int>(digits).value_or(-1); };
    return {fields[0],         fields[1],
            fields[2],         unpack_strings(fields[3]),
            number(fields[4]), {fields[5], number(fields[6]), fields[7]},
            fields[8],         fields[9]};
  }
};

struct RankTable {
  std::string prefix;  // Of this job's keys in the store.
  std::vector<RankInfo> ranks;

  int size() const { return static_cast<int>(ranks.size()); }
  bool one_machine() const { return neighbours(0, size()) == size(); }

  /// How many of the ranks below `end` run on the machine of `rank`.
  int neighbours(int rank, int end) const {
    int count = 0;
    for (int other = 0; other < end; ++other) count += ranks[other].machine == ranks[rank].machine ? 1 : 0;
    return count;
  }

  int local_rank(int rank) const {
    return ranks[rank].local_rank >= 0 ? ranks[rank].local_rank : neighbours(rank, rank);
  }

  /// The cores that `rank` may run on, and its quota, each divided among the ranks that share them.
  [[gnu::cold]] double cores_of(int rank) const {
    const CpuLimits& own = ranks[rank].cpu;
    double on_its_cores = 1;
    double under_its_quota = 1;
    for (int other = 0; other < size(); ++other) {
      if (other == rank || ranks[other].machine != ranks[rank].machine) continue;
      on_its_cores += own.overlaps(ranks[other].cpu) ? 1 : 0;
      under_its_quota += own.quota_owner == ranks[other].cpu.quota_owner ? 1 : 0;
    }
    const double cores = own.allowed_cores() / on_its_cores;
    return own.quota > 0 ? std::min(cores, own.quota / under_its_quota) : cores;
  }

  /// The address from which `rank` reaches the store. On the store's own machine that may be loopback, and it is then
  /// the one at which the others reach it. Empty if all go by loopback.
  [[gnu::cold]] std::string routed_address(int rank) const {
    if (is_external(ranks[rank].own_address)) return ranks[rank].own_address;
    for (const RankInfo& other : ranks) {
      if (is_external(other.store_address)) return other.store_address;
    }
    return {};
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
