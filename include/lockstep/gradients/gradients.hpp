// The owner of a trainer's gradient.
#pragma once

#include <vector>

#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/gradients/collector.hpp"
#include "lockstep/support/scalar_sum.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Gradients : Immovable {
 public:
  Gradients() = default;

  /// A `.grad` over shared memory would keep a file descriptor open for as long as the model lives.
  ~Gradients() {
    if (!buckets_.options.shared) return;
    for (const GradientSlot& slot : buckets_.slots) {
      if (slot.weight.grad().is_same(slot.gradient)) slot.weight.mutable_grad() = slot.gradient.clone();
    }
  }

  /// The parameters have changed.
  void discard() {
    collector_.detach();
    buckets_ = {};
    built_ = false;
  }

  bool fit(const BucketOptions& options) const { return built_ && buckets_.options == options; }

  [[gnu::cold]] void build(const NamedTensors& parameters, const ShardMap& shards, const BucketOptions& options) {
    discard();
    buckets_ = Buckets(parameters, shards, options);
    slot_of_.assign(parameters.size(), nullptr);
    for (const GradientSlot& slot : buckets_.slots) slot_of_[slot.parameter] = &slot;
    built_ = true;
  }

  /// Before each sweep. A probe's gradient stays whole, where a step's ends up in shards.
  void begin_sweep(bool probe) {
    whole_ = probe;
    overwritten_ = false;
    for (GradientSlot& slot : buckets_.slots) {
      if (buckets_.options.direct) slot.gradient.reset();
    }
    collector_.attach();
  }

  Buckets& buckets() { return buckets_; }
  Collector& collector() { return collector_; }

  /// Null unless the last sweep gave this parameter a gradient.
  const GradientSlot* used_slot(std::size_t parameter) const {
    return built_ && slot_of_[parameter] && slot_of_[parameter]->used ? slot_of_[parameter] : nullptr;
  }

  at::Tensor gradient_of(const GradientSlot& slot) const {
    if (overwritten_) fail({"under sharding the gradient is gone after the update; read it in before_update"});
    return whole_ ? buckets_.whole(slot) : slot.gradient;
  }

  /// By a tensor of one element.
  void scale(const at::Tensor& factor) const { scale(factor, whole_); }
  /// This rank's shard, or the whole of what the buckets hold.
  void scale(const at::Tensor& factor, bool whole) const { scale_in_place(parts(whole), factor); }

  ScalarSum sum_of_squares(bool whole) const {
    const PlainMath plain;
    ScalarSum squares;
    Tensors elsewhere;
    // ATen's sum on the CPU depends on the number of threads, and ranks must get the same bits.
    for (const at::Tensor& values : parts(whole)) {
      if (!values.is_cpu()) {
        elsewhere.push_back(values);
      } else if (values.scalar_type() == at::kFloat) {
        squares.add(detail::sum_of_squares(values.const_data_ptr<float>(), values.numel()));
      } else {
        squares.add(detail::sum_of_squares(values.const_data_ptr<double>(), values.numel()));
      }
    }
    if (!elsewhere.empty()) squares.add(total_norm(elsewhere).square());
    return squares;
  }

  /// After a sharded update: the weights travel in the buckets, whose gradients are spent.
  void all_gather_weights(Communicator& shards, const Label& label) {
    const PlainMath plain;
    overwritten_ = true;
    std::vector<Work> works(buckets_.buckets.size());
    std::size_t received = 0;
    const auto receive_up_to = [&](std::size_t end) {
      for (; received < end; ++received) {
        works[received].wait();
        copy_weights(buckets_.buckets[received], /*outgoing=*/false);
        buckets_.release(buckets_.buckets[received]);
      }
    };
    for (std::size_t i = 0; i < works.size(); ++i) {
      const Bucket& bucket = buckets_.buckets[i];
      if (buckets_.options.transient && i > 0) receive_up_to(i - 1);
      buckets_.acquire(bucket);
      if (copy_weights(bucket, /*outgoing=*/true))
        works[i] = shards.submit({Collective::Kind::all_gather, bucket.flat, label, bucket.bounds});
    }
    receive_up_to(works.size());
  }

 private:
  /// Dense tensors that hold each element of the gradient once.
  Tensors parts(bool whole) const {
    Tensors all;
    for (const Bucket& bucket : buckets_.buckets) all.push_back(whole ? bucket.flat : bucket.shard);
    for (std::size_t i = 0; buckets_.options.direct && i < buckets_.slots.size(); ++i) {
      if (buckets_.slots[i].used) all.push_back(buckets_.slots[i].gradient);
    }
    return all;
  }

  /// This rank's pieces of the updated weights into the bucket, or the other ranks' out of it. Returns whether any rank
  /// has one.
  bool copy_weights(const Bucket& bucket, bool outgoing) const {
    TransferQueue pieces;
    Tensors strided_weights, dense_copies;
    bool any = false;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      const GradientSlot& slot = buckets_.slots[i];
      if (!slot.used || slot.views.empty()) continue;
      any = true;
      const at::Tensor dense = slot.weight.contiguous();
      for (const ShardView& piece : slot.views) {
        if (outgoing && piece.own) pieces.push(piece.view, piece.of(dense));
        if (!outgoing && !piece.own) pieces.push(piece.of(dense), piece.view);
      }
      if (outgoing) continue;
      mark_changed(slot.weight);
      if (dense.is_same(slot.weight)) continue;
      strided_weights.push_back(slot.weight);
      dense_copies.push_back(dense);
    }
    pieces.flush();
    copy_all(strided_weights, dense_copies);
    return any;
  }

  Buckets buckets_;
  Collector collector_{buckets_};
  std::vector<const GradientSlot*> slot_of_;  // By parameter.
  bool built_ = false;
  bool whole_ = false;
  bool overwritten_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
