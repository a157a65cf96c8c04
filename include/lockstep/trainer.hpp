// The trainer: it holds the policies, and runs their plan.
#pragma once

#include <torch/optim/lbfgs.h>

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "lockstep/capture/batch_tensors.hpp"
#include "lockstep/checkpoint/checkpointer.hpp"
#include "lockstep/compose/composition.hpp"
#include "lockstep/loop/epochs.hpp"
#include "lockstep/loop/predictions.hpp"
#include "lockstep/loop/windows.hpp"
#include "lockstep/step/runner.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Trains models under the policies `Ps`, given in any order. It borrows the world and the optimizer, and does not
/// move. Every method that takes batches or a folder is a collective, as are the constructor, `synchronize`, `verify`,
/// `unshard`, `edit_rows` and `with_offered_weights`.
template <class... Ps>
class Trainer : detail::Report<detail::Composition<Ps...>::fault> {
  using Composition = detail::Composition<Ps...>;
  using Models = typename Composition::Models;
  using Policies = typename Composition::Objects;
  using Fault = detail::Fault;

 public:
  /// What a step does: a list of `Op`s.
  static constexpr detail::Plan plan = Composition::plan;

  /// Copies rank 0's weights and buffers to all ranks. `settings` are policy objects, in any order.
  template <class... Settings>
  Trainer(World& world, Models models, torch::optim::Optimizer& optimizer, Settings... settings)
      : Trainer(world, std::move(models), Optimizers(optimizer), std::move(settings)...) {}

  template <class Optimizer, class... Settings>
    requires std::derived_from<Optimizer, torch::optim::LBFGS> || std::derived_from<Optimizer, ClosureStep>
  Trainer(World& world, Models models, Optimizer& optimizer, Settings... settings)
      : Trainer(world, std::move(models), Optimizers(optimizer), std::move(settings)...) {
    refuse<Composition::has(Trait::shards) ? Fault::sharded_closure : Fault::none>();
  }

  template <class... Settings>
  Trainer(World& world, Models models, const Optimizers& optimizers, Settings... settings)
      : models_(std::move(models)),
        policies_(std::move(settings)...),
        runner_(world, models_.roles(), optimizers,
                {&plan, &detail::code_for<Composition::plan>, policies_.handles()}) {
    Composition::report_arguments();
    refuse<Policies::template fault_in_settings<Settings...>()>();
  }

  /// Takes one step on a `Window`, or without `Accumulate` on a single batch.
  template <class Input, class Loss>
  StepResult step(Input&& input, Loss&& loss) {
    return take_step(input, loss, {});
  }

  /// Cuts a range or a loader into windows, as many on every rank. Step once on each.
  template <class Batches>
  detail::Windows<Batches> windows(Batches&& batches) {
    return {runner_, std::forward<Batches>(batches)};
  }

  /// One pass. It does not synchronize. The result holds the means over its updates.
  template <class Batches, class Loss>
  StepResult fit(Batches&& batches, Loss&& loss) {
    return detail::fit_pass(runner_, batches, [&](auto& window) { return step(window, loss); });
  }

  /// Several epochs over `data`: what `sampler` makes batches of, a loader built on it, or a function that returns a
  /// pass.
  template <class Data, class Loss>
  StepResult fit(Sampler& sampler, Data&& data, Loss&& loss, const FitOptions& options = {}) {
    const auto step_on = [&](auto& window, const detail::FitExtras& extras) { return take_step(window, loss, extras); };
    return detail::fit_epochs(runner_, checkpointer(), sampler, data, step_on, options);
  }

  /// The same on this rank's own batches: a range, a loader, or a function that returns the next batch.
  template <class Stream, class Loss>
  StepResult fit(Stream&& stream, Loss&& loss, const FitOptions& options) {
    const auto step_on = [&](auto& window, const detail::FitExtras& extras) { return take_step(window, loss, extras); };
    return detail::fit_stream(runner_, checkpointer(), stream, step_on, options);
  }

  /// The loss and the metrics over all ranks' batches, in eval mode.
  template <class Batches, class Loss>
  StepResult evaluate(Batches&& batches, Loss&& loss, EvaluateOptions options = {}) {
    return detail::evaluate(runner_, batches, [&](auto& batch) { return call(loss, batch); }, options);
  }

  /// `function(models..., batch)` for every sample of `data`, once each, in the samples' order, on every rank's CPU.
  template <class Data, class Function>
  at::Tensor predict(Sampler& sampler, Data&& data, Function&& function, EvaluateOptions options = {}) {
    return detail::predict(runner_, sampler, data, [&](auto& batch) { return call(function, batch).total; }, options);
  }

  /// `work` sees the weights that `evaluate` does: those that the optimizer offers, if any, and synchronized.
  void with_offered_weights(c10::function_ref<void()> work) { runner_.with_offered_weights(work); }

  /// The parameter becomes its rows `keep`, and then `appended`, as rank 0 gives them. All state for it follows.
  void edit_rows(const at::Tensor& parameter, const at::Tensor& keep, const at::Tensor& appended = {}) {
    refuse<Composition::has(Trait::shards_weights) ? Fault::sharded_weights : Fault::none>();
    runner_.edit_rows(parameter, keep, appended);
  }

  /// Averages now if ranks have stepped apart, and else copies rank 0's buffers. The cadence stays as it is.
  void synchronize() { runner_.synchronize(); }

  /// Under `FullySharded`, gives every rank all the weights until the next step, which keeps what has become of them.
  void unshard() { runner_.unshard(); }

  /// Throws on every rank, naming the first parameter or buffer whose replicas differ.
  void verify() { runner_.verify(); }

  void save(const std::filesystem::path& folder, const Values& extra = {}, const SaveOptions& options = {}) {
    checkpointer().save(folder.string(), extra, options);
  }

  /// Has a thread get the memory for saves with these options, so that the first is as quick as the rest. A collective.
  void prepare_save(const SaveOptions& options) { checkpointer().prepare_save(options); }

  /// Returns once a background save is on the disk, and throws on every rank if it failed. A collective.
  void wait_for_save() { checkpointer().wait_for_save(); }

  /// Returns the checkpoint's `extra`, or nothing if there is no checkpoint.
  std::optional<Values> resume(const std::filesystem::path& folder) { return checkpointer().resume(folder.string()); }

  Values load(const std::filesystem::path& folder) { return checkpointer().load(folder.string()); }

  /// From now on this trainer's checkpoints also hold the module, under `name`.
  void checkpoint_with(const std::string& name, const detail::ModelHandle auto& module) {
    checkpointer().add(name, detail::Model(module));
  }

  /// The same for one of LibTorch's schedulers, such as `StepLR`, which is borrowed.
  void checkpoint_with(const std::string& name, torch::optim::LRScheduler& scheduler) {
    checkpointer().add(name, scheduler);
  }

  /// The same for an object with `Values save()` and `load(const Values&)`, which is borrowed, and kept rank by rank.
  void checkpoint_with(const std::string& name, detail::RankState auto& state) {
    checkpointer().add(name, detail::RankStateHandle::of(state));
  }

  /// The same for another trainer, which is borrowed.
  template <class... Others>
  void checkpoint_with(const std::string& name, Trainer<Others...>& other) {
    checkpointer().add(name, other.checkpointer());
  }

  /// The clock: steps so far, skipped ones too.
  std::int64_t steps() const { return runner_.steps(); }
  /// False while ranks have stepped apart and not yet averaged.
  bool in_sync() const { return runner_.in_sync(); }
  const Timing& timing() const { return runner_.timing(); }
  std::string describe() const { return runner_.describe(); }

  /// A policy's settings and state. A changed setting counts from the next step, and must change on all ranks.
  template <class P>
  P& policy() {
    refuse<Policies::template has<P> ? Fault::none : Fault::absent_policy>();
    return policies_.template get<P>();
  }

  template <class P>
  const P& policy() const {
    return const_cast<Trainer&>(*this).template policy<P>();
  }

 private:
  template <class...>
  friend class Trainer;

  /// A refused list of policies has had its one error already.
  template <Fault F>
  static void refuse() {
    static_cast<void>(detail::Report<Composition::valid ? F : Fault::none>{});
  }

  template <class Loss, class Batch>
  LossSum call(Loss& loss, Batch& batch) {
    if constexpr (Models::template accepts<Loss, Batch>) {
      return LossSum{models_.call(loss, batch)};
    } else {
      refuse<Fault::loss_signature>();
      return {};
    }
  }

  template <class Input, class Loss>
  StepResult take_step(Input& input, Loss& loss, const detail::FitExtras& extras) {
    constexpr bool is_window = detail::is_window<std::remove_cvref_t<Input>>;
    if constexpr (!is_window && Composition::has(Trait::takes_windows)) {
      refuse<Fault::batch_for_window>();
      return {};
    } else if constexpr (Composition::has(Trait::captures_passes) && is_window) {
      return step_captured(
          input.size(), [&](std::size_t i) -> auto& { return detail::unwrap(input[i]); }, loss, extras);
    } else if constexpr (Composition::has(Trait::captures_passes)) {
      return step_captured(1, [&](std::size_t) -> auto& { return input; }, loss, extras);
    } else if constexpr (is_window) {
      return runner_.step({input.size(), [&](std::size_t i) { return call(loss, detail::unwrap(input[i])); }}, extras);
    } else {
      return runner_.step({1, [&](std::size_t) { return call(loss, input); }}, extras);
    }
  }

  template <class BatchAt, class GivenLoss>
  StepResult step_captured(std::size_t count, BatchAt batch_at, GivenLoss& given_loss,
                           const detail::FitExtras& extras) {
    using Given = std::remove_reference_t<decltype(batch_at(0))>;
    using Batch = std::remove_const_t<Given>;
    auto& loss = detail::unwrap_loss(given_loss);
    if constexpr (!detail::BatchOfTensors<Batch>) {
      refuse<Fault::batch_not_tensors>();
      return {};
    } else if constexpr (!detail::HoldsNoReference<std::decay_t<decltype(loss)>>) {
      refuse<Fault::loss_holds_references>();
      return {};
    } else {
      const auto contents = [&](std::size_t i) { return detail::contents_of(batch_at(i)); };
      const auto forward = [&](std::size_t i, const Tensors& tensors) {
        Given batch = detail::with_tensors(batch_at(i), tensors);
        return call(loss, batch);
      };
      const auto keep = [&](std::size_t i) -> detail::KeptLoss {
        return [this, copy = loss, outline = detail::without_tensors(batch_at(i))](const Tensors& tensors) mutable {
          Given batch = detail::with_tensors(outline, tensors);
          return call(copy, batch);
        };
      };
      return runner_.step({count, [&](std::size_t i) { return call(loss, batch_at(i)); }}, extras,
                          {detail::identity_of<Batch>(loss), contents, forward, keep});
    }
  }

  /// Made on first use, so that a program without checkpoints generates no code for them.
  detail::Checkpointer& checkpointer() {
    if (!saved_) saved_ = runner_.checkpointable();
    if (!checkpointer_) checkpointer_ = detail::new_shared<detail::Checkpointer>(runner_.world(), *saved_);
    return *checkpointer_;
  }

  Models models_;
  Policies policies_;
  detail::Runner runner_;
  std::shared_ptr<detail::Checkpointable> saved_;
  std::shared_ptr<detail::Checkpointer> checkpointer_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
