// All that a World owns.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <memory>
#include <string>

#include "lockstep/comm/backends.hpp"
#include "lockstep/comm/communicator.hpp"
#include "lockstep/comm/shm/transport.hpp"
#include "lockstep/launch/choice.hpp"
#include "lockstep/launch/store.hpp"
#include "lockstep/support/cores.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Job {
 public:
  /// A rank on its own, or one of several whose transport `adopt` will give.
  [[gnu::cold]] Job(int rank, int size, Choice choice)
      : preferences_(Environment().preferences()),
        place_{.rank = rank, .size = size, .local_rank = rank, .local_size = size},
        choice_(std::move(choice)),
        watch_({}, rank, preferences_.timeout) {
    bind_device();
  }

  /// Joins the other ranks.
  [[gnu::cold]] Job(const Environment& environment, Placement placement)
      : preferences_(environment.preferences()),
        place_(std::move(placement)),
        store_(open_store(place_, preferences_.timeout)),
        roster_(call_roll(store_.store, place_, introduce(place_, preferences_, environment), preferences_.timeout)),
        watch_(c10::make_intrusive<c10d::PrefixStore>(roster_.prefix, store_.store), place_.rank, preferences_.timeout),
        loopback_(place_.store_descriptor >= 0 || !environment.has("GLOO_SOCKET_IFNAME")) {
    if (!store_.name.empty()) ::unlink(store_.name.c_str());
    store_.store->setTimeout(last_resort(watch_));
    place_.local_rank = roster_.local_rank(rank());
    if (place_.local_size < 0) place_.local_size = roster_.neighbours(rank(), size());
    try {
      choice_ = choose(roster_, rank(), preferences_);
      bind_device();
      world();
    } catch (...) {
      fail_here();
      leave();
      throw;
    }
  }

  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  ~Job() {
    if (watch_.failure().empty() && std::uncaught_exceptions() == exceptions_) return;
    // NCCL's communicators can deadlock if they are aborted one after another.
    std::vector<std::thread> aborts;
    aborts.reserve(groups_.size());
    for (auto& [size, group] : groups_) aborts.emplace_back(&Communicator::abandon, group.get());
    for (std::thread& abort : aborts) abort.join();
  }

  int rank() const { return place_.rank; }
  int size() const { return place_.size; }
  const Placement& place() const { return place_; }
  const Choice& choice() const { return choice_; }
  const Preferences& preferences() const { return preferences_; }
  Traffic traffic() const { return traffic_; }
  Watch& watch() { return watch_; }

  Communicator& world() { return group(size()); }

  /// This rank's block of `ranks` consecutive ranks. The first call for a size is a collective.
  Communicator& group(int ranks) {
    std::unique_ptr<Communicator>& found = groups_[ranks];
    if (!found) {
      try {
        found = connect({rank() / ranks * ranks, ranks});
      } catch (...) {
        groups_.erase(ranks);
        throw;
      }
    }
    return *found;
  }

  /// Gives the world a transport made elsewhere.
  void adopt(std::unique_ptr<Transport> transport) {
    groups_[size()] = std::make_unique<Communicator>(watch_, traffic_, Block{0, size()}, std::move(transport), nullptr);
  }

  /// Tells trainers apart in labels. Building one is a collective, so the ranks count alike.
  std::int64_t next_trainer() { return ++trainers_; }

  /// Set while user code runs that the other ranks may not be running.
  bool in_loss = false;

  void forbid_in_loss(const char* what) const {
    if (in_loss)
      fail({what,
            " was called inside a loss, which ranks run different numbers of times; return a LossSum with metrics "
            "instead"});
  }

  /// Fails the job with the exception being handled, since the others would wait for this rank in vain.
  [[gnu::cold]] void fail_here() {
    if (size() > 1) watch_.report(text({"rank ", rank(), " failed: ", current_cause()}));
  }

  /// Says that this rank is done, and stays a little, so that slower ranks still find the store and the connections.
  /// Throws if it turns out that they needed more of it.
  [[gnu::cold]] void leave() {
    const bool failed = !watch_.failure().empty();
    if (!failed) watch_.post_note("");
    watch_.post(text({"gone/", rank()}), "yes");
    const bool serves = rank() == 0 && !place_.address.empty() && !place_.launcher_serves;
    const double patience = failed ? (serves ? 2.0 : 0.0) : std::min(preferences_.timeout, 10.0);
    const auto start = Clock::now();
    for (int peer = 0; peer < size() && watch_.store() && seconds_since(start) < patience;) {
      if (watch_.read(text({"gone/", peer}))) {
        ++peer;
      } else {
        back_off(start);
      }
    }
    if (failed) return;
    const std::string failure = watch_.read("failure").value_or("");
    if (failure.starts_with(text({"rank ", rank(), " left"}))) watch_.fail_job(failure);
  }

 private:
  void bind_device() {
    if (choice_.device.is_cpu()) return;
    const c10::impl::VirtualGuardImpl runtime(choice_.device.type());
    if (!choice_.device.has_index()) choice_.device = runtime.getDevice();
    runtime.setDevice(choice_.device);
  }

  [[gnu::cold]] std::unique_ptr<Communicator> connect(Block block) {
    if (block.size > 1 && roster_.members.empty()) {
      fail({"a World made from a c10d backend cannot form groups; use a group_size of 1, or World::from_env()"});
    }
    // NCCL carries the tensors; counts and flags go by the host, so that reading them never waits for a GPU.
    const bool nccl = choice_.backend == "nccl" && !roster_.members.empty() && (block.size > 1 || size() == 1);
    auto host = block.size > 1 || nccl ? connect_host(block) : nullptr;
    auto gpu = nccl ? connect_nccl(watch_, block, choice_.device) : nullptr;
    return std::make_unique<Communicator>(watch_, traffic_, block, std::move(host), std::move(gpu));
  }

  [[gnu::cold]] std::unique_ptr<Transport> connect_host(Block block) {
    const bool one_machine = roster_.one_machine(block);
    // A job on one machine uses Gloo only by choice, which then holds for its groups too.
    const bool gloo = choice_.backend == "gloo" && (roster_.one_machine({0, size()}) || choice_.device.is_cuda());
    if (one_machine && !gloo) {
      std::string problem;
      const bool spin = roster_.neighbours(rank(), size()) <= usable_cores();
      if (auto shm = ShmTransport::connect(watch_, block, spin, problem)) return shm;
      if (!Features().gloo) fail({problem});
      if (rank() == block.first) warn({problem, "; using Gloo instead"});
      if (block.size == size() && choice_.backend == "shm") choice_.backend = "gloo";
    }
    return connect_gloo(watch_, block, one_machine && loopback_);
  }

  Preferences preferences_;
  Placement place_;
  OpenStore store_;
  Roster roster_;
  Choice choice_;
  Watch watch_;
  bool loopback_ = true;
  Traffic traffic_;
  std::int64_t trainers_ = 0;
  int exceptions_ = std::uncaught_exceptions();
  std::map<int, std::unique_ptr<Communicator>> groups_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
