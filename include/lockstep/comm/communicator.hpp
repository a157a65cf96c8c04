// Ranks that communicate, and the transports between them.
#pragma once

#include <ATen/ATen.h>

#include <memory>
#include <vector>

#include "lockstep/comm/transport.hpp"
#include "lockstep/comm/watch.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// What this rank has handed to collectives so far. `bytes` is their payload; how much of it crosses a wire depends on
/// the transport and the number of ranks.
struct Traffic {
  std::int64_t collectives = 0;
  std::int64_t bytes = 0;
};

namespace detail {

class Communicator {
 public:
  /// A rank on its own needs no transport. `gpu`, if given, takes the tensors that are not on the CPU.
  Communicator(Watch& watch, Traffic& traffic, Block block, std::unique_ptr<Transport> host,
               std::unique_ptr<Transport> gpu)
      : watch_(watch), traffic_(traffic), block_(block), host_(std::move(host)), gpu_(std::move(gpu)) {}

  int rank() const { return watch_.rank() - block_.first; }
  int size() const { return block_.size; }
  bool communicates() const { return host_ || gpu_; }
  bool overlaps(at::Device device) const { return communicates() && transport_for(device).overlaps(); }
  bool shares_memory() const { return host_ && host_->shares_memory(); }

  void submit(const Collective& collective) {
    if (!communicates()) return;
    guarded(collective.label, [&] {
      Transport& transport = transport_for(collective.flat.device());
      // The first label of a batch stands for the rest, which follow from the same facts.
      if (!transport.compares_labels() && !std::exchange(compared_, true)) compare_labels(collective);
      hand_over(transport, collective);
    });
  }

  void finish() {
    if (!communicates()) return;
    guarded({"joining collectives"}, [&] {
      if (host_) host_->finish();
      if (gpu_) gpu_->finish();
    });
    compared_ = false;
  }

  void all_reduce(const at::Tensor& flat, const Label& label) {
    submit({Collective::Kind::all_reduce, flat, label});
    finish();
  }

  /// Sums numbers of the host in place.
  void all_reduce(std::vector<double>& numbers, const Label& label) {
    all_reduce(at::from_blob(numbers.data(), {static_cast<std::int64_t>(numbers.size())}, at::kDouble), label);
  }

  void all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const Label& label) {
    submit({Collective::Kind::all_gather, flat, label, bounds});
    finish();
  }

  void broadcast(const at::Tensor& flat, int root, const Label& label) {
    std::vector<std::int64_t> bounds(size() + 1, flat.numel());
    std::fill_n(bounds.begin(), root + 1, 0);
    all_gather(flat, bounds, label);
  }

  bool any(bool flag, const Label& label) {
    std::vector<double> flags{flag ? 1.0 : 0.0};
    all_reduce(flags, label);
    return flags[0] > 0;
  }

  void abandon() noexcept {
    if (gpu_) gpu_->abandon();
    if (host_) host_->abandon();
  }

 private:
  Transport& transport_for(at::Device device) const { return gpu_ && (!device.is_cpu() || !host_) ? *gpu_ : *host_; }

  /// After any error in a transport the ranks are out of step, so the job is over.
  void guarded(const Label& label, c10::function_ref<void()> action) {
    if (!watch_.failure().empty()) fail({"the world has failed: ", watch_.failure()});
    try {
      action();
    } catch (...) {
      watch_.fail_job(text({"rank ", watch_.rank(), " failed in ", label.what, ": ", current_cause()}));
    }
  }

  void hand_over(Transport& transport, const Collective& collective) {
    ++traffic_.collectives;
    traffic_.bytes += static_cast<std::int64_t>(collective.flat.nbytes());
    transport.submit(collective);
  }

  /// For backends that would mix different operations: a small one of fixed size goes first, by the host if it can.
  [[gnu::cold]] void compare_labels(const Collective& collective) {
    const auto signature = static_cast<std::int64_t>(collective.signature() >> 24U);
    Collective check{Collective::Kind::all_reduce, at::full({1}, signature, at::kLong), collective.label};
    check.label.facts = collective.signature();
    Transport& transport = transport_for(at::kCPU);
    hand_over(transport, check);
    transport.finish();
    if (*check.flat.const_data_ptr<std::int64_t>() == signature * size()) return;
    watch_.fail_job(text(
        {"ranks disagree on the operation, step or layout: rank ", watch_.rank(), " is in ", collective.purpose()}));
  }

  Watch& watch_;
  Traffic& traffic_;
  Block block_;
  std::unique_ptr<Transport> host_;
  std::unique_ptr<Transport> gpu_;
  bool compared_ = false;
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
