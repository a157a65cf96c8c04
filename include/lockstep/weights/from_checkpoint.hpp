// The weights in a checkpoint's folder, read by one process and with no trainer.
#pragma once

#include <string>

#include "lockstep/checkpoint/reader.hpp"
#include "lockstep/weights/files.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The folder, if `path` is a checkpoint's folder, its manifest or the folder of a series, and else nothing.
[[gnu::cold]] inline std::string checkpoint_folder(const std::filesystem::path& path) {
  if (path.filename() == Manifest::file) return path.has_parent_path() ? path.parent_path() : ".";
  const std::string folder = FitHistories::of_process().as_it_was(path);
  return has_checkpoint(folder) || !Series(folder).newest().empty() ? path : "";
}

/// Rank 0's values under `prefix`. In the middle of a round, floating-point tensors are the mean of all ranks'.
[[gnu::cold]] inline Values read_mean(const CheckpointReader& reader, std::size_t member, SharedSection section,
                                      const std::string& prefix) {
  const std::vector<Manifest::Owners>& owners = reader.manifest().members[member].owners;
  Values mean;
  reader.read(0, member, section, [&](SavedValues& saved) { mean = saved.read_all(prefix); });
  bool apart = false;
  reader.read(0, member, rank_section,
              [&](SavedValues& saved) { apart = saved.has("round/open") && saved.read("round/open").toBool(); });
  if (!apart) return mean;

  Values sums;  // Of the differences from rank 0, so that what is equal stays exact.
  for (std::size_t rank = 1; rank < owners.size(); ++rank) {
    if (std::cmp_equal(owners[rank][section], rank)) reader.verify(rank);
    reader.read(rank, member, section, [&](SavedValues& saved) {
      for (const auto& [name, first] : mean) {
        if (!first.isTensor() || !first.toTensor().is_floating_point()) continue;
        const at::Tensor own = saved.read(prefix + name).toTensor();
        if (own.sizes() != first.toTensor().sizes() || own.equal(first.toTensor())) continue;
        const at::Tensor difference = own.to(at::kDouble) - first.toTensor();
        sums[name] = sums.contains(name) ? sums[name].toTensor() + difference : difference;
      }
    });
  }
  for (const auto& [name, sum] : sums) {
    const at::Tensor first = mean[name].toTensor();
    mean[name] = (first + sum.toTensor() / std::ssize(owners)).to(first.scalar_type()).contiguous();
  }
  return mean;
}

/// Where the tensors of the policy with `Trait::offers_weights` are. Checkpoints that do not say had only Ema's.
[[gnu::cold]] inline std::string offered_prefix(const CheckpointReader& reader, std::size_t member) {
  std::string prefix = "3:Ema/";
  reader.read(0, member, policies_section, [&](SavedValues& saved) {
    if (saved.has("offered")) prefix = saved.read("offered").toStringRef();
  });
  return prefix;
}

/// The tensors of one member. Local buffers are rank 0's.
[[gnu::cold]] inline Values read_saved_model(const CheckpointReader& reader, std::size_t member, bool ema) {
  bool has_pieces = false;
  reader.verify(0);
  reader.read(0, member, rank_section, [&](SavedValues& saved) { has_pieces = !saved.names(pieces_prefix).empty(); });
  for (int rank = 1; has_pieces && rank < reader.manifest().members[member].summary.shard_size; ++rank)
    reader.verify(rank);
  Values model = ema ? read_mean(reader, member, policies_section, offered_prefix(reader, member)) : Values{};
  if (ema && model.empty()) fail({"it holds no averages; no policy such as Ema offered any, or no step was taken"});
  model.merge(read_mean(reader, member, model_section, ""));
  model.merge(reader.read_all(0, member, local_buffers_section));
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
  Values model = read_saved_model(reader, member, ema);
  const Values aliases = reader.read_all(0, member, aliases_section);
  for (const auto& [alias, name] : aliases) model.emplace(alias, model[name.toStringRef()]);
  StoredWeights weights;
  for (const auto& [name, value] : model) {
    StoredTensor stored{.name = member == 0 ? name : text({members[member].name, ".", name}),
                        .is_alias = aliases.contains(name)};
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
