// Sends the buckets, in their order, and waits for them.
#pragma once

#include <vector>

#include "lockstep/comm/communicator.hpp"
#include "lockstep/extend/reductions.hpp"
#include "lockstep/gradients/buckets.hpp"
#include "lockstep/gradients/trailer.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The way that a sweep's gradient takes.
struct Route {
  Communicator* sharing = nullptr;   // All whose gradients are summed.
  Communicator* shards = nullptr;    // If given, each of these ranks receives only its own region...
  Communicator* replicas = nullptr;  // ...and then sums it with those that hold the same shard, if there are any.
  bool into_shard = true;            // Whether the sum belongs in `Bucket::shard`, or stays in `flat`.
  BucketCodecHandle codec = {};
  bool codec_needs_count = false;
};

/// A reduction sends every bucket once. A sweep has one, or with `BucketOptions::accumulate` one for each pass.
///
/// Transient buckets keep to a budget of three: one that travels, the transport's scratch copy of it, and one that
/// fills. When a bucket leaves depends on this rank's backward, but the order of the collectives never does.
class Reducer : Immovable {
 public:
  explicit Reducer(Buckets& buckets) : buckets_(buckets) {}

  /// `finish_gathering` is for ranks that gather weights during a pass, and returns once all have stopped doing that.
  void begin_sweep(const Route& route, const Label& label, c10::function_ref<void()> finish_gathering) {
    route_ = route;
    label_ = label;
    finish_gathering_ = finish_gathering;
    transient_ = buckets_.options.transient && route.shards;
    reductions_ = 0;
    count_of_sweep_ = 0;
    in_flight_.clear();  // A rank on its own may go on after a throw.
    announced_.reset();
    if (!route.sharing->communicates()) route_.codec = {};
    for (GradientSlot& slot : buckets_.slots) {
      slot.used = false;
      slot.late.reset();
    }
    for (const Bucket& bucket : buckets_.buckets) buckets_.release(bucket);
    begin_reduction();
  }

  bool reduces_each_pass() const { return route_.into_shard && buckets_.options.accumulate; }

  /// Called before a reduction's last backward, with its count in the buckets' unit. If the codec needs the sum of
  /// those, it travels while backward runs.
  void announce(double count, bool ends_sweep) {
    ends_sweep_ = ends_sweep;
    if (!route_.codec || !route_.codec_needs_count) return;
    if (finish_gathering_) finish_gathering_();
    announced_ = at::full({1}, count, at::kDouble);
    announcement_ = route_.sharing->submit({Collective::Kind::all_reduce, announced_, label_});
  }

  /// How many buckets have left in this reduction.
  std::size_t sent() const { return sent_; }

  /// Whether buckets may leave during backward.
  bool sends_early(at::Device device) const { return transient_ || route_.sharing->overlaps(device); }

  /// Gives a bucket memory for its first gradient. If `may_send`, backward is taken to have moved on from the buckets
  /// two or more before it, whose missing parameters are unused, and those leave.
  void open(const GradientSlot& first, bool may_send) {
    const std::size_t index = first.bucket;
    if (transient_) {
      const bool in_order = index > 0 && buckets_.buckets[index - 1].started;
      const auto is_behind = [&] { return buckets_.earliest_in(buckets_.buckets[sent_]) > first.parameter; };
      while (may_send && in_order && sent_ + 1 < index && is_behind()) send_next();
      if (bytes_held() + 2 * static_cast<std::int64_t>(buckets_.buckets[index].flat.nbytes()) > 3 * bucket_bytes)
        receive_all();
    }
    buckets_.acquire(buckets_.buckets[index]);
    buckets_.buckets[index].started = true;
  }

  void send_next() { send(nullptr); }

  /// After the last backward: has the ranks tell each other which parameters they have used.
  void join(Trailer& trailer) {
    any_late_ = std::ranges::any_of(buckets_.slots, [](const GradientSlot& slot) { return slot.late.defined(); });
    trailer.flag(any_late_);
    for (GradientSlot& slot : buckets_.slots) trailer.flag(slot.used);
  }

  /// Sends what is left, with `trailer` if given, waits for all, and delivers that. `meanwhile` runs before the wait.
  void finish(Trailer* trailer = nullptr, c10::function_ref<void()> meanwhile = {}) {
    const std::size_t count = buckets_.buckets.size();
    const bool rides = trailer && has_room_for(*trailer);
    while (sent_ < count) send(rides && sent_ + 1 == count ? trailer : nullptr);
    Work trailer_work;
    if (trailer && !rides)
      trailer_work = route_.sharing->submit({Collective::Kind::all_reduce, trailer->cells(), label_});
    if (meanwhile) meanwhile();
    learn_count();
    receive_all();
    trailer_work.wait();
    for (Transfer& transfer : between_replicas_) complete(transfer, buckets_.buckets[transfer.bucket].shard, 0);
    between_replicas_.clear();
    ++reductions_;
    begin_reduction();

    if (!trailer) return;
    if (rides) trailer->copy_from(buckets_.buckets.back().storage, buckets_.buckets.back().flat.numel());
    trailer->deliver();
    if (any_late_) reduce_late();
  }

 private:
  struct Transfer {
    std::size_t bucket = 0;
    Work work;
    at::Tensor code;  // What travels, if there is a codec.
    double count = 1;
  };

  /// One more reduction, of the gradients that came too late on any rank.
  [[gnu::cold]] void reduce_late() {
    const PlainMath plain;
    std::vector<bool> flags;
    flags.reserve(buckets_.slots.size());
    for (const GradientSlot& slot : buckets_.slots) flags.push_back(slot.late.defined());
    Trailer message;
    message.flags(flags);
    message.exchange(*route_.sharing, label_);

    Tensors late;
    for (std::size_t i = 0; i < flags.size(); ++i) {
      GradientSlot& slot = buckets_.slots[i];
      if (!flags[i]) continue;
      if (!slot.late.defined()) slot.late = at::zeros(slot.weight.sizes(), slot.gradient.options());
      late.push_back(slot.late);
    }
    sum_in_place(Group(*route_.sharing, label_), late, label_.what);
    for (GradientSlot& slot : buckets_.slots) {
      if (slot.late.defined()) add_late(slot, std::exchange(slot.late, {}));
    }
  }

  void begin_reduction() {
    sent_ = 0;
    for (GradientSlot& slot : buckets_.slots) slot.filled = false;
    for (Bucket& bucket : buckets_.buckets) bucket.started = false;
  }

  bool has_room_for(const Trailer& trailer) const {
    if (buckets_.buckets.empty() || route_.shards || route_.codec) return false;
    const Bucket& last = buckets_.buckets.back();
    return last.flat.is_cpu() && last.flat.numel() + trailer.size() <= last.storage.numel();
  }

  std::int64_t bytes_held() const {
    std::size_t bytes = 0;
    for (const Transfer& transfer : in_flight_) bytes += 2 * buckets_.buckets[transfer.bucket].flat.nbytes();
    for (std::size_t i = sent_; i < buckets_.buckets.size(); ++i) {
      if (buckets_.buckets[i].started) bytes += buckets_.buckets[i].flat.nbytes();
    }
    return static_cast<std::int64_t>(bytes);
  }

  void learn_count() {
    if (!announced_.defined()) return;
    announcement_.wait();
    count_ = std::exchange(announced_, {}).item<double>();
    count_of_sweep_ += count_;
  }

  void send(Trailer* trailer) {
    const PlainMath plain;
    if (finish_gathering_) finish_gathering_();
    learn_count();
    if (transient_) receive_all();
    const std::size_t index = sent_++;
    Bucket& bucket = buckets_.buckets[index];
    buckets_.acquire(bucket);
    zero_what_is_unfilled(bucket);

    Transfer& transfer = in_flight_.emplace_back(encoded(index, bucket.flat, count_));
    at::Tensor flat = route_.codec ? transfer.code : bucket.flat;
    if (trailer) {
      trailer->copy_to(bucket.storage, flat.numel());
      flat = alias(bucket.storage, 0, {flat.numel() + trailer->size()});
    }
    if (flat.numel() == 0) return;
    if (route_.shards) {
      transfer.work = route_.shards->submit({Collective::Kind::reduce_scatter, flat, label_, bucket.bounds});
    } else {
      transfer.work = route_.sharing->submit({Collective::Kind::all_reduce, flat, label_});
    }
    // Later, a rank might wait for a replica while its own group waits for it.
    if (finish_gathering_ && transient_ && (route_.replicas || !route_.shards->overlaps(flat.device()))) receive_all();
  }

  void zero_what_is_unfilled(const Bucket& bucket) const {
    Tensors unfilled;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      if (buckets_.slots[i].filled) continue;
      for (const ShardView& piece : buckets_.slots[i].views) unfilled.push_back(piece.view);
    }
    if (!unfilled.empty()) at::_foreach_zero_(unfilled);
    // Norms include the padding, and clipping by a NaN would have spoilt it for good.
    if (bucket.padding.defined()) bucket.flat.index_fill_(0, bucket.padding, 0);
  }

  Transfer encoded(std::size_t bucket, const at::Tensor& values, double count) const {
    if (!route_.codec) return {bucket, {}, {}};
    if (!route_.codec_needs_count) count = 1;
    at::Tensor code = route_.codec.encode(route_.codec.policy, values, count);
    if (code.sizes() != values.sizes() || !code.is_contiguous()) {
      fail({"a BucketCodec encoded ", shape_of(values), " as ", shape_of(code),
            "; return a dense tensor of that length"});
    }
    return {bucket, {}, std::move(code), count};
  }

  /// Waits, and decodes into `values`, which start `offset` elements into what travelled.
  void complete(Transfer& transfer, const at::Tensor& values, std::int64_t offset) const {
    transfer.work.wait();
    const PlainMath plain;
    if (!route_.codec) return;
    route_.codec.decode(route_.codec.policy, alias(transfer.code, offset, values.sizes()), values, transfer.count);
  }

  void receive_all() {
    const PlainMath plain;
    for (Transfer& transfer : in_flight_) {
      const Bucket& bucket = buckets_.buckets[transfer.bucket];
      const at::Tensor& received = route_.shards ? bucket.region : bucket.flat;
      complete(transfer, received, received.storage_offset());
      if (route_.into_shard && !bucket.shard.is_same(bucket.region)) {
        if (reductions_ == 0) {
          bucket.shard.copy_(bucket.region);
        } else {
          bucket.shard.add_(bucket.region);
        }
      }
      if (transient_) buckets_.release(bucket);
      if (route_.replicas && ends_sweep_ && bucket.shard.numel() > 0) send_to_replicas(transfer.bucket);
    }
    in_flight_.clear();
  }

  void send_to_replicas(std::size_t index) {
    const at::Tensor& shard = buckets_.buckets[index].shard;
    Transfer& transfer = between_replicas_.emplace_back(encoded(index, shard, count_of_sweep_));
    transfer.work =
        route_.replicas->submit({Collective::Kind::all_reduce, route_.codec ? transfer.code : shard, label_});
  }

  void add_late(const GradientSlot& slot, const at::Tensor& late) const {
    if (route_.into_shard) {
      slot.gradient.add_(alias(late, slot.span.begin, slot.gradient.sizes()));
    } else {
      for (const ShardView& piece : slot.views) piece.view.add_(piece.of(late));
    }
  }

  Buckets& buckets_;
  Route route_;
  Label label_;
  c10::function_ref<void()> finish_gathering_;
  bool transient_ = false;
  bool any_late_ = false;
  std::size_t sent_ = 0;
  int reductions_ = 0;
  bool ends_sweep_ = false;
  std::vector<Transfer> in_flight_;
  std::vector<Transfer> between_replicas_;
  at::Tensor announced_;
  Work announcement_;
  double count_ = 0;
  double count_of_sweep_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
