// Averagers: policies in the sync slot, under which ranks step apart and meet again.
#pragma once

#include <concepts>
#include <cstdint>

#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/extend/step.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// What an Averager's `sharing` returns for a step whose gradient all ranks share.
inline constexpr std::int64_t global_step = 0;

namespace detail {
/// Stands for the steps after any warm-up, whose groups are checked and connected before training starts. An Averager
/// can still add to it without overflow.
inline constexpr std::int64_t late_step = INT64_MAX / 2;
}  // namespace detail

/// Steps count from 1, and both functions of a step depend only on it and on the policy's fields.
///
///     sharing(step)       how many consecutive ranks share that step's gradient, or `global_step`
///     next_meeting(step)  the first step from this local one on after which the ranks meet, or INT64_MAX for never
///     average(step)       works on `step.weights()` after such a step; returns whether all ranks are now equal
///     synchronize(step)   makes all ranks equal now; called only if they are apart
template <class P>
concept Averager = requires(P& policy, const P& settings, std::int64_t number, const Step& step) {
  { settings.sharing(number) } -> std::convertible_to<std::int64_t>;
  { settings.next_meeting(number) } -> std::convertible_to<std::int64_t>;
  { policy.average(step) } -> std::same_as<bool>;
  { policy.synchronize(step) } -> std::same_as<void>;
};

/// The first of the steps `first`, `first + period`, ... that is not before `step`.
constexpr std::int64_t next_in_series(std::int64_t step, std::int64_t first, std::int64_t period) {
  return step <= first ? first : step + (period - 1 - (step - first - 1) % period);
}

/// The plain mean of the weights at the end of a round. If the trainer compresses rounds, their change travels instead,
/// and so this keeps the weights that the round began with.
class Round {
 public:
  /// Call it while the group's weights are equal.
  void begin(const Step& step) {
    anchors_.clear();
    if (step.compresses_rounds()) anchors_.set(step.weights(), wide_copies(step.weights()));
  }

  /// A collective over `group`.
  void average(const Step& step, const Group& group) {
    const NamedTensors weights = step.meet(group);
    if (anchors_.empty()) {
      mean_in_place(group, tensors_of(weights), "the averaging of weights");
    } else if (!weights.empty()) {
      const Tensors anchors = anchors_.of(weights);
      at::_foreach_sub_(anchors, step.mean_change(group, anchors, weights).wait());
      copy_into(weights, anchors);
    }
    clear();
  }

  void clear() { anchors_.clear(); }
  void save(Values& values, const std::string& prefix) const { anchors_.save(values, prefix); }
  void load(const Values& values, const std::string& prefix) { anchors_.load_copies(values, prefix); }

 private:
  ParameterState anchors_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
