// A trainer's way to its checkpoints.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "lockstep/checkpoint/checkpointable.hpp"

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
class Checkpointer {
 public:
  Checkpointer(World& world, Checkpointable& trainer);
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  void add(const std::string& name, const Model& module);
  void add(const std::string& name, Checkpointer& trainer);

  // These are collectives. Each first waits for a background save, and throws if that failed.

  /// Saves the same state to each folder, in their order.
  void save(const Strings& folders, const Values& extra, const SaveOptions& options);
  void prepare_save(const SaveOptions& options);
  std::optional<Values> resume(const std::string& folder);
  Values load(const std::string& folder);
  void wait_for_save();

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
