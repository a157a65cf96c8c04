// All that a checkpoint knows of a trainer or a module, and all that they know of a checkpoint.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/checkpoint/summary.hpp"
#include "lockstep/parameters/model.hpp"
#include "lockstep/support/text.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A rank's elements of a sharded tensor, flat, and where they start.
struct HeldPiece {
  at::Tensor elements;
  std::int64_t begin = 0;

  at::Tensor cut_from(const at::Tensor& whole) const {
    return whole.flatten().narrow(0, begin, elements.numel()).clone();
  }
};

/// A sharded tensor is saved as this text and its sizes. The ranks of the first group have its pieces in their own
/// sections, under `pieces_prefix`, its section and its name. Readers get it whole.
inline constexpr std::string_view pieces_mark = "in pieces:";
inline constexpr const char* pieces_prefix = "pieces/";

/// The live tensors of the models, a tied one once, under names that are unique across the lists. The checkpoint
/// saves, checks and overwrites these itself.
struct ModelTensors {
  /// Saved always. They load only with the saved type and shape.
  NamedTensors parameters = {};
  /// Parameters too, but they have never trained, so `SaveOptions::omit_frozen` may leave them out.
  NamedTensors frozen = {};
  /// They load with the saved type, and take the saved shape.
  NamedTensors buffers = {};
  /// Buffers that belong to their rank, and so do not make replicas differ. A new rank keeps its own.
  NamedTensors local_buffers = {};
  /// Those of `Frozen` models. Their trainer saves and loads them, as far as the run has changed them.
  NamedTensors frozen_models = {};
  Strings changed_in_frozen_models = {};
  /// The parameters that take the saved number of rows too.
  Strings edited = {};
  /// The parameters that cannot be read, by name.
  std::map<std::string, HeldPiece> pieces = {};
  /// As `aliases_in` gives them. Only readers that have another model need these.
  Values aliases = {};

  auto all_lists() const { return std::array{&parameters, &frozen, &buffers, &local_buffers, &frozen_models}; }

  /// What this rank has of a tensor in these lists.
  const at::Tensor& held(const NamedTensor& named) const {
    return pieces.contains(named.name) ? pieces.at(named.name).elements : named.tensor;
  }
};

/// The rest of the state, on one rank. Names within a section are free. Tensors may be the live ones, on any device:
/// they are written or copied before `save` returns.
struct CollectedState {
  CheckpointSummary summary = {};
  /// What stands in for parameters, by their names: a frozen one's fingerprint, or a sharded one's mark.
  Values omitted = {};
  /// This rank's shard, or all of it if `summary.shard_size` is 1. Ranks with equal values store them once.
  Values optimizer = {};
  /// False if equal optimizers may give different bytes, as LibTorch's archives do. Those of one group of
  /// `summary.group_size` ranks then count as equal, shard by shard.
  bool optimizer_comparable = true;
  /// Ranks with equal values store them once. Ranks that are regrouped all get rank 0's.
  Values policies = {};
  /// What is this rank's alone, such as generators and residuals. It never stops a checkpoint from loading elsewhere.
  Values rank = {};
};

/// One section of one saved rank. A value is read from the disk when it is asked for, into new memory on the CPU.
class SavedValues {
 public:
  virtual bool has(const std::string& name) const = 0;
  /// Throws if it is missing.
  virtual c10::IValue read(const std::string& name) = 0;
  /// The names that start with `prefix`, without it, in order.
  virtual Strings names(const std::string& prefix) const = 0;

  /// The values whose names start with `prefix`, without it.
  Values read_all(const std::string& prefix = "") {
    Values values;
    for (const std::string& name : names(prefix)) values[name] = read(prefix + name);
    return values;
  }

 protected:
  ~SavedValues() = default;
};

/// A saved `CollectedState`, as one rank is to take it up. Whatever a reader throws gets the name of the file. Format 1
/// looks the same, with the names that docs/checkpoint-format.md lists for it.
class SavedState {
 public:
  using Reader = c10::function_ref<void(SavedValues&)>;

  virtual const CheckpointSummary& summary() const = 0;
  /// How many ranks saved it.
  virtual int ranks() const = 0;
  /// The saved rank whose replica this rank goes on with: itself, or 0 if the ranks are `regrouped`.
  virtual int replica() const = 0;
  /// True if there are more or fewer ranks now, or if ranks that stepped apart now share a gradient. The saved weights
  /// are then known to be equal on all ranks.
  virtual bool regrouped() const = 0;

  /// One of the `summary().shard_size` shards of the replica's optimizer. Shard 0 is the one at this rank's place in
  /// its group, so a reader that stops once it has what it needs reads only that if the sharding has not changed.
  virtual void read_optimizer(std::int64_t shard, Reader reader) = 0;
  /// The replica's. If the shards are as large as they were, those of this rank's place, since they may be of its
  /// shard.
  virtual void read_policies(std::int64_t shard_size, Reader reader) = 0;
  /// The own values of any saved rank below `ranks()` whose names start with `prefix`, without it. What a new or
  /// regrouped rank takes is the caller's choice.
  virtual Values read_rank(int rank, const std::string& prefix) = 0;

 protected:
  ~SavedState() = default;
};

/// CollectedState that has been read and checked, and waits to be installed. No method communicates. The `SavedState`
/// that it came from stays readable while it lives.
class PendingLoad {
 public:
  virtual ~PendingLoad() = default;
  /// Installs what runs code that is not ours, and so may still throw. The models' tensors are still the old ones.
  virtual void install_what_may_refuse() = 0;
  /// Called on all ranks if that threw on any, for any trainer. Takes back as much as had been done, maybe nothing.
  virtual void undo() = 0;
  /// Installs the rest, and must not refuse. The models hold the saved tensors by now, and buffers may have new shapes.
  virtual void install() = 0;
};

class Moment;
struct RankStateHandle;

/// A trainer, or what has joined it. Only `check_replicas` and what reads sharded weights communicates, and but for
/// `enter`, a throw on one rank becomes an error on all.
///
///   save: enter, refresh, tensors, collect
///   load: enter, refresh, sharing_size, tensors, read, the methods of `PendingLoad`, note_start
class Checkpointable {
 public:
  virtual ~Checkpointable() = default;

  /// Throws if no collective may start now, as inside a step. `what` names the user's call.
  virtual void enter(const char* /*what*/) {}
  /// Catches up with what the user has changed since the last step, and throws if that cannot be saved or loaded.
  virtual void refresh() {}
  virtual ModelTensors tensors() = 0;
  virtual CollectedState collect(bool /*omit_frozen*/) { return {}; }
  /// `work` may read the models' tensors, even if they are sharded. Then this communicates.
  virtual void with_access(c10::function_ref<void()> work) { work(); }
  /// Throws on every rank if the ranks' tensors differ where they should not.
  virtual void check_replicas() {}

  /// How many consecutive ranks share the gradient of the step with this number, counted from 1.
  virtual std::int64_t sharing_size(std::int64_t /*step*/) const { return 1; }
  /// Reads and checks all but the models' tensors, and changes nothing. Null if there is nothing to install.
  virtual std::unique_ptr<PendingLoad> read(SavedState& /*saved*/) { return nullptr; }
  /// The run starts from here, whether or not there was a checkpoint to load.
  virtual void note_start() {}

  /// Null unless it is state of the user's own.
  virtual const RankStateHandle* rank_state() const { return nullptr; }

  /// Null if a plain `Moment` keeps all that it has.
  virtual std::shared_ptr<Moment> make_moment() { return nullptr; }

  // These frame a call of `fit`, as `StartingValues` describes.
  virtual std::uint64_t begin_fit() { return 0; }
  virtual void end_fit(bool /*has_returned*/) {}
};

struct CheckpointMember {
  std::string name;
  Checkpointable* state = nullptr;
};
using CheckpointMembers = std::vector<CheckpointMember>;

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
