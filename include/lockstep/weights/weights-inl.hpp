// From a model and a path to the reader or the writer.
#pragma once

#include <ATen/autocast_mode.h>

#include "lockstep/weights/export.hpp"
#include "lockstep/weights/from_checkpoint.hpp"
#include "lockstep/weights/import.hpp"
#include "lockstep/weights/weights.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

inline std::vector<NamedTensor> state_dict(const Model& model, bool trainable_only) {
  if (model.empty()) fail({"the model is an empty handle, so it has no weights"});
  std::vector<NamedTensor> all;
  for (NamedTensor& parameter : model.parameters()) {
    if (!trainable_only || parameter.tensor.requires_grad()) all.push_back(std::move(parameter));
  }
  if (trainable_only) return all;
  for (NamedTensor& buffer : model.buffers()) all.push_back(std::move(buffer));
  return all;
}

LOCKSTEP_INLINE void export_model(const Model& model, const std::string& path, const ExportOptions& options) {
  try {
    std::vector<NamedTensor> tensors = state_dict(model, options.trainable_only);
    if (options.trainable_only && tensors.empty()) fail({"no parameter of the model needs a gradient"});
    for (NamedTensor& named : tensors) {
      if (options.rename) named.name = options.rename(named.name);
    }
    export_file(tensors, path);
  } catch (const std::exception&) {
    fail({"cannot export weights to ", path, ": ", current_cause()});
  }
}

LOCKSTEP_INLINE Unmatched import_model(const Model& model, const std::string& path, const ImportOptions& options) {
  try {
    const std::vector<NamedTensor> tensors = state_dict(model, /*trainable_only=*/false);
    const std::string folder = path.empty() ? "" : checkpoint_folder(path);
    const StoredWeights stored =
        folder.empty() ? read_weight_files(path) : read_checkpoint(folder, options.key, options.ema);
    if (options.ema && folder.empty())
      fail({"it is not a checkpoint, so it has no Ema; for a part of a file, give .key"});
    Unmatched unmatched = assign(tensors, stored, options);
    at::autocast::clear_cache();
    return unmatched;
  } catch (const std::exception&) {
    fail({"cannot import weights from ", path, ": ", current_cause()});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
