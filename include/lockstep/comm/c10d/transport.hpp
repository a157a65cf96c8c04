// The transport over any c10d backend: Gloo, NCCL or the user's own.
#pragma once

#include <ATen/ATen.h>

#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "lockstep/comm/wait.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

/// The backend is never destroyed. It stays reachable, so that a leak checker does not report it.
inline void keep_until_exit(BackendPointer backend) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<BackendPointer>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(backend));
}

/// How backends differ.
struct BackendTraits {
  /// Makes the next operation match only those with the same tag, if the backend can.
  void (*tag)(c10d::Backend&, std::uint32_t) = nullptr;
  /// Whether its reduce-scatter really sends less than an all-reduce.
  bool scatters = true;
  /// The one GPU whose tensors it takes, if it works on streams.
  std::optional<at::Device> stream_device = std::nullopt;
  /// Whether shutting it down is our job.
  bool owned = true;
};

/// Holds every tensor of a collective until it is joined, so none is freed while another stream or thread uses it.
struct C10dOperation final : Pending {
  explicit C10dOperation(Monitor& monitor) : monitor(monitor) {}

  void join() override {
    for (const auto& work : works) {
      if (call) {
        on_stream ? poll_stream(*work, *call) : poll(*work, *call);
      } else {
        work->wait();  // Orders the streams. Given a timeout, it would block the host.
      }
    }
    if (received.defined() && own.numel() > 0) add_up_received();
    if (!flat.is_same(result)) result.copy_(flat);
  }

  bool completed() override {
    for (const auto& work : works) {
      if (!work->isCompleted()) return false;
    }
    return true;
  }

  /// On the CPU, ATen's sum over so few rows is several times slower than adding them.
  void add_up_received() {
    const at::Tensor rows = received.view({-1, own.numel()});
    if (!own.is_cpu() || own.element_size() < 4 || rows.size(0) < 2)
      return static_cast<void>(at::sum_out(own, rows, 0));
    at::add_out(own, rows[0], rows[1]);
    for (std::int64_t row = 2; row < rows.size(0); ++row) own.add_(rows[row]);
  }

  void poll(c10d::Work& work, const LoggedCall& logged) const {
    Wait wait(monitor, logged);
    for (bool over = false;;) {
      try {
        work.wait(std::chrono::milliseconds(100));
        return;
      } catch (const std::exception&) {
        // Running out of time throws too. Only a throw from work already over is its own.
        if (over) wait.broken(current_cause());
      }
      over = work.isCompleted();
      if (!over) wait.check();
    }
  }

  /// NCCL's work counts as completed after an error too, and `wait` then throws. Given a timeout, it would abort.
  void poll_stream(c10d::Work& work, const LoggedCall& logged) const {
    Wait wait(monitor, logged);
    for (auto checked = Clock::now(); !work.isCompleted(); std::this_thread::yield()) {
      if (seconds_since(checked) < 0.1) continue;
      wait.check();
      checked = Clock::now();
    }
    try {
      work.wait();
    } catch (const std::exception&) {
      wait.broken(current_cause());
    }
  }

  Monitor& monitor;
  bool on_stream = false;
  std::optional<LoggedCall> call;  // None if the host does not wait for it.
  std::uint64_t signature = 0;
  at::Tensor result;    // The caller's tensor.
  at::Tensor flat;      // What the backend works on: `result`, or a copy.
  at::Tensor own;       // This rank's part of `flat`.
  at::Tensor received;  // Every rank's contribution to `own`, where we add them ourselves.
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
};

class C10dTransport final : public Transport {
 public:
  C10dTransport(BackendPointer backend, BackendTraits traits, Monitor& monitor, CallLog& log)
      : backend_(std::move(backend)), traits_(traits), monitor_(monitor), log_(log) {}

  ~C10dTransport() override {
    try {
      if (backend_ && traits_.owned) backend_->shutdown();
    } catch (...) {
      warn({"while shutting down: ", current_cause()});
    }
  }

  std::unique_ptr<Pending> submit(const Collective& collective) override {
    auto operation = std::make_unique<C10dOperation>(monitor_);
    const at::Tensor& result = operation->result = collective.flat;
    operation->signature = collective.signature();
    operation->on_stream = traits_.stream_device.has_value();
    if (!operation->on_stream || monitor_.host_awaits_gpu)
      operation->call.emplace(log_, collective.label, operation->signature, result);
    // An operation outlives a failed wait, and so must not be left with memory that the caller only lent.
    const bool lent = result.storage().data_ptr().get_context() == nullptr;
    operation->flat = result.to(traits_.stream_device.value_or(result.device()), result.scalar_type(),
                                /*non_blocking=*/false, /*copy=*/lent);

    if (collective.kind == Collective::Kind::all_reduce) {
      Tensors tensors{operation->flat};
      operation->works.push_back(tagged(*operation).allreduce(tensors));
    } else if (collective.kind == Collective::Kind::reduce_scatter) {
      reduce_scatter(*operation, collective.bounds);
    } else if (collective.kind == Collective::Kind::all_to_all) {
      std::vector<std::int64_t> equal_parts;
      operation->own = std::exchange(operation->flat, at::empty_like(operation->flat));
      operation->works.push_back(
          tagged(*operation).alltoall_base(operation->flat, operation->own, equal_parts, equal_parts));
    } else {
      all_gather(*operation, collective.bounds);
    }
    return operation;
  }

  bool overlaps() const override { return true; }
  bool compares_labels() const override { return traits_.tag != nullptr; }

  void abandon() noexcept override {
    if (!traits_.owned && monitor_.failure().empty()) return;
    try {
      if (backend_ && traits_.stream_device) backend_->abort();
    } catch (...) {
      warn({"while aborting: ", current_cause()});
    }
    // Its destructor would wait for operations that can no longer complete.
    keep_until_exit(std::move(backend_));
  }

 private:
  c10d::Backend& tagged(const C10dOperation& operation) {
    // The low bits keep apart equal operations that are in flight together.
    if (traits_.tag) traits_.tag(*backend_, static_cast<std::uint32_t>(operation.signature << 8U) | tags_++);
    return *backend_;
  }

  static std::vector<std::int64_t> lengths(at::IntArrayRef bounds) {
    std::vector<std::int64_t> all(bounds.size() - 1);
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = bounds[i + 1] - bounds[i];
    return all;
  }

  static bool even(const std::vector<std::int64_t>& parts) {
    return std::equal(parts.begin() + 1, parts.end(), parts.begin());
  }

  void reduce_scatter(C10dOperation& operation, at::IntArrayRef bounds) {
    std::vector<std::int64_t> parts = lengths(bounds);
    operation.own = operation.flat.narrow(0, bounds[log_.own], parts[log_.own]);
    if (traits_.scatters && even(parts)) {
      operation.works.push_back(tagged(operation)._reduce_scatter_base(operation.own, operation.flat));
      return;
    }
    std::vector<std::int64_t> incoming(log_.size(), parts[log_.own]);
    operation.received = scratch(log_.size() * parts[log_.own], operation.flat.options());
    operation.works.push_back(tagged(operation).alltoall_base(operation.received, operation.flat, incoming, parts));
  }

  /// One block is reused, since allocating a bucket's worth again and again leaves the heap full of holes.
  at::Tensor scratch(std::int64_t count, const at::TensorOptions& options) {
    constexpr std::int64_t most_kept = std::int64_t{17} << 20;
    const std::int64_t bytes = count * static_cast<std::int64_t>(options.dtype().itemsize());
    const bool in_use = spare_.defined() && spare_.storage().use_count() > 1;
    if (!in_use && spare_.defined() && spare_.numel() < bytes) spare_.reset();
    if (bytes == 0 || bytes > most_kept || !options.device().is_cpu()) return at::empty({count}, options);
    if (!spare_.defined()) spare_ = at::empty({bytes}, at::kByte);
    // Gloo's thread lets go of it in its own time. Both ways take as many ATen calls, so a step's count is steady.
    const at::Tensor block = in_use ? at::empty({bytes}, at::kByte) : spare_.narrow(0, 0, bytes);
    return block.view(options.dtype().toScalarType());
  }

  void all_gather(C10dOperation& operation, at::IntArrayRef bounds) {
    const std::vector<std::int64_t> parts = lengths(bounds);
    if (traits_.scatters && even(parts)) {
      operation.own = operation.flat.narrow(0, bounds[log_.own], parts[log_.own]);
      operation.works.push_back(tagged(operation)._allgather_base(operation.flat, operation.own));
      return;
    }
    // Gloo's all-gather goes through a copy of everything; its broadcast works in place.
    for (int rank = 0; rank < log_.size(); ++rank) {
      if (parts[rank] == 0) continue;
      Tensors part{operation.flat.narrow(0, bounds[rank], parts[rank])};
      c10d::BroadcastOptions options;
      options.rootRank = rank;
      operation.works.push_back(tagged(operation).broadcast(part, options));
    }
  }

  at::Tensor spare_;
  BackendPointer backend_;
  BackendTraits traits_;
  Monitor& monitor_;
  CallLog& log_;
  std::uint8_t tags_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
