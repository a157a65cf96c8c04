// Weights to and from Python.
#pragma once

#include <functional>
#include <string>

#include "lockstep/parameters/model.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct ImportOptions {
  /// What the model's names are nested under or prefixed with, as in "ema" or "state_dict.encoder". It is needed only
  /// if several parts of the file fit, or to pick a submodule out of a larger model.
  std::string key = {};
  /// Whether a missing or extra name is an error.
  bool strict = true;
  /// Whether a tensor of another shape keeps its values and is listed as `mismatched`. Otherwise it is an error.
  bool skip_mismatched = false;
  /// Whether to take the averages of a checkpoint's `Ema` in place of its weights.
  bool ema = false;
  /// Gives the name to use for each name in the file, before all else. An empty one leaves that tensor out.
  std::function<std::string(const std::string&)> rename = {};
};

struct ExportOptions {
  /// Whether to write only the parameters that need a gradient, and no buffers.
  bool trainable_only = false;
  /// Gives the name in the file for each name in the model.
  std::function<std::string(const std::string&)> rename = {};
};

namespace detail::weights {

/// The names that only the model has, those that only the file has, and those skipped for their shape.
struct Unmatched {
  Strings missing = {}, extra = {}, mismatched = {};
};

[[gnu::cold]] void export_model(const Model& model, const std::string& path, const ExportOptions& options);
[[gnu::cold]] Unmatched import_model(const Model& model, const std::string& path, const ImportOptions& options);

}  // namespace detail::weights

/// Atomically writes the model's parameters and buffers: as safetensors if the path ends in ".safetensors", and else
/// for torch.load(weights_only=True).
void export_weights(const detail::ModelHandle auto& model, const std::string& path, const ExportOptions& options = {}) {
  detail::weights::export_model(detail::Model(model), path, options);
}

/// Copies weights into the model from a torch.save or safetensors file, an index.json of shards, a folder with one of
/// those, or a checkpoint. Returns the `missing`, `extra` and `mismatched` names. If it throws, the model is unchanged.
detail::weights::Unmatched import_weights(const detail::ModelHandle auto& model, const std::string& path,
                                          const ImportOptions& options = {}) {
  return detail::weights::import_model(detail::Model(model), path, options);
}

}}  // namespace lockstep::LOCKSTEP_ABI
