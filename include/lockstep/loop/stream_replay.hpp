// Bringing data that cannot seek to where a checkpoint stands, by reading it again.
#pragma once

#include "lockstep/loop/data_generators.hpp"
#include "lockstep/loop/epochs.hpp"
#include "lockstep/loop/fit_state.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A generator is not read again if state of the user's own has joined the checkpoint: it goes on from that.
class StreamReplay {
 public:
  StreamReplay(Runner& runner, const Checkpointer& checkpointer, const FitCalls& calls)
      : runner_(runner), states_(checkpointer.rank_states()), calls_(calls) {}

  bool is_generator() const { return calls_.stream == StreamKind::generator; }

  /// A collective. `generators` are in place before and after.
  void skip(const DataPass& pass, std::int64_t batches, DataGenerators& generators) const {
    if (batches == 0) return;
    generators.leave();
    without_trace([&] {
      generators.enter();
      drop(pass, batches);
      generators.leave();
    });
    generators.enter();
  }

  /// A collective, for a stream that remembers its earlier passes. The last is among them if the call trains no more.
  void skip_ended_passes(const FitState& state, bool call_has_ended) const {
    if (calls_.stream != StreamKind::single_pass && !is_generator()) return;
    std::int64_t left = state.earlier_batches;
    for (std::int64_t epoch = 0; epoch < state.position.epoch; ++epoch) {
      calls_.open_pass([&](const DataPass& pass) {
        // A pass without a size has ended on one more read, which found no batch.
        const std::int64_t reads = pass.end.longest() ? left : left + 1;
        without_trace([&] { left -= drop(pass, reads); });
      });
    }
    if (call_has_ended || state.pass.over)
      calls_.open_pass([&](const DataPass& pass) { without_trace([&] { drop(pass, state.pass.count.batches); }); });
  }

 private:
  /// Returns how many of them the pass has had.
  static std::int64_t drop(const DataPass& pass, std::int64_t batches) {
    std::int64_t dropped = 0;
    while (dropped < batches && pass.read_batch()) ++dropped;
    return dropped;
  }

  void without_trace(c10::function_ref<void()> read) const {
    if (is_generator() && !states_.empty()) return;
    std::vector<Values> before;
    before.reserve(states_.size());
    for (const RankStateHandle* state : states_) before.push_back(state->copy());
    calls_.stream == StreamKind::none ? read() : runner_.with_synchronized_weights(read);
    for (std::size_t i = 0; i < states_.size(); ++i) states_[i]->load(before[i]);
  }

  Runner& runner_;
  std::vector<const RankStateHandle*> states_;
  const FitCalls& calls_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
