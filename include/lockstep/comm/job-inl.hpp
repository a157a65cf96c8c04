// All that a World owns: connecting its groups, and ending them.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <numeric>
#include <thread>

#include "lockstep/comm/c10d/backends.hpp"
#include "lockstep/comm/descriptors.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/comm/shm/transport.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline std::vector<int> consecutive(int first, int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), first);
  return ranks;
}

LOCKSTEP_INLINE Job::Job(JobSetup setup)
    : setup_(std::move(setup)),
      monitor_(setup_.store, rank(), size(), preferences().timeout, setup_.store_socket),
      world_log_(&monitor_.add_group(consecutive(0, size()))),
      alone_(std::make_unique<Communicator>(*this, monitor_.add_group({rank()}), nullptr, nullptr)) {
  fill_standard_streams();
}

LOCKSTEP_INLINE Job::~Job() {
  const bool failed = !monitor_.failure().empty() || std::uncaught_exceptions() != exceptions_;
  // An orderly shutdown of NCCL would wait for a peer that has failed.
  if (!failed && !left_ && choice_.backend == "nccl") peer_failed_ = monitor_.read("failure").has_value();
  if (failed || peer_failed_) abandon_groups();
}

LOCKSTEP_INLINE void Job::abandon_groups() {
  // NCCL's communicators can deadlock if they are aborted one after another.
  std::vector<std::thread> aborts;
  aborts.reserve(groups_.size());
  for (const auto& group : groups_) aborts.push_back(start_thread([&] { group->abandon(); }));
  for (std::thread& abort : aborts) abort.join();
}

LOCKSTEP_INLINE void Job::use(Choice choice) {
  choice_ = std::move(choice);
  if (choice_.backend == "nccl" && !setup_.machines.empty() && on_one_machine(world_log_->ranks))
    keep_nccl_on_loopback();
  if (choice_.device.is_cpu()) return;
  const c10::impl::VirtualGuardImpl runtime(choice_.device.type());
  if (!choice_.device.has_index()) choice_.device = runtime.getDevice();
  runtime.setDevice(choice_.device);
}

LOCKSTEP_INLINE void Job::adopt(std::unique_ptr<Transport> transport) {
  groups_.push_back(std::make_unique<Communicator>(*this, *world_log_, std::move(transport), nullptr));
}

LOCKSTEP_INLINE Communicator& Job::group(int consecutive_ranks) {
  const int first = rank() / consecutive_ranks * consecutive_ranks;
  for (const auto& known : groups_) {
    const std::vector<int>& ranks = known->world_ranks();
    if (known->size() == consecutive_ranks && ranks.front() == first && ranks.back() == first + consecutive_ranks - 1)
      return *known;
  }
  return group(consecutive(first, consecutive_ranks));
}

LOCKSTEP_INLINE Communicator& Job::group(const std::vector<int>& ranks, const Label& occasion) {
  std::vector<int> sorted;
  for (const int member : ranks) {
    if (member < 0 || member >= size()) fail({"a group names rank ", member, " in a world of ", size()});
    const auto place = std::lower_bound(sorted.begin(), sorted.end(), member);
    if (place != sorted.end() && *place == member) fail({"a group names rank ", member, " twice"});
    sorted.insert(place, member);
  }
  if (!std::binary_search(sorted.begin(), sorted.end(), rank()))
    fail({"rank ", rank(), " asks for the group of ranks [", rank_ranges(sorted), "], but only its members may"});
  for (const auto& known : groups_) {
    if (known->world_ranks() == sorted) return *known;
  }
  return connect(sorted, occasion);
}

LOCKSTEP_INLINE void Job::forbid_in_loss(const char* what) const {
  if (!in_loss) return;
  if (joint_pass) fail({what, " was called inside a loss; use world.all_gather() or world.all_reduce() there"});
  fail({what,
        " was called inside a loss, which ranks run different numbers of times; return a LossSum with metrics "
        "instead, or use world.all_gather() or world.all_reduce() under ls::CrossRankLoss"});
}

LOCKSTEP_INLINE void Job::fail_here() {
  if (size() > 1) monitor_.report(text({"rank ", rank(), " failed: ", current_cause()}));
}

LOCKSTEP_INLINE void Job::leave() {
  const bool failed = !monitor_.failure().empty();
  left_ = true;
  if (!failed) monitor_.post_status(nullptr);
  monitor_.post_gone(rank());
  const double usual_patience = std::min(preferences().timeout, 10.0);
  double patience = usual_patience;
  if (failed) patience = setup_.serves_store ? 2.0 : 0.0;
  // A Work that was dropped may still be running in a thread of the backend, and a late peer needs it.
  const auto is_busy = [&] { return std::ranges::any_of(groups_, &Communicator::busy); };
  Stopwatch waited;
  for (int peer = 0; peer < size(); ++peer) {
    for (; monitor_.store() && waited.seconds() < patience && !monitor_.is_gone(peer); waited.pause()) {
      if (!failed && is_busy() && waited.seconds() < preferences().timeout && !monitor_.read("failure"))
        patience = waited.seconds() + usual_patience;
    }
  }
  if (failed) return;
  while (is_busy() && waited.seconds() < patience) waited.pause();
  const std::string failure = monitor_.read("failure").value_or("");
  peer_failed_ = !failure.empty();
  if (failure.starts_with(text({"rank ", rank(), " left"}))) monitor_.fail_job(failure);
  // The store must outlive every rank's last request, which is this one.
  monitor_.post(text({"done with the store/", rank()}), "yes");
  for (int peer = 0; setup_.serves_store && peer < size(); ++peer) {
    while (!peer_failed_ && waited.seconds() < patience && !monitor_.read(text({"done with the store/", peer})))
      waited.pause();
  }
}

LOCKSTEP_INLINE Communicator& Job::connect(const std::vector<int>& ranks, const Label& occasion) {
  const bool several = ranks.size() > 1;
  if (several && !setup_.store) {
    fail({"a World made from a c10d backend cannot form groups or pairs; use a group_size of 1, or World::from_env()"});
  }
  if (several) throw_if_failed();
  CallLog& log = std::ssize(ranks) == size() ? *world_log_ : monitor_.add_group(ranks);
  // NCCL carries the tensors; counts and flags go by the host, so that reading them never waits for a GPU.
  const bool nccl = choice_.backend == "nccl" && setup_.store && (several || size() == 1);
  try {
    if (several) wait_for_members(log, occasion);
    const NewSockets sockets;
    auto host = several || nccl ? connect_host(log) : nullptr;
    sockets.hide_from_children();
    auto gpu = nccl ? connect_nccl(monitor_, log, choice_.device) : nullptr;
    return *groups_.emplace_back(std::make_unique<Communicator>(*this, log, std::move(host), std::move(gpu)));
  } catch (...) {
    fail_here();
    throw;
  }
}

/// This counts as the group's first collective, so ranks that ask for different groups are found out as in any other.
LOCKSTEP_INLINE void Job::wait_for_members(CallLog& log, const Label& occasion) {
  const LoggedCall call(log, occasion, /*signature=*/0);
  Wait wait(monitor_, call);
  monitor_.post(text({"member/", log.id, "/", rank()}), "here");
  Stopwatch waited;
  for (int member = 0; member < log.size(); ++member) {
    const int peer = log.ranks[member];
    for (bool ended = false; !monitor_.read(text({"member/", log.id, "/", peer})); waited.pause()) {
      if (ended) wait.lost(member);
      wait.check();
      if (monitor_.store_lost()) wait.broken("the connection closed");
      ended = has_ended(peer);
    }
  }
}

/// The rank or our launcher says so, or the shared memory of a group that both are in shows it.
LOCKSTEP_INLINE bool Job::has_ended(int peer) {
  for (const auto& group : groups_) {
    for (int member = 0; member < group->size(); ++member) {
      if (group->world_ranks()[member] == peer && group->has_lost(member)) return true;
    }
  }
  return monitor_.is_gone(peer);
}

LOCKSTEP_INLINE std::unique_ptr<Transport> Job::connect_host(CallLog& log) {
  const bool one_machine = on_one_machine(log.ranks);
  // A job on one machine uses Gloo only by choice, which then holds for its groups too.
  const bool gloo = choice_.backend == "gloo" && (on_one_machine(world_log_->ranks) || choice_.device.is_cuda());
  if (one_machine && !gloo) {
    std::string problem;
    if (auto shm = ShmTransport::connect(monitor_, log, /*spin=*/cores() >= 1, problem)) return shm;
    if (LOCKSTEP_WITH_GLOO == 0) fail({problem});
    if (log.own == 0) warn({problem, "; using Gloo instead"});
    if (log.size() == size() && choice_.backend == "shm") choice_.backend = "gloo";
  }
  return connect_gloo(monitor_, log, one_machine && setup_.loopback ? "127.0.0.1" : setup_.gloo_address);
}

LOCKSTEP_INLINE bool Job::on_one_machine(const std::vector<int>& ranks) const {
  for (const int member : ranks) {
    if (setup_.machines[member] != setup_.machines[rank()]) return false;
  }
  return true;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
