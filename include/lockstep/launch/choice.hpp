// Which backend and device a job uses. Every rank decides alone, from the same table, and so decides the same.
#pragma once

#include <c10/core/Device.h>

#include <map>
#include <string>
#include <vector>

#include "lockstep/comm/preferences.hpp"
#include "lockstep/launch/rank_table.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Features {
  bool gloo = LOCKSTEP_WITH_GLOO != 0;
  bool nccl = LOCKSTEP_WITH_NCCL != 0;
};

struct GpuAssignment {
  std::vector<int> indices;  // By rank, among the GPUs that it sees.
  std::string conflict;      // Names two ranks that NCCL would find on one GPU; empty if there are none.
};

/// Gives each rank the GPU of its local rank's number, or else counts only among the ranks that see the same GPUs.
[[gnu::cold]] inline GpuAssignment assign_gpus(const RankTable& table, bool by_local_rank) {
  GpuAssignment assignment;
  std::map<std::string, std::string> users;
  for (int rank = 0; rank < table.size(); ++rank) {
    const RankInfo& info = table.ranks[rank];
    int turn = by_local_rank ? table.local_rank(rank) : 0;
    for (int other = 0; !by_local_rank && other < rank; ++other)
      turn += table.ranks[other].nccl_host == info.nccl_host && table.ranks[other].gpus == info.gpus ? 1 : 0;
    const int index = assignment.indices.emplace_back(turn % static_cast<int>(info.gpus.size()));
    std::string& user = users[text({info.nccl_host, " ", info.gpus[index]})];
    if (!user.empty() && assignment.conflict.empty())
      assignment.conflict = text({"ranks would share a GPU (", user, " and ", rank, ")"});
    user = text({rank});
  }
  return assignment;
}

/// Every rank must see a GPU.
[[gnu::cold]] inline GpuAssignment assign_gpus(const RankTable& table) {
  GpuAssignment usual = assign_gpus(table, /*by_local_rank=*/true);
  if (usual.conflict.empty()) return usual;
  GpuAssignment other = assign_gpus(table, /*by_local_rank=*/false);
  return other.conflict.empty() ? std::move(other) : std::move(usual);
}

[[gnu::cold]] inline void require_same_expectations(const RankTable& table) {
  for (int rank = 1; rank < table.size(); ++rank) {
    if (table.ranks[rank].expectations == table.ranks[0].expectations) continue;
    fail({"ranks disagree: rank 0 expects ", table.ranks[0].expectations, ", but rank ", rank, " expects ",
          table.ranks[rank].expectations});
  }
}

[[gnu::cold]] inline Choice choose(const RankTable& table, int rank, const Preferences& wanted, Features built = {}) {
  require_same_expectations(table);
  std::string no_gpu;
  bool any_gpu = false;
  for (int peer = table.size() - 1; peer >= 0; --peer) {
    if (table.ranks[peer].gpus.empty()) no_gpu = text({"rank ", peer, " sees no GPU"});
    any_gpu = any_gpu || !table.ranks[peer].gpus.empty();
  }
  const GpuAssignment gpus = no_gpu.empty() ? assign_gpus(table) : GpuAssignment{};
  const std::string no_nccl =
      built.nccl ? gpus.conflict : "this build has no NCCL; build against a CUDA LibTorch, with the CMake target";

  if (wanted.backend == "nccl") {
    const char* const asked = "LOCKSTEP_BACKEND is nccl, but ";
    if (!built.nccl) fail({asked, no_nccl});
    if (wanted.device == "cpu") fail({asked, "LOCKSTEP_DEVICE is cpu"});
    if (!no_gpu.empty()) fail({asked, no_gpu});
    if (!no_nccl.empty()) fail({asked, no_nccl, "; start fewer, or use gloo with LOCKSTEP_DEVICE=cuda"});
  }
  if (wanted.backend == "gloo" && !built.gloo) {
    fail({"LOCKSTEP_BACKEND is gloo, but this build has no Gloo; link the CMake target lockstep::lockstep"});
  }
  if (wanted.backend == "shm" && !table.one_machine())
    fail({"LOCKSTEP_BACKEND is shm, but the ranks run on several machines"});
  if (wanted.device == "cuda" && !no_gpu.empty()) fail({"LOCKSTEP_DEVICE is cuda, but ", no_gpu});

  Choice choice{.backend = wanted.backend};
  const bool cuda = wanted.device == "cuda" || wanted.backend == "nccl" ||
                    (wanted.backend.empty() && wanted.device.empty() && no_gpu.empty());
  if (cuda) {
    choice.device = {c10::kCUDA, static_cast<c10::DeviceIndex>(gpus.indices[rank])};
  } else if (any_gpu && wanted.device.empty()) {
    choice.notice = text(
        {"using the CPU, because ",
         no_gpu.empty() ? text({"LOCKSTEP_BACKEND is ", wanted.backend, " and LOCKSTEP_DEVICE is not cuda"}) : no_gpu});
  }
  if (!choice.backend.empty()) return choice;

  const bool several_on_gpus = cuda && table.size() > 1;
  if (several_on_gpus && no_nccl.empty()) {
    choice.backend = "nccl";
  } else {
    choice.backend = !table.one_machine() || (several_on_gpus && built.gloo) ? "gloo" : "shm";
    if (several_on_gpus) choice.notice = text({"using ", choice.backend, " and not NCCL, because ", no_nccl});
  }
  return choice;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
