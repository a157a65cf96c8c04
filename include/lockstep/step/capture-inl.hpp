// Decides for each pass whether it runs plainly, is recorded, or is replayed.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "lockstep/compat/autograd_history.hpp"
#include "lockstep/step/pass.hpp"
#include "lockstep/step/recorded_pass.hpp"
#include "lockstep/step/replay_check.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A plain pass gets the same copies of its batch as a replay, and hands over its gradients in the same way. So results
/// do not depend on which passes are replays, and a resumed run, which warms up anew, equals an unbroken one.
class CapturedPasses final : public PassCapture, Immovable {
 public:
  explicit CapturedPasses(TrainerParts& parts) : parts_(parts) {}

  /// It is borrowed for the next step.
  void set_window(const BatchAccess& access) { access_ = &access; }

  bool begin_step() override {
    if (!std::exchange(started_, true) || device_ != parts_.layout.device()) move_to(parts_.layout.device());
    // A hook would keep an autograd node of the default stream alive, which spoils a recording.
    parts_.gradients.collector().use_hooks(!recorder_);
    return recorder_ != nullptr;
  }

  LossSum forward(std::size_t index, ForwardGuards guards) override {
    const auto loss = [&](const Tensors& tensors) { return guards([&] { return access_->forward(index, tensors); }); };
    const BatchContents batch = access_->contents(index);
    const bool recordable = drop_stale_graphs() && is_recordable(batch.tensors);
    shape_ = recordable ? find_shape(batch) : nullptr;
    if (warming_up() && ++shape_->sightings > recorder_->warm_up_runs()) record(batch.tensors, loss);
    if (replaying()) return replay_forward(batch.tensors, loss);

    if (++passes_without_replay_ == patience) warn_of_no_replays();
    return plain_forward(recordable ? batch_on(device_, batch.tensors) : batch.tensors, loss);
  }

  Tensors backward(double seed) override {
    if (!replaying()) return plain_backward(seed);
    const Tensors& gradients = shape_->recorded->backward(seed);
    if (!expected_backward_.empty())
      refuse_stale_replay(figures_of_backward(gradients, seed), std::exchange(expected_backward_, {}), 5 * allowance());
    return gradients;
  }

  void confirm() override {}

 private:
  /// How many shapes may be warming up. A new one displaces the oldest.
  static constexpr std::int64_t most_candidates = 64;
  static constexpr std::int64_t patience = 200;

  struct Shape {
    std::uint64_t key = 0;
    int sightings = 0;
    std::shared_ptr<RecordedPass> recorded = {};
  };

  bool warming_up() const { return shape_ != nullptr && !shape_->recorded; }
  bool replaying() const { return shape_ != nullptr && shape_->recorded; }

  [[gnu::cold]] void move_to(at::Device device) {
    drop_graphs();
    device_ = device;
    recorder_ = make_recorder(device);
    if (!recorder_ && !device.is_cpu() && parts_.job.rank() == 0)
      warn({"Capture does nothing on ", device.str(), ": it needs a GPU of NVIDIA's, and a build with NCCL"});
  }

  void drop_graphs() {
    shape_ = nullptr;
    shapes_.clear();
    recorded_shapes_ = 0;
    obstacle_ = nullptr;
  }

  static void add_layout(Hash& hash, const at::Tensor& tensor) {
    hash.word(static_cast<std::uint64_t>(tensor.scalar_type())).word(tensor.dim());
    for (const std::int64_t length : tensor.sizes()) hash.word(length);
    for (const std::int64_t stride : tensor.strides()) hash.word(stride);
  }

  static bool is_dense(const at::Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_nested(); }

  /// Drops the graphs if anything that they hold has changed. Returns whether these models and this loss may have any.
  bool drop_stale_graphs() {
    const StepSettings& settings = parts_.policies.settings();
    Hash hash;
    hash.word(reinterpret_cast<std::uintptr_t>(access_->loss.types)).word(access_->loss.function);
    hash.bytes(access_->loss.bytes).word(settings.captured_shapes).word(static_cast<std::uint64_t>(autocast_type()));
    for (const Role& role : parts_.registry.roles()) {
      for (const bool training : role.model.modes()) hash.word(training ? 1 : 0);
    }
    bool recordable = true;
    for (const NamedTensors* list : state_lists()) {
      for (const NamedTensor& each : *list) {
        // A module may keep a buffer on the host, which the checks then watch.
        const bool placed = each.tensor.device() == device_ || (each.tensor.is_cpu() && !each.tensor.requires_grad());
        recordable = recordable && placed && is_dense(each.tensor);
        if (!is_dense(each.tensor)) continue;
        add_layout(hash, each.tensor);
        hash.word(reinterpret_cast<std::uintptr_t>(each.tensor.const_data_ptr())).word(each.tensor.requires_grad());
      }
    }
    if (std::exchange(circumstances_, hash.value()) != hash.value()) drop_graphs();
    return recordable;
  }

  std::array<const NamedTensors*, 3> state_lists() const {
    return {&parts_.registry.parameters(), &parts_.registry.frozen(), &parts_.registry.buffers().all};
  }

  /// The trainer's, or else the caller's. Undefined if there is none.
  at::ScalarType autocast_type() const {
    const bool callers = at::autocast::is_autocast_enabled(device_.type());
    return parts_.policies.settings().autocast.value_or(callers ? at::autocast::get_autocast_dtype(device_.type())
                                                                : at::ScalarType::Undefined);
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
    const bool full = obstacle_ != nullptr || recorded_shapes_ >= parts_.policies.settings().captured_shapes;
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
    for (const NamedTensors* list : state_lists()) state.insert(state.end(), list->begin(), list->end());
    const RecordedPass* neighbour = nullptr;
    for (const Shape& shape : shapes_) neighbour = shape.recorded ? shape.recorded.get() : neighbour;
    shape_->recorded = std::make_shared<RecordedPass>(parts_, *recorder_, neighbour, state, batch, loss);
    ++recorded_shapes_;
    drop_stale_graphs();
    if (shape_ == nullptr) fail({"the loss, a mode or a model's tensor was replaced while Capture recorded a pass"});
  }

  LossSum plain_forward(const Tensors& batch, LossOfTensors loss) {
    if (warming_up()) generator_ = generator_state(device_);
    LossSum result;
    recorder_->run([&] { result = loss(batch); });
    total_ = result.total;
    return without_history(std::move(result));
  }

  Tensors plain_backward(double seed) {
    const History history = warming_up() && total_.requires_grad() ? history_of(total_) : History();
    Tensors gradients;
    recorder_->run([&] {
      if (total_.requires_grad()) seeded_backward(total_, seed);
      gradients = take_gradients(parts_);
    });
    total_.reset();
    look_for_obstacles(history);
    return gradients;
  }

  /// After a warm-up's backward, when only others still hold its leaves.
  void look_for_obstacles(const History& history) {
    // A graph would add to the `.grad` that such a leaf has now, even once its owner has freed that.
    for (const at::Tensor& leaf : history.leaves) {
      if (leaf.use_count() > 1 && !parts_.registry.index_of(leaf))
        obstacle_ = "the loss gives a gradient to a tensor that is not the trainer's; detach or freeze that";
    }
    // A graph counts random numbers from its own start, so backward's cannot go back to those of forward's.
    if (history.recomputes && !generator_state(device_).equal(generator_))
      obstacle_ = "the loss both recomputes activations and draws random numbers";
  }

  LossSum replay_forward(const Tensors& batch, LossOfTensors loss) {
    passes_without_replay_ = 0;
    RecordedPass& pass = *shape_->recorded;
    const bool check = ((pass.replays() + 1) & pass.replays()) == 0;  // Replays 1, 2, 4, 8, ...
    if (!check) return pass.forward(batch, parts_.registry.parameters());

    const Values expected = run_plainly_and_undo(batch, loss);
    const LossSum& result = pass.forward(batch, parts_.registry.parameters());
    refuse_stale_replay(figures_of_forward(result, parts_.registry.buffers().all), expected, allowance());
    return result;
  }

  /// Returns the figures of the forward, and keeps those of the backward.
  [[gnu::cold]] Values run_plainly_and_undo(const Tensors& batch, LossOfTensors loss) {
    const auto changing = [&] {
      NamedTensors tensors = parts_.registry.buffers().all;  // Batch norm's kernels write without counting it.
      tensors.insert(tensors.end(), shape_->recorded->written().begin(), shape_->recorded->written().end());
      return tensors;
    };
    const Generators generators = Generators::read(device_);
    Snapshot before;
    before.take(changing());

    const LossSum result = plain_forward(batch_on(device_, batch), loss);
    const double seed = seed_for(count_of(result), parts_.policies.settings().loss_scale);
    Values figures = figures_of_forward(result, parts_.registry.buffers().all);
    take_gradients(parts_);
    expected_backward_ = figures_of_backward(plain_backward(seed), seed);

    before.restore(changing());
    generators.write(device_);
    return figures;
  }

  /// By the narrowest type that is known to be in use.
  double allowance() const {
    double most = autocast_type() == at::ScalarType::Undefined ? 0 : rounding_allowance(autocast_type());
    for (const NamedTensor& parameter : parts_.registry.parameters()) {
      if (parameter.tensor.is_floating_point())
        most = std::max(most, rounding_allowance(parameter.tensor.scalar_type()));
    }
    return most;
  }

  [[gnu::cold]] void warn_of_no_replays() {
    if (std::exchange(warned_, true) || parts_.job.rank() != 0) return;
    warn({"Capture has replayed none of the last ", patience, " passes, because ",
          obstacle_ != nullptr
              ? obstacle_
              : "the batch's shape, the loss, a mode or a buffer's address keeps changing, or the batch "
                "is sparse or needs a gradient, or the models are on several devices"});
  }

  TrainerParts& parts_;
  const BatchAccess* access_ = nullptr;
  bool started_ = false;
  at::Device device_ = at::kCPU;
  std::shared_ptr<GraphRecorder> recorder_;

  std::uint64_t circumstances_ = 0;  // A hash of what the graphs hold, other than the shape of their batch.
  std::vector<Shape> shapes_;
  std::int64_t recorded_shapes_ = 0;
  const char* obstacle_ = nullptr;  // Why no more shapes are recorded, if a warm-up has found a reason.
  std::int64_t passes_without_replay_ = 0;
  bool warned_ = false;

  // Of the pass at hand.
  Shape* shape_ = nullptr;
  at::Tensor generator_;      // The device's, before a warm-up.
  at::Tensor total_;          // With its history, if the pass is plain.
  Values expected_backward_;  // Empty unless it is being checked.
};

LOCKSTEP_INLINE StepResult Runner::step(Passes passes, const BatchAccess& access) {
  enter("trainer.step()");
  if (!capture_) capture_ = std::make_shared<CapturedPasses>(*parts_);
  static_cast<CapturedPasses&>(*capture_).set_window(access);
  passes.capture = capture_.get();
  return step(passes);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
