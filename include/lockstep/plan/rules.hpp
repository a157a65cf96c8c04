// Which specs make sense, and the compiler error for each that does not.
#pragma once

#include "lockstep/plan/spec.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

constexpr bool at_least(std::int64_t number, std::int64_t least) { return number == dynamic || number >= least; }

constexpr bool one_set_of_models(const Spec& spec) { return spec.count(Slot::models) <= 1; }

constexpr bool one_policy_to_a_slot(const Spec& spec) {
  for (auto slot = static_cast<std::size_t>(Slot::window); slot < slot_count; ++slot) {
    if (spec.taken[slot] > 1) return false;
  }
  return true;
}

constexpr bool window_holds_a_batch(const Spec& spec) { return at_least(spec.batches, 1); }
constexpr bool round_holds_a_step(const Spec& spec) { return at_least(spec.period, 1); }
constexpr bool warmup_is_not_negative(const Spec& spec) { return at_least(spec.warmup, 0); }

constexpr bool precisions_are_16_bit(const Spec& spec) {
  return spec.autocast != Precision::unsupported && spec.wire != Precision::unsupported;
}

/// A rank that steps on its own needs the whole optimizer state.
constexpr bool shards_step_together(const Spec& spec) { return !(spec.sharded && spec.local()); }

constexpr Fault first_fault(const Spec& spec) {
  if (spec.fault != Fault::none) return spec.fault;
  if (!one_set_of_models(spec)) return Fault::two_models;
  if (!one_policy_to_a_slot(spec)) return Fault::slot_taken;
  if (!window_holds_a_batch(spec)) return Fault::empty_window;
  if (!round_holds_a_step(spec)) return Fault::bad_period;
  if (!warmup_is_not_negative(spec)) return Fault::bad_warmup;
  if (!precisions_are_16_bit(spec)) return Fault::bad_precision;
  if (!shards_step_together(spec)) return Fault::sharded_local;
  return Fault::none;
}

/// Instantiating this with a fault gives the one error for it.
template <Fault F>
struct Report {
  static_assert(F != Fault::unknown_type,
                "lockstep: this type is neither a model nor a policy. Write a module holder, a shared_ptr to a module, "
                "a torch::jit::Module, a lockstep policy, or a type with `static constexpr lockstep::Hooks hooks`.");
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
                "before_update, after_step, save and load.");
  static_assert(F != Fault::hook_undeclared,
                "lockstep: a policy defines a hook that its `hooks` does not name. Add it, as in "
                "`hooks{.after_step = true}`.");
  static_assert(F != Fault::hook_signature,
                "lockstep: a hook has the wrong signature. Write `bool before_update(const Step&)` (or void), `void "
                "after_step(const Step&)`, and both or neither of `Values save(const Step&)` and `void load(const "
                "Step&, const Values&)`.");
  static_assert(F != Fault::policy_repeated, "lockstep: a policy is listed twice. Write it once.");
  static_assert(F != Fault::two_models, "lockstep: models train under one guard. Write one Wrapped<M1, M2>.");
  static_assert(F != Fault::slot_taken,
                "lockstep: two policies take the same slot, as SyncEvery and LocalSGD do, or SAM and GlobalSAM. Keep "
                "one of them.");
  static_assert(F != Fault::empty_window, "lockstep: a window holds at least one batch. Write Accumulate<1> or more.");
  static_assert(F != Fault::bad_period, "lockstep: a round holds at least one step. Write a period K of 1 or more.");
  static_assert(F != Fault::bad_warmup, "lockstep: a warm-up cannot be negative. Write a W of 0 or more.");
  static_assert(F != Fault::bad_precision,
                "lockstep: Autocast and Compress take a 16-bit type. Write torch::kBFloat16 or torch::kFloat16.");
  static_assert(F != Fault::sharded_local,
                "lockstep: Sharded cannot be combined with LocalSGD, PostLocalSGD or DiLoCo, whose ranks step apart. "
                "Write SyncEvery or SyncEveryBatch, or drop Sharded.");
  static_assert(F != Fault::no_model, "lockstep: a trainer needs a model. Write Trainer<Net, ...>.");
  static_assert(F != Fault::stray_setting,
                "lockstep: this setting is for a policy that the trainer does not have. Add the policy to "
                "Trainer<...>, or drop the setting.");
  static_assert(F != Fault::setting_repeated, "lockstep: a policy's settings are passed twice. Pass them once.");
  static_assert(F != Fault::setting_missing,
                "lockstep: a policy has a setting with no default. Pass it after the optimizer, as in "
                "ClipNorm{.max_norm = 1.0} or Accumulate<dynamic>{4}.");
  static_assert(F != Fault::loss_signature,
                "lockstep: the loss has the wrong signature. Write a function of the models, then one batch, that "
                "returns a torch::Tensor or a lockstep::LossSum.");
  static_assert(F != Fault::batch_for_window,
                "lockstep: with Accumulate, step takes a window, not a batch. Write `for (auto&& window : "
                "trainer.windows(batches))`, or lockstep::Window{a, b}.");
  static_assert(F != Fault::absent_policy,
                "lockstep: the trainer does not have this policy. Write policy<P>() with P as Trainer<...> lists it.");
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
