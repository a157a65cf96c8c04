// Which samples a rank sees, and in which order.
#pragma once

#include <torch/data/samplers/base.h>
#include <torch/serialize/archive.h>

#include <array>
#include <memory>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>
#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/data/order.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct SamplerOptions {
  std::int64_t batch_size = 1;  // On each rank.
  std::uint64_t seed = 0;
  bool shuffle = true;
};

/// How far all ranks together have come. It means the same at any world size.
struct Position {
  std::int64_t epoch = 0;
  std::int64_t sample = 0;

  bool operator==(const Position&) const = default;
};

/// Each epoch's order is a pure function of the seed and the epoch, and rank r of R takes every R-th sample of it from
/// the r-th on. Nothing is padded or dropped. Every pass moves on to the next epoch by itself.
///
/// Copies share their position, so the one that you keep steers the one that a loader took.
class Sampler : public torch::data::samplers::Sampler<> {
 public:
  Sampler(const World& world, std::int64_t samples, SamplerOptions options = {})
      : Sampler(world.rank(), world.size(), samples, options) {}

  Sampler(int rank, int ranks, std::int64_t samples, SamplerOptions options = {})
      : rank_(rank), ranks_(ranks), samples_(samples), options_(options) {
    if (rank < 0 || rank >= ranks) detail::fail({"a sampler for rank ", rank, " of ", ranks, " is impossible"});
    if (samples < 0) detail::fail({"a sampler needs 0 samples or more, not ", samples});
    if (options.batch_size < 1)
      detail::fail({"a sampler's batch_size is ", options.batch_size, ", but must be 1 or more"});
  }

  std::int64_t samples() const { return samples_; }
  const SamplerOptions& options() const { return options_; }

  /// This rank's samples in `epoch`, in order.
  std::vector<std::int64_t> shard(std::int64_t epoch) const { return slice({epoch, 0}).indices(0, samples_); }

  /// Where the next pass starts.
  Position position() const { return shared_->next; }

  void seek(Position position) {
    if (position.epoch < 0 || position.sample < 0 || position.sample > samples_) {
      detail::fail({"a sampler of ", samples_, " samples cannot seek to sample ", position.sample, " of epoch ",
                    position.epoch});
    }
    shared_->next = position;
  }

  /// Where the latest pass stands once every rank has trained on `batches` of it, however far a loader has read ahead.
  Position position_after(std::int64_t batches) const {
    return {shared_->pass.epoch, std::min(samples_, shared_->pass.sample + batches * options_.batch_size * ranks_)};
  }

  /// How many batches the next pass has on this rank.
  std::int64_t batches_left() const { return (slice(position()).size + options_.batch_size - 1) / options_.batch_size; }

  /// The next pass over tensors with a row for each sample: a sized range-v3 view of `std::array<Tensor, N>`.
  template <std::convertible_to<at::Tensor>... Tensors>
  auto batches(const Tensors&... tensors) {
    return batches(std::array<at::Tensor, sizeof...(Tensors)>{tensors...});
  }

  template <std::size_t N>
  auto batches(const std::array<at::Tensor, N>& tensors) {
    for (const at::Tensor& tensor : tensors) check_rows(tensor.defined() && tensor.dim() > 0 ? tensor.size(0) : 0);
    const std::int64_t count = batches_left();
    reset();
    const auto batch = [tensors, slice = slice(shared_->pass), size = options_.batch_size](std::int64_t index) {
      const at::Tensor rows = at::tensor(slice.indices(index * size, size), at::kLong);
      std::array<at::Tensor, N> chosen;
      for (std::size_t i = 0; i < N; ++i) chosen[i] = tensors[i].index_select(0, rows.to(tensors[i].device()));
      return chosen;
    };
    return ranges::views::transform(ranges::views::iota(std::int64_t{0}, count), batch);
  }

  // What a torch::data loader calls.

  void reset(std::optional<std::size_t> samples = std::nullopt) override {
    if (samples) check_rows(static_cast<std::int64_t>(*samples));
    shared_->pass = std::exchange(shared_->next, {shared_->next.epoch + 1, 0});
    shared_->taken = 0;
  }

  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override {
    if (std::cmp_not_equal(batch_size, options_.batch_size)) {
      detail::fail({"the loader's batch_size is ", batch_size, ", but the sampler's is ", options_.batch_size,
                    "; give both the same"});
    }
    const auto indices = slice(shared_->pass).indices(shared_->taken, options_.batch_size);
    shared_->taken += std::ssize(indices);
    return indices.empty() ? std::nullopt : std::optional(std::vector<std::size_t>(indices.begin(), indices.end()));
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("epoch", c10::IValue(position().epoch));
    archive.write("sample", c10::IValue(position().sample));
  }

  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue epoch, sample;
    archive.read("epoch", epoch);
    archive.read("sample", sample);
    seek({epoch.toInt(), sample.toInt()});
  }

 private:
  /// This rank's part of a pass.
  struct Slice {
    detail::Order order;
    std::int64_t first;
    std::int64_t stride;
    std::int64_t size;

    std::vector<std::int64_t> indices(std::int64_t from, std::int64_t most) const {
      std::vector<std::int64_t> found;
      for (std::int64_t i = from; i < size && i - from < most; ++i) found.push_back(order[first + i * stride]);
      return found;
    }
  };

  struct Shared {
    Position next;
    Position pass;
    std::int64_t taken = 0;
  };

  Slice slice(Position start) const {
    const std::int64_t first = start.sample + rank_;
    return {{samples_, options_.seed, start.epoch, options_.shuffle},
            first,
            ranks_,
            (samples_ - first + ranks_ - 1) / ranks_};
  }

  void check_rows(std::int64_t rows) const {
    if (rows != samples_) detail::fail({"the sampler has ", samples_, " samples, but the data has ", rows});
  }

  int rank_;
  int ranks_;
  std::int64_t samples_;
  SamplerOptions options_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

namespace detail {

/// One pass over `data`: an array of tensors, a function that returns batches, or a loader.
template <class Data>
decltype(auto) pass_over(Sampler& sampler, Data& data) {
  if constexpr (requires { std::tuple_size<std::remove_cv_t<Data>>::value; } ||
                std::convertible_to<Data&, at::Tensor>) {
    return sampler.batches(data);
  } else if constexpr (std::invocable<Data&>) {
    return data();
  } else {
    return (data);
  }
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
