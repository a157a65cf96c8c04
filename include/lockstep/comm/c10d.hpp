// The transport over any c10d backend: Gloo, NCCL or the user's own.
#pragma once

#include <ATen/ATen.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "lockstep/comm/wait.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

class C10dTransport final : public Transport {
 public:
  /// How backends differ.
  struct Manner {
    /// Makes the next operation match only those with the same tag, if the backend can.
    void (*tag)(c10d::Backend&, std::uint32_t) = nullptr;
    /// Whether its reduce-scatter really sends less than an all-reduce.
    bool scatters = true;
    /// The one GPU whose tensors it takes, if it works on streams.
    std::optional<at::Device> stream_device = std::nullopt;
    /// Whether shutting it down is our job.
    bool owned = true;
  };

  C10dTransport(BackendPointer backend, Manner manner, Watch& watch, Block block)
      : backend_(std::move(backend)),
        manner_(manner),
        watch_(watch),
        block_(block),
        rank_(watch.rank() - block.first) {}

  ~C10dTransport() override {
    try {
      if (backend_ && manner_.owned) backend_->shutdown();
    } catch (...) {
      warn({"while shutting down: ", current_cause()});
    }
  }

  void submit(const Collective& collective) override {
    Flight& flight = flights_.emplace_back();
    flight.collective = {collective.kind, collective.flat, collective.label};
    flight.signature = collective.signature();
    flight.sequence = manner_.stream_device ? 0 : watch_.issue(block_.size);
    // An operation outlives a failed wait, and so must not be left with memory that the caller only lent.
    const bool lent = collective.flat.storage().data_ptr().get_context() == nullptr;
    flight.flat = collective.flat.to(manner_.stream_device.value_or(collective.flat.device()),
                                     collective.flat.scalar_type(), /*non_blocking=*/false, /*copy=*/lent);

    if (collective.kind == Collective::Kind::all_reduce) {
      std::vector<at::Tensor> tensors{flight.flat};
      flight.works.push_back(tagged(flight).allreduce(tensors));
    } else if (collective.kind == Collective::Kind::reduce_scatter) {
      reduce_scatter(flight, collective.bounds);
    } else {
      all_gather(flight, collective.bounds);
    }
  }

  void finish() override {
    for (Flight& flight : flights_) {
      for (const auto& work : flight.works) join(flight, *work);
      if (flight.received.defined())
        at::sum_out(flight.own, flight.received.view({block_.size, flight.own.numel()}), 0);
      if (!flight.flat.is_same(flight.collective.flat)) flight.collective.flat.copy_(flight.flat);
    }
    flights_.clear();
  }

  bool overlaps() const override { return true; }
  bool compares_labels() const override { return manner_.tag != nullptr; }

  void abandon() noexcept override {
    if (!manner_.owned && watch_.failure().empty()) return;
    try {
      if (backend_ && manner_.stream_device) backend_->abort();
    } catch (...) {
      warn({"while aborting: ", current_cause()});
    }
    // Its destructor would wait for operations that can no longer complete.
    static_cast<void>(backend_.release());
  }

 private:
  /// Holds every tensor of an operation until it is joined, so none is freed while another stream or thread uses it.
  struct Flight {
    Collective collective;
    std::uint64_t signature = 0;
    std::int64_t sequence = 0;
    at::Tensor flat;
    at::Tensor own;
    at::Tensor received;
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
  };

  c10d::Backend& tagged(const Flight& flight) {
    // The low bits keep apart equal operations that are in flight together.
    if (manner_.tag) manner_.tag(*backend_, static_cast<std::uint32_t>(flight.signature << 8U) | tags_++);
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

  void reduce_scatter(Flight& flight, at::IntArrayRef bounds) {
    std::vector<std::int64_t> parts = lengths(bounds);
    flight.own = flight.flat.narrow(0, bounds[rank_], parts[rank_]);
    if (manner_.scatters && even(parts)) {
      flight.works.push_back(tagged(flight)._reduce_scatter_base(flight.own, flight.flat));
      return;
    }
    std::vector<std::int64_t> incoming(block_.size, parts[rank_]);
    flight.received = at::empty({block_.size * parts[rank_]}, flight.flat.options());
    flight.works.push_back(tagged(flight).alltoall_base(flight.received, flight.flat, incoming, parts));
  }

  void all_gather(Flight& flight, at::IntArrayRef bounds) {
    const std::vector<std::int64_t> parts = lengths(bounds);
    if (manner_.scatters && even(parts)) {
      flight.own = flight.flat.narrow(0, bounds[rank_], parts[rank_]);
      flight.works.push_back(tagged(flight)._allgather_base(flight.flat, flight.own));
      return;
    }
    // Gloo's all-gather goes through a copy of everything; its broadcast works in place.
    for (int rank = 0; rank < block_.size; ++rank) {
      if (parts[rank] == 0) continue;
      std::vector<at::Tensor> part{flight.flat.narrow(0, bounds[rank], parts[rank])};
      c10d::BroadcastOptions options;
      options.rootRank = rank;
      flight.works.push_back(tagged(flight).broadcast(part, options));
    }
  }

  void join(const Flight& flight, c10d::Work& work) {
    if (manner_.stream_device) {
      work.wait();  // Orders the streams. Given a timeout, it would block the host.
      return;
    }
    Wait wait(watch_, block_, flight.sequence, flight.signature, flight.collective);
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

  BackendPointer backend_;
  Manner manner_;
  Watch& watch_;
  Block block_;
  int rank_;
  std::uint8_t tags_ = 0;
  std::vector<Flight> flights_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
