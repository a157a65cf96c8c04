// Ranks that communicate, and the transports between them.
#pragma once

#include <ATen/ATen.h>

#include <utility>

#include "lockstep/comm/communicator.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline bool completed(const WorkState& work) {
  for (const auto& part : work.parts) {
    if (!part->completed()) return false;
  }
  return true;
}

LOCKSTEP_INLINE Communicator::Communicator(Job& job, const CallLog& log, std::unique_ptr<Transport> host,
                                           std::unique_ptr<Transport> gpu)
    : job_(job), world_ranks_(log.ranks), rank_(log.own), host_(std::move(host)), gpu_(std::move(gpu)) {}

LOCKSTEP_INLINE Communicator::~Communicator() {
  if (host_ && job_.monitor().failure().empty() && busy()) host_->abandon();
  gpu_.reset();
  host_.reset();
  for (const auto& work : unfinished_) {
    work->owner = nullptr;
    work->parts.clear();
  }
}

LOCKSTEP_INLINE Work Communicator::submit(const Collective& collective) {
  Work work;
  if (!communicates()) return work;
  count(collective.flat);
  start(collective, work);
  return work;
}

LOCKSTEP_INLINE Work Communicator::barrier(const Label& label, std::uint64_t shape) {
  return submit({Collective::Kind::all_reduce, at::zeros({1}, at::kLong), label, {}, shape});
}

LOCKSTEP_INLINE Work Communicator::swap(const at::Tensor& outgoing, const at::Tensor& incoming, const Label& label,
                                        std::uint64_t shape) {
  if (outgoing.numel() == 0 && incoming.numel() == 0) return barrier(label, shape);
  // Two broadcasts need no scratch memory, and unlike send and receive they can be polled on every backend.
  Work work;
  count(outgoing);
  for (int root = 0; root < 2; ++root) {
    const at::Tensor& flat = root == rank_ ? outgoing : incoming;
    if (flat.numel() > 0)
      start({Collective::Kind::all_gather, flat, label, broadcast_bounds(flat.numel(), root), shape}, work);
  }
  return work;
}

LOCKSTEP_INLINE void Communicator::wait(WorkState& work) {
  guarded(work.what.c_str(), [&] {
    for (const auto& part : work.parts) part->join();
  });
  work.finished = true;
  work.parts.clear();
  compared_ = 0;
  std::erase_if(unfinished_, [](const auto& other) { return other->finished; });
}

LOCKSTEP_INLINE void Communicator::all_reduce(const at::Tensor& flat, const Label& label) {
  submit({Collective::Kind::all_reduce, flat, label}).wait();
}

LOCKSTEP_INLINE void Communicator::all_reduce(std::vector<double>& numbers, const Label& label) {
  all_reduce(at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble), label);
}

LOCKSTEP_INLINE void Communicator::all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const Label& label) {
  submit({Collective::Kind::all_gather, flat, label, bounds}).wait();
}

LOCKSTEP_INLINE void Communicator::broadcast(const at::Tensor& flat, int root, const Label& label) {
  all_gather(flat, broadcast_bounds(flat.numel(), root), label);
}

LOCKSTEP_INLINE bool Communicator::any(bool flag, const Label& label) {
  std::vector<double> flags{flag ? 1.0 : 0.0};
  all_reduce(flags, label);
  return flags[0] > 0;
}

LOCKSTEP_INLINE std::vector<std::int64_t> Communicator::broadcast_bounds(std::int64_t elements, int root) const {
  std::vector<std::int64_t> bounds(size() + 1, elements);
  std::fill_n(bounds.begin(), root + 1, 0);
  return bounds;
}

LOCKSTEP_INLINE bool Communicator::busy() {
  for (const auto& work : unfinished_) {
    if (!completed(*work)) return true;
  }
  return false;
}

LOCKSTEP_INLINE void Communicator::abandon() noexcept {
  if (gpu_) gpu_->abandon();
  if (host_) host_->abandon();
}

LOCKSTEP_INLINE void Communicator::guarded(const char* what, c10::function_ref<void()> action) {
  job_.throw_if_failed();
  const at::AutoDispatchBelowADInplaceOrView no_autograd;  // It would refuse a write to an inference tensor.
  try {
    action();
  } catch (...) {
    job_.monitor().fail_job(text({"rank ", job_.rank(), " failed in ", what, ": ", current_cause()}));
  }
}

LOCKSTEP_INLINE void Communicator::count(const at::Tensor& payload) {
  ++job_.traffic().collectives;
  job_.traffic().bytes += static_cast<std::int64_t>(payload.nbytes());
}

LOCKSTEP_INLINE void Communicator::start(const Collective& collective, Work& work) {
  guarded(collective.label.what, [&] {
    release_dropped();
    Transport& transport = transport_for(collective.flat.device());
    if (!transport.compares_labels() && !continues_compared_run(collective)) compare_labels(collective);
    std::unique_ptr<Pending> pending = transport.submit(collective);
    if (!pending) return;
    if (!work.state_) {
      work.state_ = unfinished_.emplace_back(new_shared<WorkState>());
      work.state_->owner = this;
      work.state_->what = collective.label.what;
    }
    work.state_->parts.push_back(std::move(pending));
  });
}

/// Within a step, the trainer's first collective of a label stands for the rest, which follow from the same facts.
/// Those of a `Group` have a `shape`, which only their caller knows, and so each is compared.
LOCKSTEP_INLINE bool Communicator::continues_compared_run(const Collective& collective) {
  const Label& label = collective.label;
  const std::uint64_t hash = Hash().bytes(label.what).word(label.step).word(label.facts).value() | 1U;
  return std::exchange(compared_, hash) == hash && label.step >= 0 && collective.shape == 0;
}

/// For backends that would mix different operations: a small one of fixed size goes first, by the host if it can.
LOCKSTEP_INLINE void Communicator::compare_labels(const Collective& collective) {
  const auto signature = static_cast<std::int64_t>(collective.signature() >> 24U);
  Collective check{Collective::Kind::all_reduce, at::full({1}, signature, at::kLong), collective.label};
  check.label.facts = collective.signature();
  count(check.flat);
  if (const auto pending = transport_for(at::kCPU).submit(check)) pending->join();
  if (*check.flat.const_data_ptr<std::int64_t>() == signature * size()) return;
  const Label& label = collective.label;
  job_.monitor().fail_job(text({"ranks disagree on the operation, step or layout: rank ", job_.rank(), " is in ",
                                label.what, label.step < 0 ? "" : text({" at step ", label.step})}));
}

LOCKSTEP_INLINE void Communicator::release_dropped() {
  std::erase_if(unfinished_, [](const auto& work) { return work.use_count() == 1 && completed(*work); });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
