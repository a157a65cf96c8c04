// Why a trainer does not compile, and the one error for each reason.
#pragma once

#include <cstdint>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

enum class Fault : std::uint8_t {
  none,
  // Seen in one type.
  unknown_type,
  module_not_holder,
  frozen_outside_wrapped,
  not_a_model,
  nothing_trained,
  hook_missing,
  hook_undeclared,
  hook_signature,
  fields_missing,
  op_without_run,
  not_a_codec,
  not_an_averager,
  slot_undeclared,
  policy_repeated,
  // Seen in the declarations.
  two_models,
  slot_taken,
  bad_argument,  // The policy has its own message.
  sharded_local,
  captured_cross_rank,
  sharded_weights,
  stage_closed,
  // Seen in the plan.
  need_unmet,
  collective_may_be_skipped,
  skip_out_of_place,
  left_undone,
  // Seen in the use of a trainer.
  no_model,
  stray_setting,
  setting_repeated,
  setting_missing,
  sharded_closure,
  loss_signature,
  batch_for_window,
  batch_not_tensors,
  loss_holds_references,
  absent_policy,
};

/// Instantiating this with a fault gives the one error for it.
template <Fault F>
struct Report {
  static_assert(F != Fault::unknown_type,
                "lockstep: this type is neither a model nor a policy. Write a module holder, a shared_ptr to a module, "
                "a torch::jit::Module, a lockstep policy, or a type with `static constexpr lockstep::Hooks hooks` or "
                "`static constexpr lockstep::Declaration declaration`.");
  static_assert(F != Fault::module_not_holder,
                "lockstep: a trainer takes a handle to a module. Write the holder that TORCH_MODULE defines (Net, not "
                "NetImpl), or std::shared_ptr<NetImpl>.");
  static_assert(F != Fault::frozen_outside_wrapped,
                "lockstep: Frozen marks one model among several. Write Wrapped<Trained, Frozen<M>>.");
  static_assert(F != Fault::not_a_model,
                "lockstep: Wrapped lists models only. Write policies beside it: Trainer<Wrapped<M1, M2>, Policy>.");
  static_assert(F != Fault::nothing_trained, "lockstep: Wrapped needs a model to train. Add one that is not Frozen.");
  static_assert(F != Fault::hook_missing,
                "lockstep: a policy's `hooks` names a hook that it does not define. Check the spelling: the hooks are "
                "before_update, after_step, save, load, configure and unwind.");
  static_assert(F != Fault::hook_undeclared,
                "lockstep: a policy defines a hook that its `hooks` does not name. Add it, as in "
                "`hooks{.after_step = true}`.");
  static_assert(F != Fault::hook_signature,
                "lockstep: a hook has the wrong signature. Write `bool before_update(const Step&)` (or void), `void "
                "after_step(const Step&)`, `void configure(StepSettings&)`, `void unwind()`, and both or neither of "
                "`Values save(const Step&)` and `void load(const Step&, const Values&)`.");
  static_assert(F != Fault::fields_missing,
                "lockstep: a policy with a declaration and data members must list its settings. Write `void "
                "fields(Fields& field)`, even if it lists none.");
  static_assert(F != Fault::op_without_run,
                "lockstep: a policy declares an op that it cannot run. Write `void run(At<Stage::NAME>, const Step&)` "
                "for the op's stage.");
  static_assert(F != Fault::not_a_codec,
                "lockstep: a policy in the wire slot must be a codec. Write `void reduce(const Step&, const "
                "NamedTensors&)` and `void conclude(bool applied)`, or a BucketCodec's encode and decode.");
  static_assert(F != Fault::not_an_averager,
                "lockstep: a policy in the sync slot must be an Averager. Write `std::int64_t sharing(std::int64_t) "
                "const`, `std::int64_t next_meeting(std::int64_t) const`, `bool average(const Step&)` and `void "
                "synchronize(const Step&)`.");
  static_assert(F != Fault::slot_undeclared,
                "lockstep: a codec or an Averager is called only from its slot. Write `.slot = Slot::wire` or `.slot = "
                "Slot::sync` in its declaration.");
  static_assert(F != Fault::policy_repeated, "lockstep: a policy is listed twice. Write it once.");
  static_assert(F != Fault::two_models, "lockstep: models train under one guard. Write one Wrapped<M1, M2>.");
  static_assert(F != Fault::slot_taken,
                "lockstep: two policies take the same slot, as SyncEvery and LocalSGD do, or SAM and GlobalSAM. Keep "
                "one of them.");
  static_assert(F != Fault::sharded_local,
                "lockstep: Sharded cannot be combined with a policy whose ranks step apart, such as LocalSGD. Write "
                "HybridSharded, which shards within that policy's groups.");
  static_assert(F != Fault::sharded_weights,
                "lockstep: FullySharded cannot be combined with Capture, CrossRankLoss, Publish, edit_rows or a policy "
                "whose ranks step apart. Write Sharded or HybridSharded.");
  static_assert(F != Fault::captured_cross_rank,
                "lockstep: Capture cannot be combined with CrossRankLoss, since a replay would skip the loss's "
                "exchanges. Keep one of them.");
  static_assert(
      F != Fault::stage_closed,
      "lockstep: a policy has an op at one of the trainer's own stages, or two at one stage. Write one op for "
      "each stage, and use a neighbour such as Stage::after_update.");
  static_assert(F != Fault::need_unmet,
                "lockstep: an op needs a fact that does not hold at its stage in every step. Move it to a stage where "
                "it does, or give back what an earlier op takes.");
  static_assert(F != Fault::collective_may_be_skipped,
                "lockstep: an op communicates beyond the sharing ranks unless the step is skipped, which the other "
                "ranks cannot know. Write When::always.");
  static_assert(F != Fault::skip_out_of_place,
                "lockstep: a step can be skipped only between its sweep and its update. Write Stage::skip.");
  static_assert(F != Fault::left_undone,
                "lockstep: an op takes a fact that some step never gets back, as when a skip leaves the weights "
                "perturbed. Add an op that gives it, with When::always.");
  static_assert(F != Fault::no_model, "lockstep: a trainer needs a model. Write Trainer<Net, ...>.");
  static_assert(F != Fault::stray_setting,
                "lockstep: this setting is for a policy that the trainer does not have. Add the policy to "
                "Trainer<...>, or drop the setting.");
  static_assert(F != Fault::setting_repeated, "lockstep: a policy's settings are passed twice. Pass them once.");
  static_assert(F != Fault::setting_missing,
                "lockstep: a policy has a setting with no default. Pass it after the optimizer, as in "
                "ClipNorm{.max_norm = 1.0} or Accumulate<dynamic>{4}.");
  static_assert(F != Fault::sharded_closure,
                "lockstep: an optimizer with a closure, such as LBFGS, reads all parameters and cannot be sharded. "
                "Write the trainer without Sharded or HybridSharded.");
  static_assert(F != Fault::loss_signature,
                "lockstep: the loss has the wrong signature. Write a function of the models, then one batch, that "
                "returns a torch::Tensor or a lockstep::LossSum.");
  static_assert(F != Fault::batch_for_window,
                "lockstep: with Accumulate, step takes a window, not a batch. Write `for (auto&& window : "
                "trainer.windows(batches))`, or lockstep::Window{a, b}.");
  static_assert(F != Fault::batch_not_tensors,
                "lockstep: with Capture, a batch holds only tensors, since a replay would not see anything else. Write "
                "a tensor, or an array, vector, pair, tuple, torch::data::Example or plain struct (up to 16 fields, no "
                "base class) of them.");
  static_assert(F != Fault::loss_holds_references,
                "lockstep: with Capture, the loss must not capture by reference, since a replay would not see the "
                "value change. Pass what changes in the batch, or in a buffer that you change in place. Write a "
                "function, or a copyable lambda that captures numbers, tensors, modules and shared_ptrs by value; a "
                "std::function hides what it holds.");
  static_assert(F != Fault::absent_policy,
                "lockstep: the trainer does not have this policy. Write policy<P>() with P as Trainer<...> lists it.");
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
