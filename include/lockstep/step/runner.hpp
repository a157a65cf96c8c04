// All of a trainer that does not depend on its type. Nothing here is a template.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/compose/policy_handle.hpp"
#include "lockstep/extend/loss.hpp"
#include "lockstep/extend/update_rule.hpp"
#include "lockstep/step/ops.hpp"
#include "lockstep/step/passes.hpp"
#include "lockstep/step/timing.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

struct EvaluateOptions {
  /// Whether autograd is on, for a loss that takes derivatives itself.
  bool gradients = false;
};

namespace detail {

class CapturedPasses;
class Checkpointable;

/// All that a Trainer's type stands for.
struct Blueprint {
  const Plan* plan;
  const StepCode* code;
  std::vector<PolicyHandle> policies;  // By `Entry::owner`.
};

template <const Plan& plan>
inline constexpr StepCode code_for{plan};

class Runner : Immovable {
 public:
  /// Fetches this rank's next batch for the function that goes with it, or returns false at the end.
  using ReadBatch = c10::function_ref<bool()>;

  /// A collective. Any rank's error is thrown on all. It borrows the world, the optimizers and the blueprint's
  /// policies.
  Runner(World& world, const std::vector<Role>& roles, const Optimizers& optimizers, Blueprint blueprint);

  // These are the Trainer's methods of the same names.
  StepResult step(Passes passes, const FitExtras& extras = {});
  StepResult step(Passes passes, const FitExtras& extras, const BatchAccess& access);  // With `Trait::captures_passes`.
  void synchronize();
  void verify();
  void unshard();
  void edit_rows(const at::Tensor& tensor, const at::Tensor& keep, const at::Tensor& appended);
  void with_offered_weights(c10::function_ref<void()> work);
  bool in_sync() const;
  const Timing& timing() const;
  std::string describe() const;

  /// It refers to this runner.
  std::shared_ptr<Checkpointable> checkpointable();

  World& world() const;
  /// Steps so far, skipped ones too.
  std::int64_t steps() const;
  /// The most batches that the next step takes on each rank.
  std::int64_t window_size();
  /// How many more steps, the next one included, until all ranks have next met. It is 1 before a global step, and
  /// if they plan no meeting, so that what waits for one does not wait for ever.
  std::int64_t steps_to_meeting() const;
  /// The rate that the last step's update used in the optimizer's first group, if that has one.
  std::optional<double> learning_rate() const;
  /// False if the last step's rates were all 0.
  bool had_learning_rate() const;
  /// The models'.
  at::Device device() const;

  /// Throws, naming `what`, inside a loss or a step, or once the world has failed.
  void enter(const char* what) const;
  /// The end of an evaluation would undo a part of what a step or a load had done.
  void refuse_inside_evaluation(const char* what) const;
  bool shows_offered_weights() const { return shows_offered_weights_; }

  // Collectives over all ranks. Ranks that differ in `purpose`, trainer or step get an error.

  bool any(bool flag, const char* purpose);
  std::vector<std::int64_t> gather(std::int64_t number, const char* purpose);
  /// Throws on every rank, with `complaint` and the first difference, unless all have the same facts.
  void agree(const Strings& facts, const char* purpose, const char* complaint);
  /// If `work` throws on any rank, this throws on all, and the world still works.
  void run_on_all_ranks(const char* purpose, c10::function_ref<void()> work);
  /// The same for work that only rank 0 does. All get its result.
  std::string from_rank_0(const char* purpose, c10::function_ref<std::string()> work);

  /// Throws on every rank if weights or state that should be equal among some ranks are not, or if a model has
  /// gained a tensor that the trainer does not know.
  void check_replicas();
  /// Throws if passes that were replayed may have differed from plain ones.
  void confirm_replays();

  /// `work` sees what `synchronize()` would give. However it ends, the buffers and the random generators are then as
  /// they were, and so is all that averaging has changed. It nests, and `work` may save, but not step or load.
  void with_synchronized_weights(c10::function_ref<void()> work);

  /// Calls `forward` after each successful `read`: with synchronized or offered weights, in eval mode and under the
  /// trainer's autocast. Ranks may have different numbers of batches.
  void infer(const char* what, EvaluateOptions options, ReadBatch read, c10::function_ref<void()> forward);
  /// As `infer`, and returns the means over all ranks' batches. Bare means weigh by their batches' `rows` if every
  /// batch has those, and else alike.
  StepResult evaluate(EvaluateOptions options, ReadBatch read, c10::function_ref<std::optional<std::int64_t>()> rows,
                      c10::function_ref<LossSum()> loss);
  /// Calls `step`, which takes one step and fills in its result, until it returns false. Returns the last result, with
  /// the loss, the metrics and the count of all steps that were not skipped.
  StepResult mean_over_steps(c10::function_ref<bool(StepResult&)> step);

 private:
  /// Calls `enter`, and then `work`. A throw from `work` fails the world, since the other ranks would wait for this
  /// one.
  void run_collectively(const char* what, c10::function_ref<void()> work);

  std::shared_ptr<TrainerParts> parts_;
  std::shared_ptr<CapturedPasses> capture_;  // From the first step with `Trait::captures_passes`.
  bool in_evaluation_ = false;
  bool shows_offered_weights_ = false;
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
