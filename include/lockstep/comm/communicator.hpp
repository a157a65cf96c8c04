// Ranks that communicate, and the transports between them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <string>
#include <vector>

#include "lockstep/comm/transport.hpp"
#include "lockstep/extend/group.hpp"
#include "lockstep/support/error.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Job;
struct CallLog;

inline void require_dense(const at::Tensor& tensor, const char* method) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_meta())
    fail({method, " needs a defined, dense tensor"});
}

inline void require_real_and_dense(const at::Tensor& tensor, const char* method) {
  require_dense(tensor, method);
  if (tensor.is_complex()) fail({method, " takes no complex tensor; pass torch::view_as_real of it"});
}

/// What the copies of a Work share. Until it is finished its communicator holds it too, so that dropping a Work frees
/// no memory that a transport is using.
struct WorkState {
  Communicator* owner = nullptr;  // Null once the World has ended.
  std::string what;
  std::vector<std::unique_ptr<Pending>> parts;
  bool finished = false;
};

/// After any error in a transport the ranks are out of step, so it fails the job.
class Communicator : Immovable {
 public:
  /// A rank on its own needs no transport. `gpu`, if given, takes the tensors that are not on the CPU.
  Communicator(Job& job, const CallLog& log, std::unique_ptr<Transport> host, std::unique_ptr<Transport> gpu);
  ~Communicator();

  Job& job() const { return job_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(world_ranks_.size()); }
  const std::vector<int>& world_ranks() const { return world_ranks_; }
  bool communicates() const { return host_ || gpu_; }
  bool overlaps(at::Device device) const { return communicates() && transport_for(device).overlaps(); }
  bool shares_memory() const { return host_ && host_->shares_memory(); }
  bool has_lost(int member) const { return host_ && host_->has_lost(member); }

  /// Within a step, NCCL's labels are compared once for a run of submissions with one label and no wait between them.
  /// So all members must wait at the same places in such a run.
  Work submit(const Collective& collective);

  /// A collective without data, which still compares labels and shapes.
  Work barrier(const Label& label, std::uint64_t shape);

  /// In a communicator of two ranks, fills each one's `incoming` with the other's `outgoing`.
  Work swap(const at::Tensor& outgoing, const at::Tensor& incoming, const Label& label, std::uint64_t shape);

  void wait(WorkState& work);

  // These wait for their result.
  void all_reduce(const at::Tensor& flat, const Label& label);
  void all_reduce(std::vector<double>& numbers, const Label& label);
  void all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const Label& label);
  void broadcast(const at::Tensor& flat, int root, const Label& label);
  bool any(bool flag, const Label& label);

  /// The bounds with which an all-gather is a broadcast.
  std::vector<std::int64_t> broadcast_bounds(std::int64_t elements, int root) const;

  /// Whether a collective that nobody has waited for is still running.
  bool busy();

  /// The job has failed: gives up whatever is in flight.
  void abandon() noexcept;

 private:
  Transport& transport_for(at::Device device) const { return gpu_ && (!device.is_cpu() || !host_) ? *gpu_ : *host_; }
  void guarded(const char* what, c10::function_ref<void()> action);
  void count(const at::Tensor& payload);
  void start(const Collective& collective, Work& work);
  bool continues_compared_run(const Collective& collective);
  [[gnu::cold]] void compare_labels(const Collective& collective);
  void release_dropped();

  Job& job_;
  std::vector<int> world_ranks_;
  int rank_;
  std::unique_ptr<Transport> host_;
  std::unique_ptr<Transport> gpu_;
  std::vector<std::shared_ptr<WorkState>> unfinished_;
  std::uint64_t compared_ = 0;  // A hash of the label that was last compared, or 0 after a wait.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
