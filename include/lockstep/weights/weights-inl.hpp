// From a model and a path to the reader or the writer.
#pragma once

#include <ATen/autocast_mode.h>

#include "lockstep/compat/operator_fallback.hpp"
#include "lockstep/parameters/tensor_lists.hpp"
#include "lockstep/weights/export.hpp"
#include "lockstep/weights/from_checkpoint.hpp"
#include "lockstep/weights/import.hpp"
#include "lockstep/weights/weights.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

inline NamedTensors state_dict(const Model& model, bool trainable_only) {
  if (model.empty()) fail({"the model is an empty handle, so it has no weights"});
  if (!trainable_only) return model.tensors();
  NamedTensors trainable = model.parameters();
  std::erase_if(trainable, [](const NamedTensor& each) { return !each.tensor.requires_grad(); });
  return trainable;
}

LOCKSTEP_INLINE void export_model(const Model& model, const std::string& path, const ExportOptions& options) {
  with_context({"cannot export weights to ", path}, [&] {
    NamedTensors tensors = state_dict(model, options.trainable_only);
    if (options.trainable_only && tensors.empty()) fail({"no parameter of the model needs a gradient"});
    for (NamedTensor& named : tensors) {
      if (options.rename) named.name = options.rename(named.name);
    }
    std::erase_if(tensors, [](const NamedTensor& each) { return each.name.empty(); });
    export_file(tensors, path);
  });
}

LOCKSTEP_INLINE Unmatched import_model(const Model& model, const std::string& path, const ImportOptions& options) {
  // The readers point into their buffers, so `build_paged` must not page those out.
  ResultListener* const pager = std::exchange(ResultListener::current, nullptr);
  const auto page_again = c10::make_scope_exit([&] { ResultListener::current = pager; });
  Unmatched unmatched;
  with_context({"cannot import weights from ", path}, [&] {
    const NamedTensors tensors = state_dict(model, /*trainable_only=*/false);
    const std::string folder = path.empty() ? "" : checkpoint_folder(path);
    const StoredWeights stored =
        folder.empty() ? read_weight_files(path) : read_checkpoint(folder, options.key, options.ema);
    if (options.ema && folder.empty())
      fail({"it is not a checkpoint, so it has no Ema; for a part of a file, give .key"});
    unmatched = assign(folder.empty() ? tensors : dense_only(tensors), stored, options);
  });
  at::autocast::clear_cache();
  return unmatched;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
