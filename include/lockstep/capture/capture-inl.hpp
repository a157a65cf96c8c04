// Decides for each pass whether it runs plainly, is recorded, or is replayed.
#pragma once

#include <c10/core/InferenceMode.h>

#include <array>
#include <memory>
#include <vector>

#include "lockstep/capture/forward_start.hpp"
#include "lockstep/capture/recorded_pass.hpp"
#include "lockstep/capture/replay_check.hpp"
#include "lockstep/compat/autograd_history.hpp"
#include "lockstep/parameters/saved_modes.hpp"
#include "lockstep/step/parts.hpp"
#include "lockstep/step/pass.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A plain pass gets the same copies of its batch as a replay, and hands over its gradients in the same way. So results
/// do not depend on which passes are replays, and a resumed run, which warms up anew, equals an unbroken one.
class CapturedPasses : Immovable {
 public:
  CapturedPasses(Job& job, const PolicySet& policies, Registry& registry, const Weights& weights, Collector& collector)
      : job_(job), settings_(policies.settings()), registry_(registry), weights_(weights), collector_(collector) {}

  /// It borrows the window for this step.
  bool begin_step(const BatchAccess& window) {
    access_ = &window;
    if (steps_++ == 0 || device_ != weights_.device()) move_to(weights_.device());
    // A hook would keep an autograd node of the default stream alive, which spoils a recording.
    collector_.use_hooks(!recorder_);
    return recorder_ != nullptr;
  }

  LossSum forward(std::size_t index, PassCapture::ForwardGuards guards) {
    const auto loss = [&](const Tensors& tensors) { return guards([&] { return access_->forward(index, tensors); }); };
    const BatchContents batch = access_->contents(index);
    const bool recordable = drop_stale_graphs() && is_recordable(batch.tensors);
    shape_ = recordable ? find_shape(batch) : nullptr;
    if (warming_up() && ++shape_->sightings > recorder_->warm_up_runs()) record(batch.tensors, loss);
    if (!replaying()) {
      if (++passes_without_replay_ == patience) warn_of_no_replays();
      const Tensors tensors = recordable ? batch_on(device_, batch.tensors) : batch.tensors;
      return warming_up() ? warm_up(tensors, loss) : plain_forward(tensors, loss);
    }

    passes_without_replay_ = 0;
    if (shape_->checks.due(steps_)) {
      Start start;
      return checked_forward(batch.tensors, loss, start);
    }
    shape_->unchecked = access_->keep(index);
    return shape_->recorded->forward(batch.tensors);
  }

  Tensors backward(double seed) {
    if (!replaying()) return plain_backward(seed);
    const Tensors& gradients = shape_->recorded->backward(seed);
    if (!expected_backward_.empty())
      compare(figures_of_backward(gradients, seed), std::exchange(expected_backward_, {}), 5 * allowance());
    return gradients;
  }

  /// Checks the last batch of each shape again, with today's weights, and leaves no trace. It is called between steps.
  [[gnu::cold]] void confirm() {
    if (!failure_.empty()) fail({failure_});
    const c10::InferenceMode tracked(false);
    const FrozenGuard frozen(registry_);
    const FlagGuard in_loss(job_.in_loss);
    if (hash_of_tensors() != tensors_) return;  // The graphs refer to memory that is gone.
    for (Shape& shape : shapes_) {
      shape_ = &shape;
      if (shape.unchecked) modes_.apply_during([&] { check_between_steps(); });
    }
  }

 private:
  /// How many shapes may be warming up. A new one displaces the oldest.
  static constexpr std::int64_t most_candidates = 64;
  static constexpr std::int64_t patience = 200;

  struct Shape {
    std::uint64_t key = 0;
    int sightings = 0;
    std::shared_ptr<RecordedPass> recorded = {};
    CheckCalendar checks{};
    std::optional<std::uint64_t> fingerprint = {};  // Of the plain pass that checked the first replay.
    KeptLoss unchecked = {};                        // The loss of the last replay, unless that was checked.
  };

  /// What a check must put back.
  struct Start {
    Snapshot declared;  // The models' tensors that a pass may change.
    ForwardStart seen;  // The generators, and any other tensor on the device that an operator changed.
  };

  bool warming_up() const { return shape_ != nullptr && !shape_->recorded; }
  bool replaying() const { return shape_ != nullptr && shape_->recorded; }

  [[gnu::cold]] void move_to(at::Device device) {
    drop_graphs();
    device_ = device;
    recorder_ = make_recorder(device);
    if (!recorder_ && !device.is_cpu() && job_.rank() == 0)
      warn({"Capture does nothing on ", device.str(), ": it needs a GPU of NVIDIA's, and a build with NCCL"});
  }

  void drop_graphs() {
    shape_ = nullptr;
    shapes_.clear();
    recorded_shapes_ = 0;
    obstacle_ = nullptr;
  }

  static void add_layout(Hash& hash, const at::Tensor& tensor) {
    add_shape(hash, tensor);
    for (const std::int64_t stride : tensor.strides()) hash.word(stride);
  }

  static bool is_dense(const at::Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_nested(); }

  /// Drops the graphs if anything that they hold has changed. Returns whether these models may have any.
  bool drop_stale_graphs() {
    const std::uint64_t tensors = hash_of_tensors();
    const std::optional<at::ScalarType> autocast = autocast_type();
    Hash hash;
    hash.word(reinterpret_cast<std::uintptr_t>(access_->loss.types)).word(access_->loss.function);
    hash.bytes(access_->loss.bytes).word(settings_.captured_shapes).word(tensors);
    hash.word(static_cast<std::uint64_t>(autocast.value_or(at::ScalarType::Undefined)));
    for (const Role& role : registry_.roles()) {
      for (const bool training : role.model.modes()) hash.word(training ? 1 : 0);
    }
    if (std::exchange(circumstances_, hash.value()) != hash.value()) {
      drop_graphs();
      tensors_ = tensors;
      autocast_ = autocast;
      modes_ = SavedModes(registry_.roles());
    }
    return tensors != 0;
  }

  /// Of where and how the models' tensors lie. It is 0 if a graph cannot hold one of them.
  std::uint64_t hash_of_tensors() const {
    Hash hash;
    for (const NamedTensors* list : state_lists()) {
      for (const NamedTensor& each : *list) {
        // A module may keep a buffer on the host, which the checks then watch.
        const bool placed = each.tensor.device() == device_ || (each.tensor.is_cpu() && !each.tensor.requires_grad());
        if (!placed || !is_dense(each.tensor)) return 0;
        add_layout(hash, each.tensor);
        hash.word(reinterpret_cast<std::uintptr_t>(each.tensor.const_data_ptr())).word(each.tensor.requires_grad());
      }
    }
    return hash.value();
  }

  std::array<const NamedTensors*, 3> state_lists() const {
    return {&registry_.parameters(), &registry_.frozen(), &registry_.buffers().all};
  }

  /// The trainer's, or else the caller's.
  std::optional<at::ScalarType> autocast_type() const {
    if (settings_.autocast) return settings_.autocast;
    if (!at::autocast::is_autocast_enabled(device_.type())) return std::nullopt;
    return at::autocast::get_autocast_dtype(device_.type());
  }

  /// A gradient would not reach a tensor through its copy.
  static bool is_recordable(const Tensors& batch) {
    for (const at::Tensor& tensor : batch) {
      if (tensor.defined() && (tensor.requires_grad() || !is_dense(tensor))) return false;
    }
    return true;
  }

  /// Null if this shape is not to be recorded.
  Shape* find_shape(const BatchContents& batch) {
    Hash hash;
    for (const std::int64_t length : batch.lengths) hash.word(length);
    for (const at::Tensor& tensor : batch.tensors) {
      hash.word(tensor.defined() ? 1 : 0);
      if (tensor.defined()) add_layout(hash, tensor);
    }
    const bool full = obstacle_ != nullptr || recorded_shapes_ >= settings_.captured_shapes;
    for (Shape& shape : shapes_) {
      if (shape.key == hash.value()) return shape.recorded || !full ? &shape : nullptr;
    }
    if (full) return nullptr;
    if (std::ssize(shapes_) - recorded_shapes_ == most_candidates) {
      auto oldest = shapes_.begin();
      while (oldest->recorded) ++oldest;
      shapes_.erase(oldest);
    }
    shapes_.push_back({.key = hash.value()});
    return &shapes_.back();
  }

  [[gnu::cold]] void record(const Tensors& batch, LossOfTensors loss) {
    NamedTensors state;
    for (const NamedTensors* list : state_lists()) append(state, *list);
    const RecordedPass* neighbour = nullptr;
    for (const Shape& shape : shapes_) neighbour = shape.recorded ? shape.recorded.get() : neighbour;
    shape_->recorded =
        new_shared<RecordedPass>(registry_.parameters(), device_, *recorder_, neighbour, state, batch, loss);
    shape_->checks = CheckCalendar(steps_);
    ++recorded_shapes_;
    drop_stale_graphs();
    if (shape_ == nullptr) fail({"the loss, a mode or a model's tensor was replaced while Capture recorded a pass"});
  }

  LossSum plain_forward(const Tensors& batch, LossOfTensors loss) {
    LossSum result;
    recorder_->run([&] { result = loss(batch); });
    total_ = result.total;
    return without_history(std::move(result));
  }

  /// A plain forward, which is searched for what a graph could not repeat.
  [[gnu::cold]] LossSum warm_up(const Tensors& batch, LossOfTensors loss) {
    ForwardStart start;
    LossSum result;
    const OperatorWatch::Summary operators = watch(start, [&] { result = plain_forward(batch, loss); });
    if (operators.cudnn_dropout) obstacle_ = "the loss uses dropout inside one of cuDNN's RNNs";
    if (!device_.is_cpu() && start.has_drawn_on(at::kCPU)) obstacle_ = "the loss draws random numbers on the CPU";
    // A graph counts random numbers from its own start, so backward's cannot go back to those of forward's.
    if (total_.requires_grad() && history_of(total_).recomputes && start.has_drawn_on(device_.type()))
      obstacle_ = "the loss both recomputes activations and draws random numbers";
    return result;
  }

  OperatorWatch::Summary watch(ForwardStart& start, c10::function_ref<void()> forward) const {
    // A compiled model's kernels may reach the GPU's generator without an operator.
    if (!device_.is_cpu()) start.before_draw(default_generator(device_));
    return OperatorWatch::run(start, forward);
  }

  Tensors plain_backward(double seed) {
    const Tensors leaves = warming_up() && total_.requires_grad() ? history_of(total_).leaves : Tensors();
    Tensors gradients;
    recorder_->run([&] {
      if (total_.requires_grad()) seeded_backward(total_, seed);
      gradients = take_gradients(registry_.parameters());
    });
    total_.reset();
    // A graph would add to the `.grad` that another's leaf has now, even once its owner has freed that.
    for (const at::Tensor& leaf : leaves) {
      if (leaf.use_count() > 1 && !registry_.index_of(leaf))
        obstacle_ = "the loss gives a gradient to a tensor that is not the trainer's; detach or freeze that";
    }
    return gradients;
  }

  /// Runs the whole pass plainly and undoes it. Then it replays the forward and compares; `backward` does the rest.
  [[gnu::cold]] LossSum checked_forward(const Tensors& batch, LossOfTensors loss, Start& start) {
    start.declared.take(changing_tensors());
    LossSum plain;
    const Tensors copies = batch_on(device_, batch);
    const std::uint64_t fingerprint = watch(start.seen, [&] { plain = plain_forward(copies, loss); }).fingerprint;
    start.seen.forget_buffers_off(device_);
    const double seed = seed_for(count_of(plain), settings_.loss_scale);
    const Values expected = figures_of_forward(plain, registry_.buffers().all);
    take_gradients(registry_.parameters());
    expected_backward_ = figures_of_backward(plain_backward(seed), seed);
    go_back_to(start);

    const LossSum& result = shape_->recorded->forward(batch);
    compare(figures_of_forward(result, registry_.buffers().all), expected, allowance());
    // This finds a change that is too small to tell from rounding.
    if (!shape_->fingerprint) shape_->fingerprint = fingerprint;
    if (shape_->fingerprint != fingerprint)
      refuse("Capture's replay calls other operators than a plain pass, or with other numbers");
    shape_->unchecked = nullptr;
    return result;
  }

  [[gnu::cold]] void check_between_steps() {
    const KeptLoss kept = shape_->unchecked;
    const auto loss = [&](const Tensors& tensors) {
      const c10::impl::ExcludeDispatchKeyGuard not_the_callers(c10::autocast_dispatch_keyset);
      const AutocastGuard autocast(autocast_, device_.type());
      return kept(tensors);
    };
    const GradientsAside aside(registry_.parameters());
    const NamedTensors changing = changing_tensors();
    std::vector<std::int64_t> write_counts;
    for (const NamedTensor& each : changing) write_counts.push_back(write_count(each.tensor));

    Start start;
    const LossSum result = checked_forward(shape_->recorded->last_batch(), loss, start);
    backward(seed_for(count_of(result), settings_.loss_scale));
    go_back_to(start);
    for (std::size_t i = 0; i < changing.size(); ++i) set_write_count(changing[i].tensor, write_counts[i]);
  }

  /// Batch norm's kernels write to their buffers without counting it.
  NamedTensors changing_tensors() const {
    NamedTensors tensors = registry_.buffers().all;
    append(tensors, shape_->recorded->written());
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

  /// Earlier replays may have been wrong too, so no later `confirm` passes.
  [[noreturn]] void refuse(const std::string& difference) {
    failure_ = difference +
               ". The pass depends on a host value that has changed since it was recorded, or on a tensor that was "
               "replaced. Put that value in the batch, or in a buffer that you change in place; or drop Capture";
    fail({failure_});
  }

  /// By the narrowest type that is known to be in use.
  double allowance() const {
    double most = autocast_ ? rounding_allowance(*autocast_) : 0;
    for (const NamedTensor& parameter : registry_.parameters()) {
      if (parameter.tensor.is_floating_point())
        most = std::max(most, rounding_allowance(parameter.tensor.scalar_type()));
    }
    return most;
  }

  [[gnu::cold]] void warn_of_no_replays() {
    if (std::exchange(warned_, true) || job_.rank() != 0) return;
    warn({"Capture has replayed none of the last ", patience, " passes, because ",
          obstacle_ != nullptr
              ? obstacle_
              : "the batch's shape, the loss, a mode or a buffer's address keeps changing, or the batch "
                "is sparse or needs a gradient, or the models are on several devices"});
  }

  Job& job_;
  const StepSettings& settings_;
  Registry& registry_;
  const Weights& weights_;
  Collector& collector_;
  const BatchAccess* access_ = nullptr;
  std::int64_t steps_ = 0;
  std::string failure_;  // Of a check.
  at::Device device_ = at::kCPU;
  std::shared_ptr<GraphRecorder> recorder_;

  std::uint64_t circumstances_ = 0;  // A hash of what the graphs hold, other than the shape of their batch.
  std::uint64_t tensors_ = 0;        // The part of it that is about the models' tensors.
  std::optional<at::ScalarType> autocast_;
  SavedModes modes_;
  std::vector<Shape> shapes_;
  std::int64_t recorded_shapes_ = 0;
  const char* obstacle_ = nullptr;  // Why no more shapes are recorded, if a warm-up has found a reason.
  std::int64_t passes_without_replay_ = 0;
  bool warned_ = false;

  // Of the pass at hand.
  Shape* shape_ = nullptr;
  at::Tensor total_;          // With its history, if the pass is plain.
  Values expected_backward_;  // Empty unless it is being checked.
};

LOCKSTEP_INLINE StepResult Runner::step(Passes passes, const BatchAccess& access) {
  enter("trainer.step()");
  TrainerParts& parts = *parts_;
  if (!capture_) {
    capture_ = new_shared<CapturedPasses>(parts.job, parts.policies, parts.registry, parts.weights,
                                          parts.gradients.collector());
    parts.confirm_replays = [this] { capture_->confirm(); };
  }
  const auto begin_step = [&] { return capture_->begin_step(access); };
  const auto forward = [&](std::size_t batch, PassCapture::ForwardGuards guards) {
    return capture_->forward(batch, guards);
  };
  const auto backward = [&](double seed) { return capture_->backward(seed); };
  const PassCapture capture{begin_step, forward, backward};
  passes.capture = &capture;
  return step(passes);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
