// An op: one thing that a step does, as data.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A step runs its ops in this order. Within a stage, they run in the order in which their policies are listed. The
/// stages marked "the trainer's" take no code from a policy.
enum class Stage : std::uint8_t {
  attach,         // Once, at the end of the trainer's constructor, and in no step.
  prepare,        // Before anything has changed.
  rate,           // The learning rates are set.
  probe,          // The trainer's: an extra sweep over the window, if a policy lists it.
  perturb,        // Between the two sweeps.
  sweep,          // The trainer's: the passes, and the reduction of their gradients.
  restore,        // After the sweep.
  measure,        // The trainer's: the gradient's norm, if an op needs it.
  scale,          // The loss scale is judged.
  skip,           // The step is skipped or not, by values that the sharing ranks have in common.
  clip,           // The gradient is changed.
  before_update,  // The hook of that name.
  vote,           // The trainer's: one rank's veto reaches the others.
  update,         // The trainer's: the optimizers step.
  all_gather,     // The trainer's: updated shards reach the other ranks.
  after_update,   // This rank's weights are complete.
  average,        // The trainer's: it calls the Averager.
  tick,           // The trainer's: the clock advances.
  next_rate,      // The learning rates of the next step are set.
  after_step,     // The hook of that name.
  rejoin,         // The ranks' weights have become equal again, in a step or in `synchronize()`.
};

/// Selects a policy's `run` for the op at one stage.
template <Stage S>
struct At {};

/// The ranks that an op communicates with.
enum class Scope : std::uint8_t {
  rank,     // None.
  shards,   // Those among which the optimizer's state is divided.
  sharing,  // Those that share this step's gradient.
  peers,    // Any that the policy chooses.
  world,
};

enum class When : std::uint8_t {
  always,
  unless_skipped,
  local_step,  // Not all ranks share the gradient.
  round_end,   // The Averager's ranks meet after this step, or in `synchronize()`.
  rejoined,    // They have met, and their weights are equal.
};

/// What holds at some point of a step. Facts combine with `|`.
enum class Fact : std::uint8_t {
  none = 0,
  true_weights = 1,    // The weights are not perturbed. It holds at the start, and must at the end.
  whole_weights = 2,   // This rank has every shard's update. Likewise.
  agreement = 4,       // The sharing ranks agree on whether to skip. Likewise.
  first_gradient = 8,  // `Step::gradients()` is that of the probe.
  gradient = 16,       // `Step::gradients()` is the step's.
  norm = 32,           // `StepResult::grad_norm` is set.
  new_clock = 64,      // `Step::steps()` includes this step.
};

constexpr Fact operator|(Fact a, Fact b) {
  return static_cast<Fact>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

struct Op {
  const char* op = "";  // Its name.
  Stage stage = Stage::prepare;
  Scope scope = Scope::rank;
  When when = When::always;
  Fact needs = Fact::none;
  Fact gives = Fact::none;
  Fact takes = Fact::none;  // These hold no longer.
  bool may_skip = false;    // Only such an op may call `Step::skip()`.
  const char* meaning = "";
};

namespace detail {

template <class Flags>
constexpr bool includes(Flags all, Flags some) {
  return (static_cast<unsigned>(all) & static_cast<unsigned>(some)) == static_cast<unsigned>(some);
}

/// A list that can be a constant.
template <class T, std::size_t Capacity>
class FixedList {
 public:
  constexpr FixedList() = default;
  constexpr FixedList(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }

  constexpr void push_back(const T& item) { items_.at(size_++) = item; }
  constexpr std::size_t size() const { return size_; }
  constexpr const T& operator[](std::size_t index) const { return items_[index]; }
  constexpr const T* begin() const { return items_.data(); }
  constexpr const T* end() const { return items_.data() + size_; }

 private:
  std::array<T, Capacity> items_{};
  std::size_t size_ = 0;
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
