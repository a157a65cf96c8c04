// Where gradients live: flat buffers in a fixed order, the same on all ranks.
//
// A bucket has one region for each shard, so that a reduce-scatter hands every rank its own. With parameters a and b
// cut evenly over two ranks, and unsharded:
//
//     flat    | a, first half | b, first half | a, second half | b, second half |
//             |------- rank 0's region -------|-------- rank 1's region --------|
//
//     flat    | a | b |  room for the trailer, in the last bucket
//
// A GPU's kernels want each piece aligned, and even pieces get the same room in every region. What is left is padding.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "lockstep/comm/shm/transport.hpp"
#include "lockstep/compat/storage.hpp"
#include "lockstep/parameters/shard_map.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The pieces of one parameter that neighbouring ranks hold, all of one length: a row of `view` for each.
struct ShardView {
  std::int64_t begin = 0;
  at::Tensor view;
  bool own = false;

  /// The same elements of a tensor with the parameter's shape. Unless they are all of it, that is contiguous.
  at::Tensor of(const at::Tensor& whole) const {
    if (view.sizes() == whole.sizes()) return whole;
    return alias(whole, begin, view.sizes());
  }
};

/// A trainable parameter's place in the buckets.
struct GradientSlot {
  std::size_t parameter = 0;  // In the registry.
  at::Tensor weight = {};
  std::size_t bucket = 0;
  std::vector<ShardView> views = {};
  Span span = {};            // This rank's elements...
  at::Tensor gradient = {};  // ...and their reduced gradient: flat if the parameter is in pieces, else in its shape.

  bool used = false;         // By this rank during a sweep; after it, by any sharing rank.
  bool filled = false;       // Whether the bucket holds a gradient for it in this reduction.
  bool arrived = false;      // Whether its hook has run in this backward.
  bool ever_unused = false;  // Whether a step has gone by without it.
  at::Tensor late = {};      // What arrived after the bucket had left.
};

struct Bucket {
  at::Tensor storage;  // `flat`, and the room after it.
  at::Tensor flat;
  at::Tensor region;   // This rank's part of `flat`.
  at::Tensor shard;    // Where its reduced gradient ends up: the region, unless that is needed again before the update.
  at::Tensor padding;  // The indices in `flat` that belong to no parameter, if any.
  std::vector<std::int64_t> bounds;
  std::size_t first = 0;  // Its slots are [first, last).
  std::size_t last = 0;
  std::size_t waiting = 0;  // For how many of them this backward has brought nothing yet.
  bool of_pieces = false;   // Whether ranks keep only their pieces of its weights.
  bool started = false;     // Whether this reduction has put anything into it.
};

inline constexpr std::int64_t bucket_bytes = std::int64_t{25} << 20;
/// Three of these, and a gradient of `bucket_bytes` that autograd has just made, fit in three times `bucket_bytes`.
inline constexpr std::int64_t transient_bucket_bytes = std::int64_t{16} << 20;

struct BucketOptions {
  /// There are no buckets: nothing is added up, so a slot takes autograd's tensor as it is.
  bool direct = false;
  /// Several buckets pay only if early ones can leave early.
  bool several = false;
  /// A bucket has memory only while it fills and travels. Its shard stays.
  bool transient = false;
  /// In memory that peers can reach.
  bool shared = false;
  /// Several reductions a sweep.
  bool accumulate = false;
  /// Elements of room after the last bucket.
  std::int64_t spare = 0;
  /// The most that a transient bucket of several parameters holds.
  std::int64_t transient_bytes = transient_bucket_bytes;

  bool operator==(const BucketOptions&) const = default;
};

inline std::int64_t gradient_bytes(const at::Tensor& weight) {
  return weight.numel() * static_cast<std::int64_t>(c10::elementSize(widened(weight.scalar_type())));
}

class Buckets {
 public:
  BucketOptions options;
  std::vector<GradientSlot> slots;
  std::vector<Bucket> buckets;

  Buckets() = default;

  [[gnu::cold]] Buckets(const NamedTensors& parameters, const ShardMap& shards, const BucketOptions& options)
      : options(options) {
    // Backward mostly runs against the order of registration. Doubles go last, so the trailer has their precision.
    std::vector<bool> placed(parameters.size());
    for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
      for (std::size_t i = parameters.size(); i-- > 0;) {
        const at::Tensor& weight = parameters[i].tensor;
        if (!placed[i] && weight.requires_grad() && widened(weight.scalar_type()) == type)
          add_all_like(i, parameters, shards, placed);
      }
    }
    most_pooled_bytes_ = std::min(options.transient_bytes, std::int64_t{1} << 40);
    for (const GradientSlot& slot : slots) {
      const std::int64_t bytes = gradient_bytes(slot.weight);
      if (bytes <= bucket_bytes) most_pooled_bytes_ = std::max(most_pooled_bytes_, bytes);
    }
    // A transient one takes memory until all before it have left, so they leave in the order in which they fill.
    if (options.transient)
      std::ranges::stable_sort(buckets, std::greater(), [&](const Bucket& each) { return earliest_in(each); });
    for (std::size_t i = 0; i < buckets.size(); ++i) {
      for (std::size_t slot = buckets[i].first; slot < buckets[i].last; ++slot) slots[slot].bucket = i;
    }
    for (Bucket& bucket : buckets) lay_out(bucket, shards, &bucket == &buckets.back() ? options.spare : 0);
  }

  /// Its first parameter in the registry, whose gradient usually comes last.
  std::size_t earliest_in(const Bucket& bucket) const { return slots[bucket.last - 1].parameter; }

  /// A parameter's whole gradient, as `flat` holds it: a copy if it lies in pieces.
  at::Tensor whole(const GradientSlot& slot) const {
    if (options.direct) return slot.gradient;
    if (slot.views.size() == 1 && slot.views[0].view.is_contiguous())
      return alias(slot.views[0].view, 0, slot.weight.sizes());
    at::Tensor dense = at::empty(slot.weight.sizes(), buckets[slot.bucket].flat.options());
    for (const ShardView& piece : slot.views) piece.of(dense).copy_(piece.view);
    return dense;
  }

  /// Gives a bucket uninitialised memory, if it has none.
  void acquire(const Bucket& bucket) {
    if (has_memory(bucket.storage)) return;
    const bool pooled = is_pooled(bucket);
    if (!pooled) idle_blocks_.clear();
    if (idle_blocks_.empty()) {
      const auto bytes = pooled ? block_bytes() : static_cast<std::int64_t>(bucket.storage.nbytes());
      idle_blocks_.push_back(pooled && options.shared ? shared_zeros(bytes, at::kByte)
                                                      : at::empty({bytes}, bucket.storage.options().dtype(at::kByte)));
    }
    swap_memory(bucket.storage, idle_blocks_.back());
    idle_blocks_.pop_back();
  }

  void release(const Bucket& bucket) {
    if (!options.transient || bucket.storage.storage().nbytes() == 0) return;
    const at::Tensor block = at::empty({0}, bucket.storage.options().dtype(at::kByte));
    swap_memory(bucket.storage, block);
    const bool reusable = std::cmp_equal(block.storage().nbytes(), block_bytes());
    if (is_pooled(bucket) && reusable && idle_blocks_.size() < 2) idle_blocks_.push_back(block);
  }

 private:
  /// With room for padding.
  std::int64_t block_bytes() const { return most_pooled_bytes_ + (1 << 16); }

  /// Many buckets pass a few blocks of one size around, since allocating each anew leaves the CPU's heap full of holes.
  bool is_pooled(const Bucket& bucket) const {
    return buckets.size() > 3 && bucket.storage.is_cpu() && std::cmp_less_equal(bucket.storage.nbytes(), block_bytes());
  }

  /// Fills new buckets with parameter `last`, and the earlier ones of its device, widened type and kind of cut.
  [[gnu::cold]] void add_all_like(std::size_t last, const NamedTensors& parameters, const ShardMap& shards,
                                  std::vector<bool>& placed) {
    const at::Tensor& sample = parameters[last].tensor;
    const std::int64_t limit = options.transient ? options.transient_bytes : bucket_bytes;
    std::int64_t bytes = 0;
    for (std::size_t i = last + 1; i-- > 0;) {
      const at::Tensor& weight = parameters[i].tensor;
      if (!weight.requires_grad() || weight.device() != sample.device()) continue;
      if (widened(weight.scalar_type()) != widened(sample.scalar_type())) continue;
      if (shards.in_pieces(i) != shards.in_pieces(last)) continue;
      if (shards.keeps_only_a_piece(i) != shards.keeps_only_a_piece(last)) continue;
      placed[i] = true;
      slots.push_back({.parameter = i, .weight = weight, .span = shards.own(i, weight.numel())});
      if (options.direct) continue;
      if (i == last || (options.several && bytes + gradient_bytes(weight) > limit)) {
        buckets.emplace_back().first = slots.size() - 1;
        bytes = 0;
      }
      bytes += gradient_bytes(weight);
      buckets.back().of_pieces = shards.keeps_only_a_piece(i);
      buckets.back().last = slots.size();
    }
  }

  /// Even pieces get the same room in every region, so that many ranks' pieces are one strided view.
  static std::int64_t room(const GradientSlot& slot, const ShardMap& shards, int rank) {
    const std::int64_t count = slot.weight.numel();
    const std::int64_t needed = shards.in_pieces(slot.parameter) ? (count + shards.ranks() - 1) / shards.ranks()
                                                                 : shards.length(slot.parameter, count, rank);
    return slot.weight.is_cpu() ? needed : (needed + 3) / 4 * 4;
  }

  [[gnu::cold]] void lay_out(Bucket& bucket, const ShardMap& shards, std::int64_t spare) {
    bucket.bounds = {0};
    for (int rank = 0; rank < shards.ranks(); ++rank) {
      bucket.bounds.push_back(bucket.bounds.back());
      for (std::size_t i = bucket.first; i < bucket.last; ++i) bucket.bounds.back() += room(slots[i], shards, rank);
    }

    const at::Tensor& sample = slots[bucket.first].weight;
    const at::ScalarType type = widened(sample.scalar_type());
    const std::int64_t size = bucket.bounds.back();
    const std::int64_t own = bucket.bounds[shards.rank()];
    if (options.shared && !options.transient && sample.is_cpu()) {
      bucket.storage = shared_zeros(size + spare, type);
    } else {
      bucket.storage = at::empty({size + spare}, at::dtype(type).device(sample.device()));
      if (!options.transient) bucket.storage.zero_();  // A transient one's memory goes at once, and is best untouched.
    }
    release(bucket);
    bucket.flat = alias(bucket.storage, 0, {size});
    bucket.region = alias(bucket.storage, own, {bucket.bounds[shards.rank() + 1] - own});
    const bool apart = options.accumulate || options.transient;
    bucket.shard = apart ? at::zeros(bucket.region.sizes(), bucket.region.options()) : bucket.region;

    std::vector<std::int64_t> offsets = bucket.bounds;
    std::vector<std::int64_t> padding;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      GradientSlot& slot = slots[i];
      const bool shaped = !shards.in_pieces(slot.parameter) && shards.owns(slot.parameter);
      slot.gradient = alias(bucket.shard, offsets[shards.rank()] - own,
                            shaped ? slot.weight.sizes() : at::IntArrayRef(slot.span.length));
      slot.views = views_of(slot, bucket, shards, offsets);
      for (int rank = 0; rank < shards.ranks(); ++rank) {
        const std::int64_t filled = offsets[rank] + shards.length(slot.parameter, slot.weight.numel(), rank);
        offsets[rank] += room(slot, shards, rank);
        for (std::int64_t index = filled; index < offsets[rank]; ++index) padding.push_back(index);
      }
    }
    if (!padding.empty()) bucket.padding = at::tensor(padding, at::kLong).to(sample.device());
  }

  [[gnu::cold]] static std::vector<ShardView> views_of(const GradientSlot& slot, const Bucket& bucket,
                                                       const ShardMap& shards,
                                                       const std::vector<std::int64_t>& offsets) {
    const auto length = [&](int rank) { return shards.length(slot.parameter, slot.weight.numel(), rank); };
    std::vector<ShardView> views;
    std::int64_t begin = 0;
    for (int first = 0, last = 1; first < shards.ranks(); first = last++) {
      const bool own = first == shards.rank();
      while (!own && last < shards.ranks() && last != shards.rank() && length(last) == length(first)) ++last;
      if (length(first) == 0) continue;
      const bool all = length(first) == slot.weight.numel();
      views.push_back(
          {begin,
           all ? alias(bucket.storage, offsets[first], slot.weight.sizes())
               : alias(bucket.storage, offsets[first], {last - first, length(first)}, {bucket.bounds[1], 1}),
           own});
      begin += views.back().view.numel();
    }
    return views;
  }

  std::int64_t most_pooled_bytes_ = 0;  // A parameter that is larger than a unit has a bucket to itself.
  Tensors idle_blocks_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
