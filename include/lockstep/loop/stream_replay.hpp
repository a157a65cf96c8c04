// Bringing data that cannot seek to where a checkpoint stands, by reading it again.
#pragma once

#include "lockstep/loop/data_generators.hpp"
#include "lockstep/loop/epochs.hpp"
#include "lockstep/loop/fit_state.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A generator is not read again if state of the user's own has joined the checkpoint: it goes on from that.
/// It may keep what it draws, such as an order, and how much it draws may depend on the weights. So each of its batches
/// has random numbers of its own, which follow from one seed for the whole call.
class StreamReplay {
 public:
  /// `state` is the loop's.
  StreamReplay(Runner& runner, const Checkpointer& checkpointer, const FitCalls& calls, const FitState& state)
      : runner_(runner), states_(checkpointer.rank_states()), calls_(calls), state_(state) {}

  bool is_generator() const { return calls_.stream == StreamKind::generator; }

  /// The pass's next window, with the random numbers that a replay will give it.
  bool read_window(const DataPass& pass) const {
    std::optional<DataGenerators> generators;
    std::int64_t batch = pass.end.count().batches;
    return pass.read_window(
        [&] { generators.emplace(batch_seed(state_.position.epoch, batch++), runner_.device()).enter(); });
  }

  /// A collective. `generators` are in place before and after.
  void skip(const DataPass& pass, std::int64_t batches, DataGenerators& generators) const {
    if (batches == 0) return;
    generators.leave();
    without_trace([&] {
      generators.enter();
      drop(pass, state_.position.epoch, batches);
      generators.leave();
    });
    generators.enter();
  }

  /// A collective, for a stream that remembers its earlier passes. The last is among them if the call trains no more.
  void skip_ended_passes(bool call_has_ended) const {
    if (calls_.stream != StreamKind::single_pass && !is_generator()) return;
    std::int64_t left = state_.earlier_batches;
    for (std::int64_t epoch = 0; epoch < state_.position.epoch; ++epoch) {
      calls_.open_pass([&](const DataPass& pass) {
        // A pass without a size has ended on one more read, which found no batch.
        const std::int64_t reads = pass.end.longest() ? left : left + 1;
        without_trace([&] { left -= drop(pass, epoch, reads); });
      });
    }
    if (!call_has_ended && !state_.pass.over) return;
    calls_.open_pass([&](const DataPass& pass) {
      without_trace([&] { drop(pass, state_.position.epoch, state_.pass.count.batches); });
    });
  }

 private:
  std::int64_t batch_seed(std::int64_t epoch, std::int64_t batch) const {
    return is_generator() ? DataGenerators::batch_seed(state_.pass.seed, epoch, batch) : 0;
  }

  /// Returns how many of them the pass has had.
  std::int64_t drop(const DataPass& pass, std::int64_t epoch, std::int64_t batches) const {
    for (std::int64_t batch = 0; batch < batches; ++batch) {
      DataGenerators generators(batch_seed(epoch, batch), runner_.device());
      generators.enter();
      if (!pass.read_batch()) return batch;
    }
    return batches;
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
  const FitState& state_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
