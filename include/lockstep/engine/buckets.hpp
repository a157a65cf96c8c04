// Where gradients live: flat buffers in a fixed order, the same on all ranks.
//
// A bucket has one region for each shard, so that a reduce-scatter hands every rank its own. Unsharded, that is one.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/comm/shm/transport.hpp"
#include "lockstep/engine/shares.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The pieces of one parameter that neighbouring ranks hold, all of one length: a row of `view` for each.
struct Run {
  std::int64_t begin = 0;
  at::Tensor view;
  bool own = false;

  /// The same elements of a contiguous tensor with the parameter's shape.
  at::Tensor of(const at::Tensor& dense) const {
    if (view.numel() == dense.numel()) return dense.view(view.sizes());
    return dense.as_strided(view.sizes(), {view.size(1), 1}, dense.storage_offset() + begin);
  }
};

/// A trainable parameter's place in the buckets.
struct Place {
  std::size_t parameter = 0;  // In the registry.
  at::Tensor weight = {};
  std::size_t bucket = 0;
  std::vector<Run> runs = {};
  Span span = {};            // This rank's elements...
  at::Tensor gradient = {};  // ...and their reduced gradient: flat if cut evenly, else in the parameter's shape.

  bool used = false;    // By this rank during a sweep; after it, by any sharing rank.
  bool filled = false;  // Whether the bucket holds a gradient for it yet.
  bool fired = false;
  bool missed = false;   // Whether it has ever gone unused.
  at::Tensor late = {};  // What arrived after the bucket had left.
};

struct Bucket {
  at::Tensor storage;  // `flat`, and in the last bucket room for the tally.
  at::Tensor flat;
  at::Tensor region;   // This rank's part of `flat`.
  at::Tensor share;    // Where its reduced gradient ends up: the region, unless several reductions add up.
  at::Tensor padding;  // The indices in `flat` that belong to no parameter, if any.
  std::vector<std::int64_t> bounds;
  std::size_t first = 0;  // Its places are [first, last).
  std::size_t last = 0;
  std::size_t waiting = 0;
};

struct BucketOptions {
  bool overlap = false;     // Several buckets pay only if early ones can leave early.
  bool shared = false;      // In memory that peers can reach.
  bool accumulate = false;  // Several reductions a sweep.
  std::int64_t spare = 0;   // Elements of room after the last bucket.
};

/// A tensor over the memory of `base` that autograd does not count as a view, since `zero_grad()` refuses those.
inline at::Tensor alias(const at::Tensor& base, std::int64_t offset, at::IntArrayRef sizes,
                        at::IntArrayRef strides = {}) {
  return at::empty({0}, base.options()).set_(base.storage(), base.storage_offset() + offset, sizes, strides);
}

class Buckets {
 public:
  static constexpr std::int64_t bucket_bytes = std::int64_t{25} << 20;

  std::vector<Place> places;
  std::vector<Bucket> buckets;

  [[gnu::cold]] Buckets(const NamedTensors& parameters, const Shares& shares, BucketOptions options) {
    // Backward mostly runs against the order of registration. Doubles go last, so the tally has their precision.
    std::vector<std::vector<std::size_t>> kinds;
    for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
      const std::size_t first_kind = kinds.size();
      for (std::size_t i = parameters.size(); i-- > 0;) {
        const at::Tensor& weight = parameters[i].tensor;
        if (!weight.requires_grad() || widened(weight.scalar_type()) != type) continue;
        std::size_t kind = first_kind;
        while (kind < kinds.size() && parameters[kinds[kind][0]].tensor.device() != weight.device()) ++kind;
        if (kind == kinds.size()) kinds.emplace_back();
        kinds[kind].push_back(i);
      }
    }
    for (const std::vector<std::size_t>& kind : kinds) {
      std::int64_t bytes = 0;
      for (const std::size_t i : kind) {
        const at::Tensor& weight = parameters[i].tensor;
        const auto size = static_cast<std::int64_t>(weight.numel() * c10::elementSize(widened(weight.scalar_type())));
        if (i == kind[0] || (options.overlap && bytes + size > bucket_bytes)) {
          buckets.emplace_back().first = places.size();
          bytes = 0;
        }
        bytes += size;
        places.push_back({.parameter = i, .weight = weight, .bucket = buckets.size() - 1});
        buckets.back().last = places.size();
      }
    }
    for (Bucket& bucket : buckets) lay_out(bucket, shares, options, &bucket == &buckets.back() ? options.spare : 0);
  }

  /// A parameter's whole gradient, as `flat` holds it.
  static at::Tensor whole(const Place& place) {
    if (place.runs.size() == 1) return place.runs[0].view.view(place.weight.sizes());
    const at::Tensor dense =
        at::empty(place.weight.sizes(), place.weight.options().dtype(widened(place.weight.scalar_type())));
    for (const Run& run : place.runs) run.of(dense).copy_(run.view);
    return dense;
  }

  /// Frees every `flat` until `acquire`. The views survive, since they hold the storage and not its memory.
  void release() {
    for (Bucket& bucket : buckets) {
      bucket.storage.storage().set_data_ptr_noswap(at::DataPtr(nullptr, bucket.storage.device()));
      bucket.storage.storage().set_nbytes(0);
    }
  }

  void acquire() {
    for (Bucket& bucket : buckets) {
      if (bucket.storage.storage().nbytes() == bucket.storage.nbytes()) continue;
      const at::Tensor fresh = at::zeros_like(bucket.storage);
      bucket.storage.storage().set_data_ptr_noswap(std::move(fresh.storage().mutable_data_ptr()));
      bucket.storage.storage().set_nbytes(fresh.nbytes());
    }
  }

 private:
  [[gnu::cold]] void lay_out(Bucket& bucket, const Shares& shares, const BucketOptions& options, std::int64_t spare) {
    const at::Tensor& sample = places[bucket.first].weight;
    const auto tensor_options = at::dtype(widened(sample.scalar_type())).device(sample.device());
    const int ranks = shares.ranks();
    // Even pieces get the same room in every region, so that many ranks' pieces are one strided view. A GPU's kernels
    // want them aligned.
    const auto room = [&](const Place& place, int rank) {
      const std::int64_t count = place.weight.numel();
      const std::int64_t needed =
          shares.cut() == Shares::Cut::even ? (count + ranks - 1) / ranks : shares.length(place.parameter, count, rank);
      return sample.is_cpu() ? needed : (needed + 3) / 4 * 4;
    };
    bucket.bounds = {0};
    for (int rank = 0; rank < ranks; ++rank) {
      bucket.bounds.push_back(bucket.bounds.back());
      for (std::size_t i = bucket.first; i < bucket.last; ++i) bucket.bounds.back() += room(places[i], rank);
    }

    const std::int64_t size = bucket.bounds.back();
    const std::int64_t own = bucket.bounds[shares.rank()];
    bucket.storage = options.shared && sample.is_cpu() ? shared_zeros(size + spare, widened(sample.scalar_type()))
                                                       : at::zeros({size + spare}, tensor_options);
    bucket.flat = alias(bucket.storage, 0, {size});
    bucket.region = alias(bucket.storage, own, {bucket.bounds[shares.rank() + 1] - own});
    bucket.share = options.accumulate ? at::zeros_like(bucket.region) : bucket.region;

    std::vector<std::int64_t> offsets = bucket.bounds;
    std::vector<std::int64_t> padding;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      Place& place = places[i];
      place.span = shares.own(place.parameter, place.weight.numel());
      const bool shaped = shares.cut() != Shares::Cut::even && shares.owns(place.parameter);
      place.gradient = alias(bucket.share, offsets[shares.rank()] - own,
                             shaped ? place.weight.sizes() : at::IntArrayRef(place.span.length));
      place.runs = runs_of(place, bucket, shares, offsets);
      for (int rank = 0; rank < ranks; ++rank) {
        const std::int64_t filled = offsets[rank] + shares.length(place.parameter, place.weight.numel(), rank);
        offsets[rank] += room(place, rank);
        for (std::int64_t index = filled; index < offsets[rank]; ++index) padding.push_back(index);
      }
    }
    if (!padding.empty()) bucket.padding = at::tensor(padding, at::kLong).to(sample.device());
  }

  [[gnu::cold]] static std::vector<Run> runs_of(const Place& place, const Bucket& bucket, const Shares& shares,
                                                const std::vector<std::int64_t>& offsets) {
    const auto length = [&](int rank) { return shares.length(place.parameter, place.weight.numel(), rank); };
    std::vector<Run> runs;
    std::int64_t begin = 0;
    for (int first = 0, last = 1; first < shares.ranks(); first = last++) {
      const bool own = first == shares.rank();
      while (!own && last < shares.ranks() && last != shares.rank() && length(last) == length(first)) ++last;
      if (length(first) == 0) continue;
      const bool all = length(first) == place.weight.numel();
      runs.push_back({begin,
                      all ? alias(bucket.storage, offsets[first], place.weight.sizes())
                          : alias(bucket.storage, offsets[first], {last - first, length(first)}, {bucket.bounds[1], 1}),
                      own});
      begin += runs.back().view.numel();
    }
    return runs;
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
