// Sends the buckets, in their order, and waits for them.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "lockstep/comm/communicator.hpp"
#include "lockstep/engine/collector.hpp"
#include "lockstep/engine/tally.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The rounds of one sweep. A round sends every bucket once.
class Reducer : Immovable {
 public:
  struct Options {
    bool scatter = false;     // Each rank gets only its own region.
    bool into_share = false;  // The result belongs in `Bucket::share`.
    std::optional<at::ScalarType> wire = std::nullopt;
  };

  Reducer(Buckets& buckets, Collector& collector, Communicator& group, const Label& label, Options options)
      : buckets_(buckets), collector_(collector), group_(group), label_(label), options_(options) {
    if (!group.communicates()) options_.wire.reset();
    for (Place& place : buckets.places) {
      place.used = false;
      place.late.reset();
    }
    begin_round();
  }

  /// Starts a round. fp16 has too little range for gradients that are not yet divided by their count, so for it the
  /// round's `count`, in the buckets' unit, goes ahead while backward runs.
  void announce(double count) {
    if (options_.wire != at::kHalf) return;
    announced_ = at::full({1}, count, at::kDouble);
    submit({Collective::Kind::all_reduce, announced_, label_});
  }

  void send_next() { send(nullptr); }

  /// Sends what is left, with `tally` if given, and waits for all.
  void finish_round(Tally* tally) {
    const std::size_t count = buckets_.buckets.size();
    const bool rides = tally && has_room_for(*tally);
    while (collector_.sent < count) send(rides && collector_.sent + 1 == count ? tally : nullptr);
    if (tally && !rides) {
      const auto cells = static_cast<std::int64_t>(tally->cells().size());
      submit({Collective::Kind::all_reduce, at::from_blob(tally->cells().data(), {cells}, at::kDouble), label_});
    }
    wait_for_all();

    const PlainMath plain;
    if (rides) tally->copy_from(buckets_.buckets.back().storage, buckets_.buckets.back().flat.numel());
    for (std::size_t i = 0; i < count; ++i) receive(buckets_.buckets[i], i);
    ++rounds_;
    begin_round();
  }

  bool has_late() const {
    return std::any_of(buckets_.places.begin(), buckets_.places.end(),
                       [](const Place& place) { return place.late.defined(); });
  }

  /// One more reduction, of the gradients that came too late on any rank.
  [[gnu::cold]] void reduce_late() {
    const PlainMath plain;
    std::vector<double> flags;
    flags.reserve(buckets_.places.size());
    for (const Place& place : buckets_.places) flags.push_back(place.late.defined() ? 1 : 0);
    group_.all_reduce(flags, label_);

    for (Bucket& bucket : buckets_.buckets) {
      std::vector<at::Tensor> parts;
      for (std::size_t i = bucket.first; i < bucket.last; ++i) {
        Place& place = buckets_.places[i];
        if (flags[i] == 0) continue;
        parts.push_back(place.late.defined() ? std::move(place.late).view(-1)
                                             : at::zeros({place.weight.numel()}, bucket.flat.options()));
      }
      if (parts.empty()) continue;
      const at::Tensor flat = at::cat(parts);
      group_.all_reduce(flat, label_);
      std::int64_t offset = 0;
      for (std::size_t i = bucket.first; i < bucket.last; ++i) {
        if (flags[i] == 0) continue;
        add_late(buckets_.places[i], flat.narrow(0, offset, buckets_.places[i].weight.numel()));
        offset += buckets_.places[i].weight.numel();
      }
    }
  }

 private:
  void submit(const Collective& collective) { works_.push_back(group_.submit(collective)); }

  void wait_for_all() {
    for (Work& work : works_) work.wait();
    works_.clear();
  }

  void begin_round() {
    collector_.sent = 0;
    wires_.clear();
    for (Place& place : buckets_.places) place.filled = false;
  }

  bool has_room_for(Tally& tally) const {
    if (buckets_.buckets.empty() || options_.scatter || options_.wire) return false;
    const Bucket& last = buckets_.buckets.back();
    return last.flat.is_cpu() && last.flat.numel() + std::ssize(tally.cells()) <= last.storage.numel();
  }

  void learn_wire_factor() {
    wait_for_all();
    const auto count = std::exchange(announced_, {}).item<double>();
    wire_factor_ = count > 0 ? std::exp2(std::floor(-std::log2(count))) : 1;
  }

  void send(Tally* tally) {
    const PlainMath plain;
    if (announced_.defined()) learn_wire_factor();
    Bucket& bucket = buckets_.buckets[collector_.sent++];
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      if (buckets_.places[i].filled) continue;
      for (const Run& run : buckets_.places[i].runs) run.view.zero_();
    }

    // Norms include the padding, and clipping by a NaN would have spoilt it for good.
    if (bucket.padding.defined()) bucket.flat.index_fill_(0, bucket.padding, 0);

    at::Tensor flat = bucket.flat;
    if (options_.wire)
      flat = wires_.emplace_back((wire_factor_ == 1 ? flat : flat.mul_(wire_factor_)).to(*options_.wire));
    if (tally) {
      tally->copy_to(bucket.storage, flat.numel());
      flat = bucket.storage.narrow(0, 0, flat.numel() + std::ssize(tally->cells()));
    }
    if (flat.numel() == 0) return;
    if (options_.scatter) {
      submit({Collective::Kind::reduce_scatter, flat, label_, bucket.bounds});
    } else {
      submit({Collective::Kind::all_reduce, flat, label_});
    }
  }

  void receive(Bucket& bucket, std::size_t index) {
    if (options_.wire) {
      const at::Tensor& wanted = options_.scatter ? bucket.region : bucket.flat;
      wanted.copy_(wires_[index].narrow(0, wanted.storage_offset(), wanted.numel()));
      if (wire_factor_ != 1) wanted.mul_(1 / wire_factor_);
    }
    if (!options_.into_share || bucket.share.is_same(bucket.region)) return;
    rounds_ == 0 ? bucket.share.copy_(bucket.region) : bucket.share.add_(bucket.region);
  }

  void add_late(const Place& place, const at::Tensor& late) const {
    if (options_.into_share) {
      place.gradient.view(-1).add_(late.narrow(0, place.span.begin, place.span.length));
    } else {
      for (const Run& run : place.runs) run.view.add_(run.of(late));
    }
  }

  Buckets& buckets_;
  Collector& collector_;
  Communicator& group_;
  Label label_;
  Options options_;
  std::vector<Work> works_;
  std::vector<at::Tensor> wires_;
  at::Tensor announced_;
  double wire_factor_ = 1;  // Keeps what goes on a 16-bit wire in range. A power of two changes no digit.
  int rounds_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
