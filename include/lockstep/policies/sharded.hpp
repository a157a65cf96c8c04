// Sharded optimizer state and gradients, as in ZeRO (Rajbhandari et al., 2020).
#pragma once

#include <vector>

#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each rank receives the gradient of its share, keeps the optimizer state for it, updates it and hands it out.
struct Sharded {};

template <>
struct detail::Traits<Sharded> {
  static constexpr Slot slot = Slot::state;
  static constexpr void contribute(Spec& spec) { spec.sharded = true; }

  static void configure(const Sharded&, Settings& settings) {
    settings.policy("Sharded");
    settings.sharded = true;
  }

  /// The weights travel in the buckets, whose gradients are spent.
  static void run(Do<Op::hand_out>, Sharded&, Engine& engine, Communicator& group) {
    if (!engine.shares.sharded()) return;
    const Phase phase("lockstep::waiting", engine.timing.waiting);
    const PlainMath plain;
    Buckets& buckets = *engine.buckets;
    const Label label = engine.label("the exchange of updated shares");
    buckets.acquire();
    std::vector<Work> works;
    for (const Bucket& bucket : buckets.buckets) {
      bool used = false;
      for (std::size_t i = bucket.first; i < bucket.last; ++i) used = offer(buckets.places[i]) || used;
      if (used) works.push_back(group.submit({Collective::Kind::all_gather, bucket.flat, label, bucket.bounds}));
    }
    for (Work& work : works) work.wait();
    for (const Place& place : buckets.places) accept(place);
    if (engine.settings.reduce_each) buckets.release();
  }

 private:
  static bool offer(const Place& place) {
    if (!place.used) return false;
    for (const Run& run : place.runs) {
      if (run.own) transfer(run.view, run.of(place.weight.contiguous()));
    }
    return !place.runs.empty();
  }

  static void accept(const Place& place) {
    if (!place.used) return;
    const at::Tensor dense = place.weight.contiguous();
    for (const Run& run : place.runs) {
      if (!run.own) transfer(run.of(dense), run.view);
    }
    if (!dense.is_same(place.weight)) place.weight.copy_(dense);
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
