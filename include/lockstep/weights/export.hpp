// Writes a model's tensors to a file, which appears whole or not at all.
#pragma once

#include <filesystem>
#include <string>

#include "lockstep/support/escape.hpp"
#include "lockstep/support/tensors.hpp"
#include "lockstep/weights/safetensors.hpp"
#include "lockstep/weights/torch_writer.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// Orders the names of a tied tensor. transformers wants it under the input embedding's, and ties the output layer to
/// that. Of several embeddings it wants the outermost, such as T5's "shared".
inline std::pair<bool, std::ptrdiff_t> rank_of_tied_name(std::string_view name) {
  std::string_view layer = name.substr(0, name.rfind('.'));
  layer.remove_prefix(layer.rfind('.') + 1);
  bool is_output = false;
  for (const char* word : {"head", "lm_", "out", "proj", "decoder"})
    is_output = is_output || layer.find(word) != std::string_view::npos;
  return {is_output, std::count(name.begin(), name.end(), '.')};
}

/// The format has no ties. As in the safetensors package, whose `load_model` refuses a second copy, a tied tensor is
/// stored under one name, and the metadata maps the others to that.
[[gnu::cold]] inline void write_safetensors(const NamedTensors& model, File& file) {
  ska::flat_hash_map<const void*, std::string_view> stored_names;
  for (const auto& [name, tensor] : model) {
    std::string_view& best = stored_names.emplace(tensor.unsafeGetTensorImpl(), name).first->second;
    if (rank_of_tied_name(name) < rank_of_tied_name(best)) best = name;
  }

  std::string metadata = R"("format":"pt")";
  std::string entries;
  Tensors stored;
  std::size_t offset = 0;
  // With wider elements first, every tensor is aligned.
  for (std::int64_t width = 16; width > 0; width /= 2) {
    for (const auto& [name, tensor] : model) {
      if (tensor.element_size() != width) continue;
      const std::string_view type = find_type(tensor.scalar_type())->safetensors;
      if (type.empty() || name == safetensors_metadata)
        fail({"safetensors cannot hold ", name, ", ", shape_of(tensor)});
      const std::string_view stored_name = stored_names.at(tensor.unsafeGetTensorImpl());
      if (stored_name != name) {
        if (name != "format") metadata += text({",", json_string(name), ":", json_string(stored_name)});
        continue;
      }
      std::string sizes;  // Not through a stream, which groups digits as the program's locale does.
      for (const std::int64_t size : tensor.sizes()) sizes += text({sizes.empty() ? "" : ",", size});
      entries += text({",", json_string(name), R"(:{"dtype":")", type, R"(","shape":[)", sizes, R"(],"data_offsets":[)",
                       offset, ",", offset + tensor.nbytes(), "]}"});
      offset += tensor.nbytes();
      stored.push_back(tensor);
    }
  }
  std::string header = text({"{", json_string(safetensors_metadata), ":{", metadata, "}", entries, "}"});
  header.resize((header.size() + 7) / 8 * 8, ' ');
  check_limit(header.size(), max_json_bytes, "bytes in a header");
  const std::uint64_t length = header.size();
  file.write({reinterpret_cast<const char*>(&length), sizeof length});
  file.write(header);
  for (const at::Tensor& tensor : stored) file.write(bytes_of(on_host(tensor)));
}

/// Refuses whatever an import would.
[[gnu::cold]] inline void check_exportable(const NamedTensors& model) {
  check_limit(model.size(), max_tensors, "tensors");
  std::map<std::string, std::size_t> uses;
  for (const auto& [name, tensor] : model) {
    if (tensor.layout() != at::kStrided || find_type(tensor.scalar_type()) == nullptr)
      fail({name, " is not a dense tensor of a known type"});
    if (++uses[name] > 1) fail({"two tensors have the name ", name});
    check_limit(name.size(), max_name_bytes, "bytes in a name");
    check_limit(tensor.sizes().size(), max_dimensions, "dimensions");
  }
}

/// Where writing to `path` would write, whether or not that file exists yet.
[[gnu::cold]] inline std::filesystem::path follow_links(std::filesystem::path path) {
  std::error_code ignored;
  for (int links = 0; std::filesystem::is_symlink(path, ignored); ++links) {
    if (links == 40) fail({"it is a loop of symbolic links"});
    path = path.parent_path() / std::filesystem::read_symlink(path);
  }
  // A rename would put a file in the place of a device or a pipe.
  if (std::filesystem::exists(path, ignored) && !std::filesystem::is_regular_file(path, ignored))
    fail({"it is not a regular file"});
  return path;
}

[[gnu::cold]] inline void export_file(const NamedTensors& model, const std::string& path) {
  check_exportable(model);
  const std::filesystem::path target = follow_links(path);
  // Several ranks may export to one path, so each needs a draft of its own. Its name must not grow too long.
  const std::string draft =
      target.parent_path() / text({target.filename().string().substr(0, 200), ".draft-", hex(nonce())});
  try {
    File file(draft, O_WRONLY | O_CREAT | O_EXCL, permissions_of(target));
    if (path.ends_with(".safetensors")) {
      write_safetensors(model, file);
    } else {
      write_torch_file(model, file);
    }
    file.sync_and_close();
    publish(draft, target);
  } catch (const std::exception&) {
    ::unlink(draft.c_str());
    throw;
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
