// The owner of a trainer's gradient.
#pragma once

#include <vector>

#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/gradients/collector.hpp"
#include "lockstep/parameters/registry.hpp"
#include "lockstep/support/scalar_sum.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The buckets are its own. A sweep fills them through the collector, and sends them through the reducer.
class Gradients : Immovable {
 public:
  explicit Gradients(Registry& registry) : registry_(registry) {}

  /// A `.grad` over shared memory would keep a file descriptor open for as long as the model lives.
  ~Gradients() {
    if (!buckets_.options.shared || buckets_.options.transient) return;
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

  bool is_built_with(const BucketOptions& options) const { return built_ && buckets_.options == options; }

  [[gnu::cold]] void build(const ShardMap& shards, const BucketOptions& options) {
    discard();
    buckets_ = Buckets(registry_.parameters(), shards, options);
    sharded_ = shards.sharded();
    slot_of_.assign(registry_.parameters().size(), nullptr);
    for (const GradientSlot& slot : buckets_.slots) slot_of_[slot.parameter] = &slot;
    built_ = true;
  }

  const BucketOptions& options() const { return buckets_.options; }
  Collector& collector() { return collector_; }
  Reducer& reducer() { return reducer_; }
  /// The sweep's. It outlives that, since an error may leave its collective running.
  Trailer& trailer() { return trailer_; }

  void begin_sweep(const Route& route, const Label& label, c10::function_ref<void()> finish_gathering) {
    whole_ = !route.into_shard;
    overwritten_ = false;
    for (GradientSlot& slot : buckets_.slots) {
      if (buckets_.options.direct) slot.gradient.reset();
    }
    trailer_.clear();
    reducer_.begin_sweep(route, label, finish_gathering);
    collector_.attach();
  }

  /// Whether the last sweep gave this parameter a gradient, on any sharing rank.
  bool has(std::size_t parameter) const { return built_ && slot_of_[parameter] && slot_of_[parameter]->used; }

  /// This rank's shard of it, or all of it if the sweep's route has left it whole.
  at::Tensor of(std::size_t parameter) const {
    if (overwritten_) fail({"under sharding the gradient is gone after the update; read it in before_update"});
    return whole_ ? buckets_.whole(*slot_of_[parameter]) : slot_of_[parameter]->gradient;
  }

  NamedTensors all() const {
    NamedTensors found;
    for (std::size_t i = 0; i < slot_of_.size(); ++i) {
      if (has(i)) found.push_back({registry_.parameters()[i].name, of(i)});
    }
    return found;
  }

  /// From now on no parameter has one.
  void drop() {
    for (GradientSlot& slot : buckets_.slots) slot.used = false;
  }

  /// Goes on with this rank's shard of the gradient. `sums` are none, or `all()` as a Codec has left them.
  void keep_shard(const NamedTensors& sums) {
    whole_ = false;
    CopyList pieces;
    for (std::size_t i = 0, next = 0; next < sums.size(); ++i) {
      if (!has(i)) continue;
      const GradientSlot& slot = *slot_of_[i];
      const at::Tensor own = alias(sums[next++].tensor, slot.span.begin, slot.gradient.sizes());
      if (!own.is_alias_of(slot.gradient)) transfer(slot.gradient, own, pieces);
    }
    pieces.flush();
  }

  /// A parameter that falls out of use may have been replaced, and a step that uses none trains nothing.
  void look_into_unused(std::int64_t step) {
    bool newly_unused = false;
    for (GradientSlot& slot : buckets_.slots) {
      if (!slot.used && !std::exchange(slot.ever_unused, true)) newly_unused = true;
    }
    if (newly_unused) registry_.refuse_newcomers();
    if (std::ranges::any_of(buckets_.slots, &GradientSlot::used)) return;
    fail({"the loss of step ", step,
          " depends on no parameter that requires a gradient, so it would train nothing; look for a detach(), a "
          "NoGradGuard or another copy of the model. To pass over a batch, return a LossSum with a count of 0"});
  }

  /// Leaves the gradient in `.grad`, as a plain step does, where that costs nothing.
  void show() const {
    for (const GradientSlot& slot : buckets_.slots) {
      const bool visible = !sharded_ && slot.used && slot.gradient.dtype() == slot.weight.dtype();
      if (slot.used) slot.weight.mutable_grad() = visible ? slot.gradient : at::Tensor();
    }
  }

  /// By a tensor of one element.
  void scale(const at::Tensor& factor) const { scale_in_place(stretches(), factor); }

  ScalarSum sum_of_squares() const {
    const PlainMath plain;
    ScalarSum squares;
    Tensors elsewhere;
    // ATen's sum on the CPU depends on the number of threads, and ranks must get the same bits.
    for (const at::Tensor& values : stretches()) {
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

  /// For `Weights::all_gather`: the updated shards travel in the buckets, whose gradients are spent.
  void carry_weights(Communicator& shards, const Label& label) {
    const PlainMath plain;
    overwritten_ = true;
    std::vector<Work> works(buckets_.buckets.size());
    std::size_t received = 0;
    const auto receive_up_to = [&](std::size_t end) {
      for (; received < end; ++received) {
        if (buckets_.buckets[received].of_pieces) continue;
        works[received].wait();
        copy_weights(buckets_.buckets[received], /*outgoing=*/false);
        buckets_.release(buckets_.buckets[received]);
      }
    };
    for (std::size_t i = 0; i < works.size(); ++i) {
      const Bucket& bucket = buckets_.buckets[i];
      if (bucket.of_pieces) continue;
      if (buckets_.options.transient && i > 0) receive_up_to(i - 1);
      buckets_.acquire(bucket);
      if (copy_weights(bucket, /*outgoing=*/true))
        works[i] = shards.submit({Collective::Kind::all_gather, bucket.flat, label, bucket.bounds});
    }
    receive_up_to(works.size());
  }

 private:
  /// Dense tensors that hold each element of the gradient once.
  Tensors stretches() const {
    Tensors found;
    for (const Bucket& bucket : buckets_.buckets) found.push_back(whole_ ? bucket.flat : bucket.shard);
    for (std::size_t i = 0; buckets_.options.direct && i < buckets_.slots.size(); ++i) {
      if (buckets_.slots[i].used) found.push_back(buckets_.slots[i].gradient);
    }
    return found;
  }

  /// This rank's pieces of the updated weights into the bucket, or the other ranks' out of it. Returns whether any rank
  /// has one.
  bool copy_weights(const Bucket& bucket, bool outgoing) const {
    CopyList pieces, strided_weights;
    bool any = false;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      const GradientSlot& slot = buckets_.slots[i];
      if (!slot.used || slot.views.empty()) continue;
      any = true;
      const at::Tensor dense = slot.weight.contiguous();
      for (const ShardView& piece : slot.views) {
        if (outgoing && piece.own) transfer(piece.view, piece.of(dense), pieces);
        if (!outgoing && !piece.own) transfer(piece.of(dense), piece.view, pieces);
      }
      if (outgoing) continue;
      mark_changed(slot.weight);
      if (!dense.is_same(slot.weight)) strided_weights.add(slot.weight, dense);
    }
    pieces.flush();
    strided_weights.flush();
    return any;
  }

  Registry& registry_;
  Buckets buckets_;
  Trailer trailer_;
  Reducer reducer_{buckets_};
  Collector collector_{buckets_, reducer_};
  std::vector<const GradientSlot*> slot_of_;  // By parameter.
  bool built_ = false;
  bool sharded_ = false;
  bool whole_ = false;
  bool overwritten_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
