// The ways to make a World.
#pragma once

#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "lockstep/comm/c10d/transport.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/launch/choice.hpp"
#include "lockstep/launch/one_job.hpp"
#include "lockstep/launch/rendezvous.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Gloo goes by the host's name, which many systems resolve to a loopback address. Empty if that name will do.
[[gnu::cold]] inline std::string gloo_address(const RankTable& table, int rank, const Environment& environment) {
  if (table.one_machine() || environment.has("GLOO_SOCKET_IFNAME")) return {};
  const std::string routed = table.routed_address(rank);
  return routed.empty() || is_external(own_address_of(host_name())) ? "" : own_address_of(routed);
}

/// Says why the job does not use a GPU or NCCL, although the user may expect it to.
[[gnu::cold]] inline void print_notice(const Environment& environment, const Choice& choice) {
  if (!choice.notice.empty()) {
    warn({choice.notice});
  } else if (choice.device.is_cpu() && !environment.has("LOCKSTEP_DEVICE") && ::access("/dev/nvidiactl", F_OK) == 0) {
    warn(
        {"using the CPU, because LibTorch sees no GPU on this machine: it is a CPU build, is too new for the driver, "
         "or CUDA_VISIBLE_DEVICES hides them all"});
  }
}

/// However it ends, this leaves no file behind.
[[gnu::cold]] inline RankTable exchange_rank_table(const Environment& environment, const Placement& place,
                                                   const OpenStore& store) {
  const auto remove_file = c10::make_scope_exit([&] {
    if (!store.file_name.empty()) ::unlink(store.file_name.c_str());
  });
  return Rendezvous(store, place, environment.preferences().timeout).run(introduce(place, environment, store));
}

/// Finds the other ranks, and connects to them.
[[gnu::cold]] inline std::unique_ptr<Job> join_job(const Environment& environment, const Placement& place) {
  const Preferences preferences = environment.preferences();
  const NewSockets sockets;
  OpenStore store = open_store(place, preferences.timeout);
  const RankTable table = exchange_rank_table(environment, place, store);
  if (table.one_machine() && !place.address.empty() && !place.launcher_serves)
    store = move_to_loopback(store, place, table.prefix, preferences.timeout);
  sockets.hide_from_children();

  Strings machines;
  machines.reserve(table.ranks.size());
  for (const RankInfo& info : table.ranks) machines.push_back(info.machine);
  auto job = std::make_unique<Job>(
      JobSetup{.preferences = preferences,
               .rank = place.rank,
               .size = place.size,
               .local_rank = table.local_rank(place.rank),
               .local_size = place.local_size < 0 ? table.neighbours(place.rank, table.size()) : place.local_size,
               .machines = std::move(machines),
               .cores = table.cores_of(place.rank),
               .store = c10::make_intrusive<c10d::PrefixStore>(table.prefix, store.store),
               .store_socket = store.socket,
               .serves_store = place.serves_store(),
               .loopback = place.store_descriptor >= 0 || !environment.has("GLOO_SOCKET_IFNAME"),
               .gloo_address = gloo_address(table, place.rank, environment)});
  store.store->setTimeout(job->monitor().last_resort());
  try {
    job->use(choose(table, place.rank, preferences));
    if (place.rank == 0) print_notice(environment, job->choice());
    job->world();
  } catch (...) {
    job->fail_here();
    job->leave();
    throw;
  }
  return job;
}

}  // namespace detail

LOCKSTEP_INLINE World World::from_env() {
  const detail::Environment environment;
  const auto placement = environment.placement(::getppid());
  detail::require_one_job(environment, placement);
  if (environment.ranks_to_start(1, placement) > 1) {
    detail::fail({"LOCKSTEP_RANKS is set, but World::from_env() starts no ranks; use lockstep::launch, or torchrun"});
  }
  if (placement && placement->size > 1) detail::Environment::mark_taken(*placement);
  return World(detail::join_job(environment, placement.value_or(detail::Placement{})));
}

LOCKSTEP_INLINE World World::single(at::Device device) {
  auto job = std::make_unique<detail::Job>(detail::JobSetup{.preferences = detail::Environment().preferences()});
  job->use({"shm", device});
  return World(std::move(job));
}

LOCKSTEP_INLINE World::World(const c10::intrusive_ptr<c10d::Backend>& backend, at::Device device) {
  if (!backend) detail::fail({"the c10d backend is null"});
  job_ = std::make_unique<detail::Job>(detail::JobSetup{.preferences = detail::Environment().preferences(),
                                                        .rank = backend->getRank(),
                                                        .size = backend->getSize(),
                                                        .local_rank = backend->getRank(),
                                                        .local_size = backend->getSize()});
  job_->use({backend->getBackendName(), device});
  detail::BackendTraits traits{.owned = false};
  if (this->backend().starts_with("nccl")) {
    if (!device.is_cuda()) detail::fail({"an NCCL backend needs this rank's GPU as the World's device"});
    traits.stream_device = this->device();
  }
  job_->adopt(std::make_unique<detail::C10dTransport>(backend, traits, job_->monitor(), job_->world_log()));
}

}}  // namespace lockstep::LOCKSTEP_ABI
