// The weights in a checkpoint's folder, read by one process and with no trainer.
#pragma once

#include <string>

#include "lockstep/checkpoint/reader.hpp"
#include "lockstep/weights/files.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The folder, if `path` is a checkpoint's folder, its manifest or the folder of a series, and else nothing.
[[gnu::cold]] inline std::string checkpoint_folder(const std::filesystem::path& path) {
  if (path.filename() == Manifest::file) return path.has_parent_path() ? path.parent_path() : ".";
  if (has_checkpoint(path) || !Series(path).newest().empty()) return path;
  // A copy of a series may have lost its hidden files.
  return has_checkpoint(path / "last") ? path / "last" : "";
}

/// Rank 0's tensors of one member. Its part holds every section that it has, so no other is read.
[[gnu::cold]] inline Values read_saved_model(const CheckpointReader& reader, std::size_t member, bool ema) {
  reader.verify(0);
  Values model;
  if (ema) {
    reader.read(0, member, policies_section, [&](SavedValues& saved) { model = saved.read_all("3:Ema/"); });
    if (model.empty()) fail({"it holds no averages; the trainer had no Ema, or had not yet taken a step"});
  }
  const auto add_the_rest = [&](SavedValues& saved) {
    for (const std::string& name : saved.names("")) {
      if (!model.contains(name)) model[name] = saved.read(name);
    }
  };
  reader.read(0, member, model_section, add_the_rest);
  reader.read(0, member, local_buffers_section, add_the_rest);
  for (const Manifest::Owners& owners : reader.manifest().members[member].owners) {
    if (owners[model_section] == 0) continue;
    warn({"the ranks that saved ", reader.folder().path(), " had different weights or buffers; these are rank 0's"});
    break;
  }
  return model;
}

/// A key that starts with a name given to `checkpoint_with` picks that member, and any other the trainer that saved.
[[gnu::cold]] inline StoredWeights read_member(const CheckpointReader& reader, const std::string& key, bool ema) {
  const std::vector<Manifest::Member>& members = reader.manifest().members;
  std::size_t member = 0;
  for (std::size_t i = 1; i < members.size(); ++i) {
    const std::string& name = members[i].name;
    if ((key + '.').starts_with(name + '.') && name.size() > members[member].name.size()) member = i;
  }
  StoredWeights weights;
  for (const auto& [name, value] : read_saved_model(reader, member, ema)) {
    StoredTensor stored{.name = member == 0 ? name : text({members[member].name, ".", name})};
    if (value.isString()) stored.fingerprint = value.toStringRef();
    if (value.isTensor()) {
      const at::Tensor& tensor = weights.memory.emplace_back(value.toTensor());
      stored.element = find_type(tensor.scalar_type());
      stored.sizes = tensor.sizes().vec();
      stored.strides = tensor.strides().vec();
      stored.bytes = bytes_of(tensor);
    }
    weights.tensors.push_back(std::move(stored));
  }
  return weights;
}

[[gnu::cold]] inline StoredWeights read_checkpoint(const std::string& folder, const std::string& key, bool ema) {
  for (int attempt = 1;; ++attempt) {
    CheckpointReader reader;
    try {
      if (!reader.open(folder)) fail({"there is no checkpoint in ", folder});
      return read_member(reader, key, ema);
    } catch (const Error&) {
      if (attempt == CheckpointReader::most_attempts || !reader.replaced()) throw;
    }
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
