// Which backend and device a job uses. Every rank decides alone, from the same table, and so decides the same.
#pragma once

#include <c10/core/Device.h>

#include <set>
#include <string>

#include "lockstep/launch/rendezvous.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Features {
  bool gloo = LOCKSTEP_WITH_GLOO != 0;
  bool nccl = LOCKSTEP_WITH_NCCL != 0;
};

[[gnu::cold]] inline Choice choose(const RankTable& table, int rank, const Preferences& wanted, Features built = {}) {
  const int size = static_cast<int>(table.ranks.size());
  int without_gpu = -1;
  std::set<std::string> gpus;
  for (int peer = size - 1; peer >= 0; --peer) {
    const RankInfo& member = table.ranks[peer];
    if (member.wishes != table.ranks[0].wishes) {
      fail({"ranks disagree: rank 0 expects ", table.ranks[0].wishes, ", but rank ", peer, " expects ", member.wishes});
    }
    if (member.gpus == 0) without_gpu = peer;
    if (member.gpus > 0)
      gpus.insert(text({member.machine, " ", member.visible_gpus, " ", table.local_rank(peer) % member.gpus}));
  }
  const bool gpu_each = static_cast<int>(gpus.size()) == size;
  const bool one_machine = table.one_machine();

  if (wanted.backend == "nccl") {
    const char* const asked = "LOCKSTEP_BACKEND is nccl, but ";
    if (!built.nccl) fail({asked, "this build has no NCCL; build against a CUDA LibTorch, with the CMake target"});
    if (wanted.device == "cpu") fail({asked, "LOCKSTEP_DEVICE is cpu"});
    if (without_gpu >= 0) fail({asked, "rank ", without_gpu, " sees no GPU"});
    if (!gpu_each) fail({asked, "ranks would share a GPU; start fewer, or use gloo with LOCKSTEP_DEVICE=cuda"});
  }
  if (wanted.backend == "gloo" && !built.gloo) {
    fail({"LOCKSTEP_BACKEND is gloo, but this build has no Gloo; link the CMake target lockstep::lockstep"});
  }
  if (wanted.backend == "shm" && !one_machine) fail({"LOCKSTEP_BACKEND is shm, but the ranks run on several machines"});
  if (wanted.device == "cuda" && without_gpu >= 0)
    fail({"LOCKSTEP_DEVICE is cuda, but rank ", without_gpu, " sees no GPU"});

  Choice choice{.backend = wanted.backend};
  const bool cuda = wanted.device == "cuda" || wanted.backend == "nccl" || (wanted.backend.empty() && without_gpu < 0);
  if (cuda)
    choice.device = {c10::kCUDA, static_cast<c10::DeviceIndex>(table.local_rank(rank) % table.ranks[rank].gpus)};
  if (!choice.backend.empty()) return choice;
  if (cuda && gpu_each && built.nccl && size > 1) {
    choice.backend = "nccl";
  } else {
    choice.backend = !one_machine || (cuda && built.gloo && size > 1) ? "gloo" : "shm";
  }
  return choice;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
