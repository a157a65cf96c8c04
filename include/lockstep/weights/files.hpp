// Reads what a path stands for: one file of weights, an index with its shards, or a folder that holds either.
#pragma once

#include <deque>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "lockstep/support/file.hpp"
#include "lockstep/support/tensors.hpp"
#include "lockstep/weights/names.hpp"
#include "lockstep/weights/safetensors.hpp"
#include "lockstep/weights/shard_index.hpp"
#include "lockstep/weights/torch_reader.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

struct StoredWeights {
  std::vector<StoredTensor> tensors;
  Tensors memory;                   // What their bytes point into...
  std::deque<MappedFile> mappings;  // ...unless it is one of these.
  bool lone_shard = false;          // The rest of the model is in files that were not read.
};

[[gnu::cold]] inline std::vector<StoredTensor> read_tensor_file(const File& file, StoredWeights& keeper) {
  const std::string start = file.contents(512);
  if (!is_torch_file(start) && !is_safetensors(start)) {
    if (start.empty()) fail({"it is empty"});
    if (start.starts_with("version https://git-lfs")) fail({"it is a Git LFS pointer; run `git lfs pull`"});
    if (start.size() > 262 && start.compare(257, 5, "ustar") == 0)
      fail({"it is a tar archive. If PyTorch 0.1 wrote it, load it in Python and save it again; else unpack it"});
    fail({"it is neither a file written by torch.save nor a safetensors file"});
  }
  // A model may be larger than the memory. The other format has checksums, which must hold for what is used.
  if (!is_torch_file(start)) return read_safetensors(keeper.mappings.emplace_back(file).bytes());
  const at::Tensor& memory = keeper.memory.emplace_back(at::empty({static_cast<std::int64_t>(file.size())}, at::kByte));
  file.read_all(0, memory.data_ptr(), memory.nbytes());
  return read_torch_file(bytes_of(memory));
}

/// Every shard is found before the first is read, since that may take minutes.
[[gnu::cold]] inline void read_shards(const ShardIndex& index, const std::filesystem::path& folder,
                                      StoredWeights& into) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : index) shards.insert(shard);
  Strings absent;
  for (const std::string& shard : shards) {
    if (!path_exists(folder / shard)) absent.push_back(shard);
  }
  if (!absent.empty()) fail({"its index lists shards that are missing: ", listed(absent)});

  ShardIndex unseen = index;
  for (const std::string& shard : shards) {
    with_context({"in the shard ", shard}, [&] {
      for (StoredTensor& tensor : read_tensor_file(open_regular_file(folder / shard), into)) {
        const auto place = index.find(tensor.name);
        if (place != index.end() && place->second != shard) continue;
        unseen.erase(tensor.name);
        into.tensors.push_back(std::move(tensor));
      }
    });
    check_limit(into.tensors.size(), max_tensors, "tensors");
  }
  if (!unseen.empty())
    fail({"its index puts ", unseen.begin()->first, " in ", unseen.begin()->second, ", which lacks it"});
}

[[gnu::cold]] inline Strings names_that_end_with(const std::filesystem::path& folder, std::string_view suffix) {
  Strings names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder.empty() ? "." : folder, ignored)) {
    std::string name = entry.path().filename().string();
    if (name.ends_with(suffix) && !name.starts_with('.')) names.push_back(std::move(name));
  }
  return names;
}

/// By its name, or because an index beside it lists it among others.
[[gnu::cold]] inline bool is_shard(const std::filesystem::path& file) {
  if (is_shard_name(file.filename().string())) return true;
  for (const std::string& name : names_that_end_with(file.parent_path(), "index.json")) {
    ShardIndex index;
    try {
      index = read_shard_index(open_regular_file(file.parent_path() / name).contents(max_json_bytes + 1));
    } catch (const Error&) {
      continue;  // The user did not ask for this file, and it may be any other program's.
    }
    std::size_t held = 0;
    for (const auto& [tensor, shard] : index) held += shard == file.filename().string() ? 1 : 0;
    if (held > 0 && held < index.size()) return true;
  }
  return false;
}

/// The names that transformers and peft give, in the order in which they look for them, or else the only candidate.
[[gnu::cold]] inline std::filesystem::path weights_in_folder(const std::filesystem::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    if (path_exists(folder / name)) return folder / name;
  }
  for (const char* suffix : {"index.json", ".safetensors", ".bin"}) {
    Strings names = names_that_end_with(folder, suffix);
    std::erase(names, "training_args.bin");  // transformers puts it beside the weights.
    for (const std::string& name : names) {
      if (is_shard_name(name)) fail({"it holds the shard ", name, ", but no index.json that lists all shards"});
    }
    if (names.size() > 1) fail({"it holds ", listed(names), "; give the path of one"});
    if (names.size() == 1) return folder / names[0];
  }
  fail({"it is a folder without a checkpoint, an index.json, or a .safetensors or .bin file; give a file's path"});
}

[[gnu::cold]] inline StoredWeights read_weight_files(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    const std::filesystem::path found = weights_in_folder(path);
    try {
      open_regular_file(found);
      return read_weight_files(found);
    } catch (const Error&) {
      fail({found.filename().string(), ": ", current_cause()});
    }
  }
  StoredWeights weights;
  const File file = open_regular_file(path);
  const std::string start = file.contents(512);
  const bool is_index = is_json_object(start) || (path.extension() == ".json" && !start.empty());
  if (is_index && !is_safetensors(start) && !is_torch_file(start)) {
    read_shards(read_shard_index(file.contents(max_json_bytes + 1)), path.parent_path(), weights);
  } else {
    weights.tensors = read_tensor_file(file, weights);
    weights.lone_shard = is_shard(path);
  }
  return weights;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
