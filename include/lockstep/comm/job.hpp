// All that a World owns.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/comm/communicator.hpp"
#include "lockstep/comm/copied_buffers.hpp"
#include "lockstep/comm/monitor.hpp"
#include "lockstep/comm/preferences.hpp"
#include "lockstep/comm/traffic.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class JointPass;

/// What the rendezvous has found out. Without a store the rank is on its own, or `Job::adopt` will give its transport.
struct JobSetup {
  Preferences preferences = {};
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  Strings machines = {};  // By rank. Equal where ranks can share memory and the loopback interface.
  double cores = 1;       // This rank's share of its machine's.
  StorePointer store = {};
  int store_socket = -1;          // Its connection, if it has one.
  bool serves_store = false;      // The store ends with this process.
  bool loopback = true;           // Whether Gloo uses the loopback interface within a machine.
  std::string gloo_address = {};  // For Gloo otherwise. Empty where its own choice will do.
};

/// What one trainer's user, or another trainer, must take into account of it.
struct TrainerRecord {
  bool has_local_policy = false;
  std::function<bool()> ranks_are_apart = {};
  CopiedBuffers copied_buffers = {};
};

class Job : Immovable {
 public:
  [[gnu::cold]] explicit Job(JobSetup setup);
  ~Job();

  /// Settles the backend, and makes the device the current one. To be called once, before any group is asked for.
  [[gnu::cold]] void use(Choice choice);

  /// Gives the world a transport made elsewhere, which may use `world_log`.
  [[gnu::cold]] void adopt(std::unique_ptr<Transport> transport);
  CallLog& world_log() { return *world_log_; }

  int rank() const { return setup_.rank; }
  int size() const { return setup_.size; }
  int local_rank() const { return setup_.local_rank; }
  int local_size() const { return setup_.local_size; }
  double cores() const { return setup_.cores; }
  const Choice& choice() const { return choice_; }
  const Preferences& preferences() const { return setup_.preferences; }
  Traffic& traffic() { return traffic_; }
  Monitor& monitor() { return monitor_; }

  Communicator& world() { return group(size()); }

  /// This rank's block of `consecutive_ranks`, which divides the world's size. The first call for any set of ranks is
  /// a collective among them.
  Communicator& group(int consecutive_ranks);

  /// Any ranks that include this one, in any order. `occasion` names the first call in errors.
  Communicator& group(const std::vector<int>& ranks, const Label& occasion = {"forming a group"});

  /// This rank, never communicating, even where a world of one rank runs NCCL.
  Communicator& alone() { return *alone_; }

  /// Tells trainers apart in labels. Building one is a collective, so the ranks count alike.
  std::int64_t next_trainer() { return ++trainers_; }

  /// The job consults the record for as long as its trainer keeps it.
  void add_trainer(const std::shared_ptr<const TrainerRecord>& record) {
    std::erase_if(records_, [](const auto& each) { return each.expired(); });
    records_.push_back(record);
  }

  std::vector<std::shared_ptr<const TrainerRecord>> trainers() const {
    std::vector<std::shared_ptr<const TrainerRecord>> alive;
    for (const auto& each : records_) {
      if (auto record = each.lock()) alive.push_back(std::move(record));
    }
    return alive;
  }

  void refuse_copied_buffer(const at::Tensor& summand, const char* method) const {
    for (const auto& trainer : trainers()) trainer->copied_buffers.refuse(summand, method);
  }

  /// Set while user code runs that the other ranks may not be running.
  bool in_loss = false;
  /// Set while that code is a pass that some of them do run, under CrossRankLoss.
  JointPass* joint_pass = nullptr;
  std::int64_t joint_passes = 0;
  std::int64_t exchanges_outside_losses = 0;

  void forbid_in_loss(const char* what) const;
  void throw_if_failed() const { monitor_.throw_if_failed(); }

  /// Fails the job with the exception being handled, since the others would wait for this rank in vain.
  [[gnu::cold]] void fail_here();

  /// The job has failed: gives up whatever is in flight, which frees a GPU that waits for it.
  [[gnu::cold]] void abandon_groups();

  /// Says that this rank is done, and stays a little, so that slower ranks still find the store and the connections.
  /// Throws if it turns out that they needed more of it.
  [[gnu::cold]] void leave();

 private:
  [[gnu::cold]] Communicator& connect(const std::vector<int>& ranks, const Label& occasion);
  [[gnu::cold]] void wait_for_members(CallLog& log, const Label& occasion);
  [[gnu::cold]] bool has_ended(int peer);
  [[gnu::cold]] std::unique_ptr<Transport> connect_host(CallLog& log);
  [[gnu::cold]] bool on_one_machine(const std::vector<int>& ranks) const;

  JobSetup setup_;
  Choice choice_;
  Monitor monitor_;
  CallLog* world_log_;
  Traffic traffic_;
  std::int64_t trainers_ = 0;
  std::vector<std::weak_ptr<const TrainerRecord>> records_;
  bool left_ = false;
  bool peer_failed_ = false;  // Found out only after this rank was done.
  int exceptions_ = std::uncaught_exceptions();
  std::unique_ptr<Communicator> alone_;
  std::vector<std::unique_ptr<Communicator>> groups_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
