// State of the user's own, which a checkpoint keeps rank by rank.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <vector>

#include "lockstep/checkpoint/checkpointable.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

template <class T>
concept RankState = requires(T& state, const Values& values) {
  { state.save() } -> std::same_as<Values>;
  state.load(values);
};

/// Such an object, with its type erased.
struct RankStateHandle {
  template <RankState T>
  static RankStateHandle of(T& state) {
    RankStateHandle handle{[&] { return state.save(); }, [&](const Values& values) { state.load(values); }, nullptr};
    if constexpr (requires { state.merge(Values{}); }) handle.merge = [&](const Values& more) { state.merge(more); };
    return handle;
  }

  /// What `load` would bring it back to.
  Values copy() const {
    Values values = save();
    for (auto& [name, value] : values) value = value.isTensor() ? value.toTensor().detach().clone() : value;
    return values;
  }

  std::function<Values()> save;
  std::function<void(const Values&)> load;
  std::function<void(const Values&)> merge;
};

/// Each saved rank's values go to exactly one rank: those of rank r to r modulo today's number.
class SavedRankState final : public Checkpointable {
 public:
  SavedRankState(RankStateHandle state, int rank, int ranks) : state_(std::move(state)), rank_(rank), ranks_(ranks) {}

  const RankStateHandle* rank_state() const override { return &state_; }
  ModelTensors tensors() override { return {}; }
  CollectedState collect(bool /*omit_frozen*/) override { return {.rank = state_.save()}; }

  [[gnu::cold]] std::unique_ptr<PendingLoad> read(SavedState& saved) override {
    if (saved.ranks() > ranks_ && !state_.merge) {
      fail({"it has state of each of ", saved.ranks(), " ranks, and some would be dropped on ", ranks_,
            "; give that type a merge(const Values&), which adds another rank's to its own"});
    }
    auto pending = std::make_unique<Pending>(state_);
    for (int rank = rank_; rank < saved.ranks(); rank += ranks_) pending->parts.push_back(saved.read_rank(rank, ""));
    return pending;
  }

 private:
  struct Pending final : PendingLoad {
    explicit Pending(const RankStateHandle& state) : state(state), before(state.copy()) {}

    void install_what_may_refuse() override {
      for (std::size_t i = 0; i < parts.size(); ++i) (i == 0 ? state.load : state.merge)(parts[i]);
    }
    void undo() override { state.load(before); }
    void install() override {}

    const RankStateHandle& state;
    Values before;
    std::vector<Values> parts;
  };

  RankStateHandle state_;
  int rank_;
  int ranks_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
