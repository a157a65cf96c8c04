// What a policy sees of a step, and may do in it.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/extend/group.hpp"
#include "lockstep/extend/loss.hpp"
#include "lockstep/extend/reductions.hpp"
#include "lockstep/parameters/model.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;
namespace detail {
struct TrainerParts;
}

/// What a policy's `configure` hook tells the trainer. It is asked before every step, and starts from these
/// defaults. Two policies may not give one setting different values.
struct StepSettings {
  std::int64_t batches = 1;      // The most that a window holds.
  std::int64_t shard_ranks = 0;  // With `Trait::shards`, how many share an optimizer; 0 for all.
  std::optional<at::ScalarType> autocast = std::nullopt;  // Around each forward.
  double loss_scale = 1;                                  // Backward is seeded with it, and the gradient divided again.
  bool compress_rounds = false;                           // The BucketCodec applies to `Step::mean_change` too.
  bool weights_swapped = false;                 // The models hold other weights than the trained ones just now.
  std::vector<std::string> local_buffers = {};  // Read once, when the trainer is built.
  bool master_weights = true;                   // Likewise. 16-bit parameters are updated through 32-bit copies.
  std::int64_t captured_shapes = 0;             // With `Trait::captures_passes`, how many shapes of batch are recorded.
  std::int64_t unit_bytes = 0, min_sharded_bytes = 0;  // With `Trait::shards_weights`, as `FullySharded` has them.
};

/// One of an optimizer's parameter groups. Its `name` is the least of its parameters', so it is the same after a
/// restart.
struct OptimizerGroup {
  std::string name;
  torch::optim::OptimizerOptions* options = nullptr;
  /// The optimizer's number, and the group's within it. A group that is added changes no other's.
  std::pair<std::size_t, std::size_t> place = {};
};

/// It is valid during the call that it is passed to.
class Step {
 public:
  explicit Step(detail::TrainerParts& parts) : parts_(parts) {}

  World& world() const;
  /// The first, if there are several.
  torch::optim::Optimizer& optimizer() const;
  /// The groups of all optimizers.
  const std::vector<OptimizerGroup>& optimizer_groups() const;

  /// The trainer's clock. In `after_step` it includes this step.
  std::int64_t steps() const;
  /// Which step this is, counted from 1. Outside a step, the last one.
  std::int64_t number() const;
  const StepResult& result() const;
  /// After the sweep, this rank's part of `result().count`.
  double own_count() const;
  /// Whether the ranks' weights are equal. A local step's sweep ends that.
  bool in_sync() const;

  /// Those of the trained models, a tied one once.
  const NamedTensors& parameters() const;
  /// The same, with this rank's flat piece in place of each whose weights are sharded.
  NamedTensors local_parameters() const;
  /// Null unless weights are sharded. Call it with true before you swap other values into the pieces, and with false
  /// before you swap them back. It lasts as long as the trainer, and does not communicate.
  std::function<void(bool)> swap_notice() const;
  /// The trained models' buffers that all ranks have in common.
  const NamedTensors& buffers() const;
  /// With those of frozen models, and the local ones.
  const NamedTensors& all_buffers() const;

  /// The gradients of the parameters that will be updated, which may be changed in place, alike on all sharing ranks.
  /// Under sharding they are the part of each that is this rank's, and are gone after the update. Between a probe and
  /// the sweep they are the probe's, and whole.
  NamedTensors gradients() const;
  /// The parameter of each of `gradients()`.
  NamedTensors used_parameters() const;
  /// Multiplies the gradient by a tensor of one element, on any device.
  void scale_gradient(const at::Tensor& factor) const;

  /// These read a value from the GPU. The first needs `Fact::norm`. Both are the same on all sharing ranks.
  bool gradient_is_finite() const;
  bool loss_is_finite() const;
  /// Before the sweep: whether a policy skips steps that are not finite, and a way to make this one count as such on
  /// all sharing ranks.
  bool skips_non_finite() const;
  void mark_non_finite() const;

  /// Skips the update. All sharing ranks must do so alike, unless the op takes `Fact::agreement`: then one is enough.
  /// `routine` marks a skip that is no sign of trouble, such as a loss scaler's, for `skip_is_routine()`.
  void skip(bool routine = false) const;
  bool skip_is_routine() const;

  /// Prints a line on the standard error of rank 0.
  void warn(const std::string& message) const;

  /// Groups whose collectives carry this step's label, so that ranks which disagree get an error.
  Group all_ranks() const;
  Group sharing_ranks() const;
  /// This rank's block of `size` consecutive ranks.
  Group consecutive_ranks(std::int64_t size) const;
  Group ranks(const std::vector<int>& members) const;

  /// A collective among the ranks that share an optimizer's state, so all of them call it or none. It gives
  /// `parameters()` with the whole 32-bit copy in place of each that has master weights. They are lent until the op or
  /// hook returns, and only then do changes to them reach the models.
  const NamedTensors& weights() const;
  /// A collective that opens an averaging. It copies the buffers of the lowest member that ran a batch, and returns
  /// those of `weights()` that any member has updated since all ranks were last equal.
  NamedTensors meet(const Group& group) const;
  /// Starts a collective for `anchor - the mean of the members' weights`, tensor by tensor, in at least 32 bits. The
  /// members have equal anchors, and leave them alone until it has arrived. With `compresses_rounds()` it travels
  /// through the trainer's BucketCodec.
  PendingChange mean_change(const Group& group, const Tensors& anchors, const NamedTensors& weights) const;
  bool compresses_rounds() const;

 private:
  detail::TrainerParts& parts_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
