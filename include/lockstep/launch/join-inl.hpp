// The ways to make a World.
#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "lockstep/comm/c10d/transport.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/launch/choice.hpp"
#include "lockstep/launch/store.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Finds the other ranks, and connects to them.
[[gnu::cold]] inline std::unique_ptr<Job> join_job(const Environment& environment, const Placement& place) {
  const Preferences preferences = environment.preferences();
  OpenStore store = open_store(place, preferences.timeout);
  const RankTable table =
      rendezvous(store.store, place, introduce(place, preferences, environment), preferences.timeout);
  if (!store.name.empty()) ::unlink(store.name.c_str());

  Strings machines;
  for (const RankInfo& info : table.ranks) machines.push_back(info.machine);
  auto job = std::make_unique<Job>(
      JobSetup{.preferences = preferences,
               .rank = place.rank,
               .size = place.size,
               .local_rank = table.local_rank(place.rank),
               .local_size = place.local_size < 0 ? table.neighbours(place.rank, place.size) : place.local_size,
               .machines = std::move(machines),
               .store_file = std::move(store.file),
               .store = c10::make_intrusive<c10d::PrefixStore>(table.prefix, store.store),
               .serves_store = place.rank == 0 && !place.address.empty() && !place.launcher_serves,
               .loopback = place.store_descriptor >= 0 || !environment.has("GLOO_SOCKET_IFNAME")});
  std::exchange(store.store, {})->setTimeout(job->monitor().last_resort());
  try {
    job->use(choose(table, place.rank, preferences));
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
  if (!placement && environment.ranks_to_start(1) > 1) {
    detail::fail({"LOCKSTEP_RANKS is set, but World::from_env() starts no ranks; use lockstep::launch, or torchrun"});
  }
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
