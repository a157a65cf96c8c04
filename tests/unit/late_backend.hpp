// A c10d backend that records its calls, and carries them out as late as a GPU's stream might.
#pragma once

#include <deque>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "support.hpp"

namespace late {

/// Does nothing until a call is waited for, and then relays all calls up to that one through the job's own world.
/// Meanwhile their tensors hold rubbish, which spoils the result of whoever reads one early. A write is noticed too.
class Backend final : public c10d::Backend {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<Tensor>;

  /// Each call's kind, and its size if that is 1 KiB or more, as in "all_reduce 64K". The single integer by which
  /// ranks compare their labels is left out, and counted in `comparisons`.
  std::vector<std::string> calls;
  std::int64_t comparisons = 0;

  Backend() : c10d::Backend(::rank(), world().size()) {}
  const std::string getBackendName() const override { return "late"; }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions&) override {
    return hold("all_reduce", tensors[0], tensors[0], [](const Tensor& in) { return world().sum(in); });
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const auto root = static_cast<int>(options.rootRank);
    return hold("broadcast", tensors[0], tensors[0], [=](const Tensor& in) { return world().broadcast(in, root); });
  }

  Handle _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions&) override {
    return hold("reduce_scatter", output, input,
                [](const Tensor& in) { return world().sum(in).view({world().size(), -1})[::rank()]; });
  }

  Handle _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions&) override {
    return hold("all_gather", output, input, [](const Tensor& in) { return torch::cat(world().gather(in)); });
  }

  Handle alltoall_base(Tensor& output, Tensor& input, std::vector<std::int64_t>&, std::vector<std::int64_t>& lengths,
                       const c10d::AllToAllOptions&) override {
    return hold("all_to_all", output, input, [lengths](const Tensor& in) {
      Tensors parts;
      for (const Tensor& theirs : world().gather(in)) parts.push_back(theirs.split_with_sizes(lengths)[::rank()]);
      return torch::cat(parts);
    });
  }

 private:
  using Relay = std::function<Tensor(const Tensor&)>;

  struct Held {
    Tensor output, input, contents;
    Relay relay;
  };

  struct Ticket final : c10d::Work {
    Ticket(Backend& backend, std::size_t number) : backend(backend), number(number) {}
    bool isCompleted() override { return backend.finished_ >= number; }
    bool wait(std::chrono::milliseconds) override {
      while (!isCompleted()) backend.finish_one();
      return true;
    }

    Backend& backend;
    std::size_t number;
  };

  static Tensor bytes_of(const Tensor& tensor) { return tensor.detach().view(-1).view(torch::kByte); }

  Handle hold(const std::string& kind, const Tensor& output, const Tensor& input, Relay relay) {
    const std::size_t kibibytes = std::max(input.nbytes(), output.nbytes()) / 1024;
    if (kind == "all_reduce" && input.scalar_type() == torch::kInt64 && input.numel() == 1) {
      ++comparisons;
    } else {
      calls.push_back(kibibytes == 0 ? kind : kind + " " + std::to_string(kibibytes) + "K");
    }
    held_.push_back({output, input, input.detach().clone(), std::move(relay)});
    for (const Tensor& tensor : {output, input}) bytes_of(tensor).fill_(255);
    return c10::make_intrusive<Ticket>(*this, finished_ + held_.size());
  }

  void finish_one() {
    const Held held = std::move(held_.front());
    held_.pop_front();
    ++finished_;
    for (const Tensor& tensor : {held.output, held.input}) CHECK(bytes_of(tensor).eq(255).all().item<bool>());
    held.input.detach().copy_(held.contents);
    held.output.detach().copy_(held.relay(held.contents));
  }

  std::deque<Held> held_;
  std::size_t finished_ = 0;
};

/// A second world of the job's ranks. A test may let it fail, as an error inside a step does, if all ranks do so.
struct World {
  c10::intrusive_ptr<Backend> backend = c10::make_intrusive<Backend>();
  ls::World world{backend};

  /// The calls that `work` makes, separated by commas.
  std::string calls_of(const std::function<void()>& work) {
    backend->calls.clear();
    backend->comparisons = 0;
    const ls::Traffic traffic = traffic_of(work, world);
    CHECK(traffic.collectives <= std::ssize(backend->calls) + backend->comparisons);
    std::string all;
    for (const std::string& call : backend->calls) all += (all.empty() ? "" : ", ") + call;
    return all;
  }
};

}  // namespace late
