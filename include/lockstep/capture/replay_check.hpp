// Compares a replay with a plain pass, since a graph holds the host's values as they were when it was recorded.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "lockstep/capture/pass_figures.hpp"
#include "lockstep/capture/plain_pass.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Which replays of one shape are checked: all in its first 32 steps, and then one after each gap. A gap is prime and
/// is used 32 times running, so a loss that does something else on every nth step, for n up to 32, is met within n
/// checks.
class CheckCalendar {
 public:
  explicit CheckCalendar(std::int64_t first_step = 0) : first_step_(first_step) {}

  /// Call it once for each replay.
  bool due(std::int64_t step) {
    if (step - first_step_ < run_length) return true;
    if (++since_check_ < gaps[checks_ / run_length % gaps.size()]) return false;
    since_check_ = 0;
    ++checks_;
    return true;
  }

 private:
  static constexpr std::int64_t run_length = 32;
  static constexpr std::array<std::int64_t, 4> gaps{53, 97, 79, 89};

  std::int64_t first_step_;
  std::int64_t since_check_ = 0;
  std::int64_t checks_ = 0;
};

/// Empties each `.grad`, and later puts it back with its values, since it may lie in memory that a replay reuses.
class GradientsAside : Immovable {
 public:
  explicit GradientsAside(const NamedTensors& parameters) : parameters_(parameters) {
    for (const NamedTensor& each : parameters) {
      const at::Tensor& gradient = gradients_.emplace_back(std::exchange(each.tensor.mutable_grad(), at::Tensor()));
      values_.push_back(gradient.defined() ? gradient.clone() : gradient);
    }
  }
  ~GradientsAside() {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (gradients_[i].defined()) gradients_[i].variable_data().copy_(values_[i]);
      parameters_[i].tensor.mutable_grad() = gradients_[i];
    }
  }

 private:
  const NamedTensors& parameters_;
  Tensors gradients_;
  Tensors values_;
};

/// A recorded pass, whose replays are compared with a plain pass as its calendar says.
class CheckedPass : Immovable {
 public:
  struct Context {
    Registry& registry;
    const StepSettings& settings;
    at::Device device;
    GraphRecorder& recorder;
    std::optional<at::ScalarType> autocast;  // That of the recording.
    std::string& failure;                    // A failed check leaves its message there.
  };

  CheckedPass(std::shared_ptr<RecordedPass> graphs, const Context& context, std::int64_t step)
      : graphs_(std::move(graphs)), context_(context), calendar_(step) {}

  const RecordedPass& graphs() const { return *graphs_; }

  /// `keep` copies the loss, for `check_last`.
  LossSum forward(const Tensors& batch, LossOfTensors loss, std::int64_t step, c10::function_ref<KeptLoss()> keep) {
    if (calendar_.due(step)) {
      Start start;
      return checked_forward(batch, loss, start);
    }
    unchecked_ = keep();
    return graphs_->forward(batch);
  }

  Tensors backward(double seed) {
    const Tensors& gradients = graphs_->backward(seed);
    if (!expected_backward_.empty())
      compare(figures_of_backward(gradients, seed), std::exchange(expected_backward_, {}), 5 * allowance());
    return gradients;
  }

  /// Whether the last replay went without a check.
  bool is_unchecked() const { return unchecked_ != nullptr; }

  /// Checks that replay's batch between steps, with today's weights, and leaves no trace.
  [[gnu::cold]] void check_last() {
    const KeptLoss kept = unchecked_;
    const auto loss = [&](const Tensors& tensors) {
      const c10::impl::ExcludeDispatchKeyGuard not_the_callers(c10::autocast_dispatch_keyset);
      const AutocastGuard autocast(context_.autocast, context_.device.type());
      return kept(tensors);
    };
    const GradientsAside aside(context_.registry.parameters());
    const NamedTensors changing = changing_tensors();
    std::vector<std::int64_t> write_counts;
    for (const NamedTensor& each : changing) write_counts.push_back(write_count(each.tensor));

    Start start;
    const LossSum result = checked_forward(graphs_->last_batch(), loss, start);
    backward(seed_for(count_of(result), context_.settings.loss_scale));
    go_back_to(start);
    for (std::size_t i = 0; i < changing.size(); ++i) set_write_count(changing[i].tensor, write_counts[i]);
  }

 private:
  /// What a check must put back.
  struct Start {
    Snapshot declared;  // The models' tensors that a pass may change.
    ForwardStart seen;  // The generators, and any other tensor on the device that an operator changed.
  };

  /// Runs the whole pass plainly and undoes it. Then it replays the forward and compares; `backward` does the rest.
  [[gnu::cold]] LossSum checked_forward(const Tensors& batch, LossOfTensors loss, Start& start) {
    Registry& registry = context_.registry;
    start.declared.take(changing_tensors());
    const Tensors copies = batch_on(context_.device, batch);
    PlainPass pass(registry.parameters(), context_.device, context_.recorder);
    const auto [plain, operators] = pass.watched_forward(copies, loss, start.seen);
    start.seen.forget_buffers_off(context_.device);
    const double seed = seed_for(count_of(plain), context_.settings.loss_scale);
    const Values expected = figures_of_forward(plain, registry.buffers().all);
    take_gradients(registry.parameters());
    expected_backward_ = figures_of_backward(pass.backward(seed), seed);
    go_back_to(start);

    const LossSum& result = graphs_->forward(batch);
    compare(figures_of_forward(result, registry.buffers().all), expected, allowance());
    // This finds a change that is too small to tell from rounding.
    if (!fingerprint_) fingerprint_ = operators.fingerprint;
    if (fingerprint_ != operators.fingerprint)
      refuse("Capture's replay calls other operators than a plain pass, or with other numbers");
    unchecked_ = nullptr;
    return result;
  }

  /// Batch norm's kernels write to their buffers without counting it.
  NamedTensors changing_tensors() const {
    NamedTensors tensors = context_.registry.buffers().all;
    append(tensors, graphs_->written());
    return tensors;
  }

  void go_back_to(const Start& start) const {
    start.seen.restore();
    start.declared.restore(changing_tensors());
  }

  void compare(const Values& replayed, const Values& plain, double allowance) {
    const std::string difference = difference_in_figures(replayed, plain, allowance);
    if (!difference.empty()) refuse(difference);
  }

  [[noreturn]] void refuse(const std::string& difference) {
    context_.failure =
        difference +
        ". The pass depends on a host value that has changed since it was recorded, or on a tensor that was "
        "replaced. Put that value in the batch, or in a buffer that you change in place; or drop Capture";
    fail({context_.failure});
  }

  /// By the narrowest type that is known to be in use.
  double allowance() const {
    double most = context_.autocast ? rounding_allowance(*context_.autocast) : 0;
    for (const NamedTensor& parameter : context_.registry.parameters()) {
      if (parameter.tensor.is_floating_point())
        most = std::max(most, rounding_allowance(parameter.tensor.scalar_type()));
    }
    return most;
  }

  std::shared_ptr<RecordedPass> graphs_;
  Context context_;
  CheckCalendar calendar_;
  std::optional<std::uint64_t> fingerprint_;  // Of the plain pass that checked the first replay.
  KeptLoss unchecked_;                        // The loss of the last replay, unless that was checked.
  Values expected_backward_;                  // Empty unless the pass at hand is being checked.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
