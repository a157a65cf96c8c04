// The graphs of a trainer, by the shape of their batch, for as long as all else that they hold stays as it was.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "lockstep/capture/replay_check.hpp"
#include "lockstep/parameters/saved_modes.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct BatchShape {
  std::uint64_t key = 0;
  int sightings = 0;
  std::shared_ptr<CheckedPass> recorded = {};  // Null while it warms up.
};

/// All its graphs were recorded under the same circumstances: one loss, device, autocast, set of modes and addresses.
class GraphCache : Immovable {
 public:
  GraphCache(Registry& registry, const StepSettings& settings) : registry_(registry), settings_(settings) {}

  /// Why no more shapes are recorded, if a warm-up has found a reason.
  const char* obstacle = nullptr;

  at::Device device() const { return device_; }
  /// Null if the device has no graphs.
  GraphRecorder* recorder() const { return recorder_.get(); }

  [[gnu::cold]] void move_to(at::Device device) {
    drop_graphs();
    device_ = device;
    recorder_ = make_recorder(device);
  }

  /// Drops every `BatchShape` if anything that the graphs hold has changed. Returns whether it did.
  bool drop_stale_graphs(const LossIdentity& loss) {
    const std::uint64_t tensors = hash_of_tensors();
    const std::optional<at::ScalarType> autocast = autocast_type();
    Hash hash;
    hash.word(reinterpret_cast<std::uintptr_t>(loss.types)).word(loss.function);
    hash.bytes(loss.bytes).word(settings_.captured_shapes).word(tensors);
    hash.word(static_cast<std::uint64_t>(autocast.value_or(at::ScalarType::Undefined)));
    for (const Role& role : registry_.roles()) {
      for (const bool training : role.model.modes()) hash.word(training ? 1 : 0);
    }
    if (std::exchange(circumstances_, hash.value()) == hash.value()) return false;
    drop_graphs();
    tensors_ = tensors;
    autocast_ = autocast;
    modes_ = SavedModes(registry_.roles());
    return true;
  }

  /// Whether a graph could hold the models' tensors and this batch. It takes a copy, which passes no gradient back.
  bool can_record(const Tensors& batch) const {
    for (const at::Tensor& tensor : batch) {
      if (tensor.defined() && (tensor.requires_grad() || !is_dense(tensor))) return false;
    }
    return tensors_ != 0;
  }

  /// Null if this shape is not to be recorded.
  BatchShape* find(const BatchContents& batch) {
    Hash hash;
    for (const std::int64_t length : batch.lengths) hash.word(length);
    for (const at::Tensor& tensor : batch.tensors) {
      hash.word(tensor.defined() ? 1 : 0);
      if (tensor.defined()) add_layout(hash, tensor);
    }
    const auto warms_up = [](const BatchShape& shape) { return !shape.recorded; };
    const std::int64_t candidates = std::ranges::count_if(shapes_, warms_up);
    const bool full = obstacle != nullptr || std::ssize(shapes_) - candidates >= settings_.captured_shapes;
    for (BatchShape& shape : shapes_) {
      if (shape.key == hash.value()) return shape.recorded || !full ? &shape : nullptr;
    }
    if (full) return nullptr;
    if (candidates == most_candidates) shapes_.erase(std::ranges::find_if(shapes_, warms_up));
    shapes_.push_back({.key = hash.value()});
    return &shapes_.back();
  }

  [[gnu::cold]] void record(BatchShape& shape, const Tensors& batch, LossOfTensors loss, std::int64_t step) {
    NamedTensors state;
    for (const NamedTensors* list : state_lists()) append(state, *list);
    const RecordedPass* neighbour = nullptr;
    for (const BatchShape& other : shapes_) neighbour = other.recorded ? &other.recorded->graphs() : neighbour;
    auto graphs = new_shared<RecordedPass>(registry_.parameters(), device_, *recorder_, neighbour, state, batch, loss);
    const CheckedPass::Context context{registry_, settings_, device_, *recorder_, autocast_, failure_};
    shape.recorded = new_shared<CheckedPass>(std::move(graphs), context, step);
  }

  /// Checks the last batch of each shape again, in the modes in which it was recorded.
  [[gnu::cold]] void confirm() {
    if (!failure_.empty()) fail({failure_});
    if (hash_of_tensors() != tensors_) return;  // The graphs refer to memory that is gone.
    for (const BatchShape& shape : shapes_) {
      if (shape.recorded && shape.recorded->is_unchecked()) modes_.apply_during([&] { shape.recorded->check_last(); });
    }
  }

 private:
  /// How many shapes may be warming up. A new one displaces the oldest.
  static constexpr std::int64_t most_candidates = 64;

  void drop_graphs() {
    shapes_.clear();
    obstacle = nullptr;
  }

  static void add_layout(Hash& hash, const at::Tensor& tensor) {
    add_shape(hash, tensor);
    for (const std::int64_t stride : tensor.strides()) hash.word(stride);
  }

  static bool is_dense(const at::Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_nested(); }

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

  Registry& registry_;
  const StepSettings& settings_;
  at::Device device_ = at::kCPU;
  std::shared_ptr<GraphRecorder> recorder_;
  std::string failure_;  // Of a check. Earlier replays may have been wrong too, so no later `confirm` passes.

  std::uint64_t circumstances_ = 0;  // A hash of what the graphs hold, other than the shape of their batch.
  std::uint64_t tensors_ = 0;        // The part of it that is about the models' tensors.
  std::optional<at::ScalarType> autocast_;
  SavedModes modes_;
  std::vector<BatchShape> shapes_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
