// The transport for ranks on one machine.
#pragma once

#include <ATen/ATen.h>

#include <memory>

#include "lockstep/comm/shm/exchange.hpp"
#include "lockstep/comm/wait.hpp"
#include "lockstep/support/kernels.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline void delete_segment(void* segment) { delete static_cast<Segment*>(segment); }

/// A CPU tensor that peers can reach without a copy, or else an ordinary one, which will travel in chunks.
[[gnu::cold]] inline at::Tensor shared_zeros(std::int64_t count, at::ScalarType type) {
  try {
    auto* const segment = new Segment(std::max<std::size_t>(count * c10::elementSize(type), 1));
    return at::for_blob(segment->data(), {count}).context(segment, delete_segment).options(type).make_tensor();
  } catch (const Error&) {
    warn({current_cause(), "; working in chunks instead"});
    return at::zeros({count}, type);
  }
}

class ShmTransport final : public Transport {
 public:
  /// A collective over the group. If any rank cannot take part, all return null, with the reason in `problem`.
  [[gnu::cold]] static std::unique_ptr<Transport> connect(Monitor& monitor, CallLog& log, bool spin,
                                                          std::string& problem) {
    const std::string key = text({"shm/", log.id, "/"});
    const int rank = log.own;
    Address address;
    if (rank > 0) {
      const std::string posted = monitor.await(key + "address", log.ranks[0], "setting up shared memory");
      std::memcpy(&address, posted.data(), std::min(posted.size(), sizeof address));
    }

    std::shared_ptr<Segment> control;
    try {
      if (rank == 0) control = new_shared<Segment>(Exchange::control_bytes(log.size()));
      if (rank > 0) control = new_shared<Segment>(address);
      control->disown();
      control->mark(rank);
      address = control->address();
    } catch (const Error&) {
      problem = current_cause();
    }
    if (rank == 0) monitor.post(key + "address", std::string(reinterpret_cast<const char*>(&address), sizeof address));

    monitor.post(text({key, rank}), "." + std::exchange(problem, ""));
    for (int peer = 0; peer < log.size(); ++peer) {
      const std::string theirs = monitor.await(text({key, peer}), log.ranks[peer], "setting up shared memory");
      if (problem.empty()) problem = theirs.substr(1);
    }
    if (!problem.empty()) return nullptr;
    return std::make_unique<ShmTransport>(monitor, log, Exchange(std::move(control), rank, log.size(), spin));
  }

  ShmTransport(Monitor& monitor, CallLog& log, Exchange exchange)
      : monitor_(monitor), log_(log), exchange_(std::move(exchange)) {}

  std::unique_ptr<Pending> submit(const Collective& collective) override {
    at::Tensor host = collective.flat.is_cpu() ? collective.flat : collective.flat.cpu();
    // With the parts interleaved, the bytes that change places lie in one element, and so in one chunk.
    const bool swaps = collective.kind == Collective::Kind::all_to_all;
    const std::int64_t interleaved = swaps ? log_.size() : 1;
    if (swaps) host = host.view({interleaved, -1}).t().contiguous();
    const Exchange::Request request{
        .signature = collective.signature(),
        .data = static_cast<char*>(host.mutable_data_ptr()),
        .count = static_cast<std::size_t>(host.numel() / interleaved),
        .element_bytes = host.itemsize() * interleaved,
        .segment = host.numel() > 0 ? host.storage().data_ptr().cast_context<Segment>(delete_segment) : nullptr,
        .sum = kernel_for(collective.kind, host.scalar_type()),
        .bounds = {collective.bounds.data(), collective.bounds.size()}};
    const LoggedCall call(log_, collective.label, request.signature, host);
    Observer observer(monitor_, call);
    exchange_.run(request, observer);
    if (swaps) collective.flat.view({interleaved, -1}).copy_(host.t());
    if (!swaps && !collective.flat.is_cpu()) collective.flat.copy_(host);
    return nullptr;
  }

  /// The ranks' own cores do the adding, so starting early would only make them wait for each other more often.
  bool overlaps() const override { return false; }
  bool shares_memory() const override { return true; }
  bool has_lost(int member) const override { return exchange_.has_lost(member); }

 private:
  struct Observer final : Exchange::Observer {
    Observer(Monitor& monitor, const LoggedCall& call) : wait(monitor, call) {}
    void mismatched() override { wait.mismatched(); }
    void lost(int member) override { wait.lost(member); }
    void waiting() override { wait.check(); }

    Wait wait;
  };

  static Exchange::Sum kernel_for(Collective::Kind kind, at::ScalarType type) {
    if (kind == Collective::Kind::all_gather) return nullptr;
    if (kind == Collective::Kind::all_to_all) return transpose_bytes;
    if (type == at::kFloat) return sum_into<float>;
    if (type == at::kDouble) return sum_into<double>;
    if (type == at::kLong) return sum_into<std::uint64_t>;  // The same bits, and it may wrap.
    if (type == at::kInt) return sum_into<std::uint32_t>;
    if (type == at::kChar || type == at::kByte) return sum_into<std::uint8_t>;
    if (type == at::kBFloat16) return sum_into<at::BFloat16>;
    if (type == at::kHalf) return sum_into<at::Half>;
    fail({"cannot add tensors of ", c10::toString(type)});
  }

  Monitor& monitor_;
  CallLog& log_;
  Exchange exchange_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
