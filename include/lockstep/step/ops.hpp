// The trainer's own ops, and which of them a plan needs. ops-inl.hpp has the step that they make up.
#pragma once

#include <array>

#include "lockstep/plan/plan.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct StepInput;
struct TrainerParts;

void run_probe(TrainerParts& parts, const StepInput& input);
void run_sweep(TrainerParts& parts, const StepInput& input);
void measure_norm(TrainerParts& parts, const StepInput&);
void vote(TrainerParts& parts, const StepInput&);
void update(TrainerParts& parts, const StepInput& input);
void all_gather_shards(TrainerParts& parts, const StepInput&);
void tick(TrainerParts& parts, const StepInput&);

void divide_into_shards(TrainerParts& parts);               // At construction.
void shard_weights(TrainerParts& parts, const StepInput&);  // Likewise, in sharding/.

// These are in averaging-inl.hpp.
void regroup(TrainerParts& parts);
void average(TrainerParts& parts, const StepInput& input);
void rejoin(TrainerParts& parts);

void run_op(TrainerParts& parts, const Entry& op, const StepInput& input);
/// Runs the ops that the input's regime calls for.
void run_plan(TrainerParts& parts, const StepInput& input);

/// The trainer reaches its ops only through this table, so a program generates no code for those that it has no use
/// for.
class StepCode {
 public:
  using Function = void (*)(TrainerParts&, const StepInput&);

  constexpr explicit StepCode(const Plan& plan) {
    for (const Entry& op : plan) {
      if (op.owner == Entry::trainer) by_stage_[static_cast<std::size_t>(op.stage)] = function_at(op.stage);
      if (op.stage == Stage::all_gather) divide_into_shards = detail::divide_into_shards;
      if (op.stage != Stage::average) continue;
      regroup = detail::regroup;
      rejoin = detail::rejoin;
    }
  }

  /// Null unless the plan has an op of the trainer's there.
  Function at(Stage stage) const { return by_stage_[static_cast<std::size_t>(stage)]; }

  // Null without sharding, and without an Averager.
  void (*divide_into_shards)(TrainerParts&) = nullptr;
  void (*regroup)(TrainerParts&) = nullptr;
  void (*rejoin)(TrainerParts&) = nullptr;

 private:
  static constexpr Function function_at(Stage stage) {
    if (stage == Stage::attach) return shard_weights;
    if (stage == Stage::probe) return run_probe;
    if (stage == Stage::sweep) return run_sweep;
    if (stage == Stage::measure) return measure_norm;
    if (stage == Stage::vote) return vote;
    if (stage == Stage::update) return update;
    if (stage == Stage::all_gather) return all_gather_shards;
    return stage == Stage::average ? average : tick;
  }

  std::array<Function, static_cast<std::size_t>(Stage::rejoin) + 1> by_stage_{};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
