// A trainer's way to its checkpoints.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <memory>
#include <optional>
#include <string>

#include "lockstep/checkpoint/rank_state.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

/// The same on all ranks.
struct SaveOptions {
  /// Copies the state to the host's memory and returns, while a thread writes it.
  bool background = false;
  /// Keeps only a checksum of each parameter that needs no gradient. Loading checks the model's own against it.
  bool omit_frozen = false;
};

namespace detail {

/// Saves and loads one trainer, with whatever has joined it. It borrows the world and the trainer's state, and its
/// destructor uses neither: that only waits for a background save.
class Checkpointer : Immovable {
 public:
  Checkpointer(World& world, Checkpointable& trainer);

  void add(const std::string& name, const Model& module);
  void add(const std::string& name, Checkpointer& trainer);
  void add(const std::string& name, torch::optim::LRScheduler& scheduler);
  void add(const std::string& name, RankStateHandle state);

  // These are collectives. Each first waits for a background save, and throws if that failed.

  void save(const std::string& folder, const Values& extra, const SaveOptions& options);
  void prepare_save(const SaveOptions& options);
  std::optional<Values> resume(const std::string& folder);
  Values load(const std::string& folder);
  void wait_for_save();

  // The rest is for `fit`.

  /// A checkpoint that the program has loaded itself.
  struct Loaded {
    std::string folder;
    std::string generation;
    std::int64_t steps = 0;
    Tensors left_out;  // The frozen weights that it does not hold.
  };

  /// The last, unless `fit` has been called since.
  std::optional<Loaded> take_loaded();
  /// A collective. If `folder` holds what the program has `loaded`, the models keep what it has made of them since.
  /// What `undone` does to the run is lost in any case.
  Values load_for_fit(const std::string& folder, const std::optional<Loaded>& loaded, c10::function_ref<void()> undone);
  /// The tensors by which the trainer's own models are known.
  Tensors model() const;
  Tensors trained_weights() const;
  /// What the user has joined of that kind.
  std::vector<const RankStateHandle*> rank_states() const;
  /// Lets the trainer replace the checkpoint in `folder`, which another of this process may have saved.
  void claim(const std::string& folder);

  /// A collective. Returns a checksum of the settings that the call starts with.
  std::uint64_t begin_fit();
  void end_fit(bool has_returned);
  /// The run starts from here, without a checkpoint.
  void note_start();
  /// A collective. Throws on every rank if a tensor of the models has ceased to be finite.
  void check_finite();
  /// A collective. Saves the same state to each folder, in their order, if it is finite.
  void save_all(const Strings& folders, const Values& extra, const SaveOptions& options);

  // These are for a rescue, and do not communicate.

  CheckpointMembers members() const;
  void refuse_non_finite() const;
  /// Gives up a background save.
  void abandon_save();

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
