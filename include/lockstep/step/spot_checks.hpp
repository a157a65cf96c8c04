// Looks for silent mistakes now and then, at no collective of its own.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "lockstep/step/generators.hpp"
#include "lockstep/step/replicas.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Compares the weights as they were at one moment, through the next message that the ranks exchange anyway.
class WeightComparison {
 public:
  [[gnu::cold]] void offer(Strings checksums, std::int64_t step) {
    check_.offer(Hash().bytes(pack_strings(checksums)).value());
    checksums_ = std::move(checksums);
    step_ = step;
  }
  void withdraw() { check_.withdraw(); }
  void describe(Trailer& trailer) { check_.describe(trailer); }

  /// After the trailer has been read.
  void judge(Communicator& group) const {
    if (check_.found_different()) require_equal_replicas(group, checksums_, step_);
  }

 private:
  EqualityCheck check_;
  Strings checksums_;
  std::int64_t step_ = 0;
};

/// A check is due at this trainer's steps 1, 2, 4, ... and then every `longest_gap`, and when the parameters have a
/// layout that they never had before.
class SpotChecks {
 public:
  static constexpr std::uint64_t longest_gap = 1024;

  void begin_step(std::uint64_t layout) {
    ++steps_;
    const bool new_layout = std::find(layouts_.rbegin(), layouts_.rend(), layout) == layouts_.rend();
    if (new_layout) layouts_.push_back(layout);
    due_ = new_layout || std::has_single_bit(steps_) || steps_ % longest_gap == 0;
    due_at_round_ = due_at_round_ || due_;
  }

  bool due() const { return due_; }

  /// At a step's start. The sharing ranks compare in its sweep. Ranks that step apart can compare only the weights that
  /// a round starts from, and do so when they meet.
  void watch_weights(const Registry& registry, const Job& job, std::int64_t step, int sharing_ranks,
                     bool starts_round) {
    if (due_ && sharing_ranks > 1) sharing_.offer(weight_checksums(registry, job), step);
    if (starts_round && job.size() > 1 && std::exchange(due_at_round_, false))
      round_.offer(weight_checksums(registry, job), step);
  }

  /// After a load, the checks begin anew.
  void forget_weights() {
    steps_ = 0;
    round_.withdraw();
  }

  /// Runs a step's first forward. Ranks that draw from equal generators there drop the same units.
  void watch_forward(at::Device device, c10::function_ref<void()> forward) {
    if (!due_ || warned_) return forward();
    const std::uint64_t before = generator_checksum(device);
    forward();
    if (generator_checksum(device) != before) generators_.offer(before);
  }

  void describe_sweep(Trailer& trailer) {
    generators_.describe(trailer);
    sharing_.describe(trailer);
  }

  void judge_sweep(Communicator& group, const Job& job) {
    judge_generators(job);
    sharing_.judge(group);
    sharing_.withdraw();
  }

  void describe_meeting(Trailer& trailer) {
    generators_.describe(trailer);
    round_.describe(trailer);
  }

  void judge_meeting(Communicator& group, const Job& job) {
    judge_generators(job);
    round_.judge(group);
    if (group.size() == job.size()) round_.withdraw();
  }

 private:
  static std::uint64_t generator_checksum(at::Device device) { return checksum(generator_state(device)); }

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
  bool due_ = false;
  bool due_at_round_ = false;  // A check has fallen due since a round last started with one.
  bool warned_ = false;
  EqualityCheck generators_;
  WeightComparison sharing_;
  WeightComparison round_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
