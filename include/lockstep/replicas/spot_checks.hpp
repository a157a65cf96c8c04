// Compares the ranks' weights: in full on demand, and now and then at no collective of its own.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <vector>

#include "lockstep/comm/agree.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/compat/managed_memory.hpp"
#include "lockstep/gradients/trailer.hpp"
#include "lockstep/parameters/registry.hpp"
#include "lockstep/support/generators.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline void add_checksums(Strings& facts, std::string_view kind, const NamedTensors& tensors) {
  for (const NamedTensor& each : tensors) {
    // A sharded weight has one copy.
    if (!ManagedMemory::of(each.tensor))
      facts.push_back(text({kind, each.name, " with checksum ", hex(checksum(each.tensor))}));
  }
}

/// Where some trainer's ranks step apart, a Frozen model may be that trainer's model or follow it, and is left out.
[[gnu::cold]] inline Strings weight_checksums(const Registry& registry, const Job& job) {
  Strings facts;
  add_checksums(facts, "parameter ", registry.parameters());
  if (std::ranges::none_of(job.trainers(), &TrainerRecord::has_local_policy))
    add_checksums(facts, "frozen parameter ", registry.frozen());
  return facts;
}

inline constexpr const char* causes_of_drift =
    ", as they do when code changes them on some ranks only or by each rank's own data or random numbers, or when the "
    "ranks' machines round differently";

/// Throws on every member, naming the first checksum that differs.
[[gnu::cold]] inline void require_equal_replicas(Communicator& group, const Strings& checksums, std::int64_t step,
                                                 const char* causes = causes_of_drift) {
  agree(group, checksums, {"comparing the replicas", step},
        text({"the replicas differ after step ", step, causes}).c_str());
}

/// Finds out through a trailer whether the ranks that have a value have the same.
class EqualityCheck {
 public:
  void offer(std::uint64_t value) { own_ = 1 + static_cast<double>(scramble(value) >> 34U); }
  void withdraw() { own_ = 0; }

  void join(Trailer& trailer) {
    sum_ = own_;
    takers_ = own_ > 0 ? 1 : 0;
    trailer.number(sum_);
    trailer.number(takers_);
  }

  /// After the trailer has been delivered. A rank that offered nothing learns nothing.
  bool found_equal() const { return own_ > 0 && takers_ > 1 && sum_ == own_ * takers_; }
  bool found_different() const { return own_ > 0 && sum_ != own_ * takers_; }

 private:
  double own_ = 0;  // 30 bits, so that sums are exact.
  double sum_ = 0;
  double takers_ = 0;
};

/// A check is due at this trainer's steps 1, 2, 4, ... and then every `longest_gap`, and when the parameters have a
/// layout that they never had before.
///
/// The sharing ranks compare in that step's sweep. Ranks that step apart can compare only the weights that a round
/// starts from, and do so at their meeting.
class SpotChecks {
 public:
  static constexpr std::uint64_t longest_gap = 1024;
  enum class Occasion : std::uint8_t { sweep, meeting };

  /// `steps` have been taken so far.
  void begin_step(Registry& registry, const Job& job, std::uint64_t layout, std::int64_t steps, int sharing_ranks,
                  bool starts_round, bool sharded) {
    ++steps_;
    const bool new_layout = std::find(layouts_.rbegin(), layouts_.rend(), layout) == layouts_.rend();
    if (new_layout) layouts_.push_back(layout);
    const bool due = new_layout || std::has_single_bit(steps_) || steps_ % longest_gap == 0;
    due_at_round_ = due_at_round_ || due;
    watches_generator_ = due && job.size() > 1 && !warned_;
    if (due) registry.refuse_newcomers();
    if (due && sharing_ranks > 1 && !sharded) at_sweep_.offer(weight_checksums(registry, job), steps);
    due_after_passes_ = due && sharded ? std::optional(steps) : std::nullopt;
    if (starts_round && job.size() > 1 && std::exchange(due_at_round_, false))
      at_meeting_.offer(weight_checksums(registry, job), steps);
  }

  /// Under sharding the check waits until here, since the step's all-gather would hide what a forward writes.
  void after_passes(const Registry& registry, const Job& job) {
    if (const auto steps = std::exchange(due_after_passes_, std::nullopt))
      at_sweep_.offer(weight_checksums(registry, job), *steps);
  }

  /// After a load, the checks begin anew.
  void forget_weights() {
    steps_ = 0;
    at_meeting_.check.withdraw();
  }

  /// Runs a sweep's passes. Ranks that draw from equal generators there drop the same units.
  void watch_generator(at::Device device, c10::function_ref<void()> passes) {
    if (!watches_generator_) return passes();
    const std::uint64_t before = checksum(generator_state(device));
    passes();
    if (checksum(generator_state(device)) != before) generators_.offer(before);
  }

  void join(Trailer& trailer, Occasion occasion) {
    generators_.join(trailer);
    comparison_at(occasion).check.join(trailer);
  }

  /// After the trailer has been delivered.
  void judge(Communicator& group, Occasion occasion) {
    judge_generators(group.job());
    Comparison& weights = comparison_at(occasion);
    if (weights.check.found_different()) require_equal_replicas(group, weights.checksums, weights.step);
    if (occasion == Occasion::sweep || group.size() == group.job().size()) weights.check.withdraw();
  }

 private:
  /// The weights as they were at one moment.
  struct Comparison {
    [[gnu::cold]] void offer(Strings own, std::int64_t after_step) {
      check.offer(Hash().bytes(pack_strings(own)).value());
      checksums = std::move(own);
      step = after_step;
    }

    EqualityCheck check;
    Strings checksums;
    std::int64_t step = 0;
  };

  Comparison& comparison_at(Occasion occasion) { return occasion == Occasion::sweep ? at_sweep_ : at_meeting_; }

  void judge_generators(const Job& job) {
    warned_ = warned_ || generators_.found_equal();
    if (generators_.found_equal() && job.rank() == 0) {
      warn(
          {"the ranks' random generators are in the same state, so they all draw the same dropout and noise; call "
           "ls::seed(world, n) in place of torch::manual_seed(n)"});
    }
    generators_.withdraw();
  }

  std::uint64_t steps_ = 0;
  std::vector<std::uint64_t> layouts_;
  std::optional<std::int64_t> due_after_passes_;  // The steps before this one, if it has yet to compare.
  bool watches_generator_ = false;
  bool due_at_round_ = false;  // A check has fallen due since a round last started with one.
  bool warned_ = false;
  EqualityCheck generators_;
  Comparison at_sweep_;
  Comparison at_meeting_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
