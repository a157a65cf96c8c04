// Weights to and from Python.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lockstep/parameters/model.hpp"
#include "lockstep/weights/export.hpp"
#include "lockstep/weights/import.hpp"

// All of nlohmann/json takes about a second to compile, so only the files that read safetensors include it.
#if LOCKSTEP_WITH_JSON
#include <nlohmann/json_fwd.hpp>
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail::weights {

#if LOCKSTEP_WITH_JSON
using Json = nlohmann::json;
#else
using Json = void;
#endif

inline std::vector<NamedTensor> state_dict(const Model& model) {
  if (model.empty()) fail({"the model is an empty handle, so it has no weights"});
  std::vector<NamedTensor> all = model.parameters();
  for (NamedTensor& buffer : model.buffers()) all.push_back(std::move(buffer));
  return all;
}

}  // namespace detail::weights

struct ImportOptions {
  /// What the model's names are nested under or prefixed with, as in "ema" or "state_dict.encoder". It is needed only
  /// if several parts of the file fit, or to pick a submodule out of a larger model.
  std::string key = {};
  /// Whether a missing or extra name is an error. A wrong shape always is.
  bool strict = true;
};

/// Atomically writes the model's parameters and buffers, for torch.load(weights_only=True) and load_state_dict.
void export_weights(const detail::ModelHandle auto& model, const std::string& path) {
  detail::weights::export_file(detail::weights::state_dict(detail::Model(model)), path);
}

/// Copies a torch.save or safetensors file into the model, and returns the `missing` and `extra` names. If it throws,
/// the model is unchanged. For safetensors, include <nlohmann/json.hpp> above the call.
// Both that and the switch are template arguments, so files that differ in either share no definition.
template <detail::ModelHandle M, class Json = detail::weights::Json, bool HasJson = requires { Json::array(); }>
detail::weights::Unmatched import_weights(const M& model, const std::string& path, const ImportOptions& options = {}) {
  namespace weights = detail::weights;
  weights::Reader safetensors = nullptr;
  if constexpr (HasJson) safetensors = weights::read_safetensors<Json>;
  return weights::import_file(weights::state_dict(detail::Model(model)), path, options.key, options.strict,
                              safetensors);
}

}}  // namespace lockstep::LOCKSTEP_ABI
