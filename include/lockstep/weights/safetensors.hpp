// Finds the tensors in a safetensors file: the length of a JSON header, that header, then the data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/weights/json.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

inline constexpr std::string_view safetensors_metadata = "__metadata__";

inline bool is_safetensors(std::string_view start) { return start.size() > 8 && start[7] == '\0' && start[8] == '{'; }

inline std::vector<std::int64_t> safetensors_numbers(JsonReader& header) {
  std::vector<std::int64_t> numbers;
  header.array([&] {
    numbers.push_back(header.natural_number());
    check_intact(numbers.back() >= 0, "a tensor's size or offset is not a natural number");
    check_limit(numbers.size(), max_dimensions, "dimensions");
  });
  return numbers;
}

/// Gives `tensor` row-major strides, and `data`, which it must fill.
inline void lay_out(StoredTensor& tensor, std::string_view data) {
  std::int64_t count = 1;
  tensor.strides.resize(tensor.sizes.size());
  for (std::size_t i = tensor.sizes.size(); i-- > 0;) {
    tensor.strides[i] = count;
    check_intact(!__builtin_mul_overflow(count, tensor.sizes[i], &count), "a tensor's shape is too large");
  }
  tensor.locate(data, 0);
  if (tensor.bytes.size() != data.size())
    fail({"it is damaged: the shape of ", tensor.name, " does not fill its data"});
}

/// Reads one entry of the header into `tensor`, and returns its bytes, whether or not we know its type.
inline std::string_view read_safetensors_entry(JsonReader& header, std::string_view data, StoredTensor& tensor) {
  std::string type;
  std::vector<std::int64_t> range;
  bool has_shape = false;
  header.object([&](const std::string& field) {
    if (field == "dtype") {
      type = header.string();
    } else if (field == "shape") {
      tensor.sizes = safetensors_numbers(header);
      has_shape = true;
    } else if (field == "data_offsets") {
      range = safetensors_numbers(header);
    } else {
      header.skip();
    }
  });
  check_intact(has_shape && !type.empty(), "a tensor lacks its shape or type");
  check_intact(range.size() == 2 && range[0] <= range[1], "a tensor's offsets are not a range");
  const std::string_view bytes = Cursor(data, range[0]).take(range[1] - range[0]);
  tensor.element = find_type(&ElementType::safetensors, type);
  if (tensor.element != nullptr) lay_out(tensor, bytes);
  return bytes;
}

/// Lists the tensors in the order of their names, and then the names that the metadata maps to those.
inline std::vector<StoredTensor> with_aliases(const std::map<std::string, StoredTensor>& stored, JsonReader metadata) {
  std::vector<StoredTensor> all;
  all.reserve(stored.size());
  for (const auto& [name, tensor] : stored) all.push_back(tensor);
  metadata.object([&](const std::string& name) {
    if (metadata.peek() != '"') return metadata.skip();
    const auto tied = stored.find(metadata.string());
    if (tied == stored.end() || stored.contains(name)) return;
    check_limit(all.size() + 1, max_tensors, "tensors");
    all.push_back(tied->second);
    all.back().name = name;
    all.back().is_alias = true;
  });
  return all;
}

inline std::vector<StoredTensor> read_safetensors(std::string_view file) {
  Cursor in(file);
  const std::string_view json = in.take(in.number(8));
  const std::string_view data = in.rest();
  check_limit(json.size(), max_json_bytes, "bytes in a header");

  std::map<std::string, StoredTensor> found;
  std::map<std::size_t, std::size_t> lengths;  // By offset.
  JsonReader header(json, "it is damaged: its header is not a JSON object of tensors");
  JsonReader metadata("{}", "");
  header.object([&](const std::string& name) {
    if (name == safetensors_metadata && header.peek() == '{') metadata = header;
    if (name == safetensors_metadata) return header.skip();
    check_limit(name.size(), max_name_bytes, "bytes in a name");
    check_limit(found.size() + 1, max_tensors, "tensors");
    if (!found.emplace(name, StoredTensor{.name = name}).second) fail({"it is damaged: it has ", name, " twice"});
    const std::string_view bytes = read_safetensors_entry(header, data, found[name]);
    check_intact(bytes.empty() || lengths.emplace(bytes.data() - data.data(), bytes.size()).second,
                 "its tensors overlap or leave a gap");
  });
  header.end();

  std::size_t covered = 0;
  for (const auto& [offset, length] : lengths) {
    check_intact(offset == covered, "its tensors overlap or leave a gap");
    covered += length;
  }
  check_intact(covered == data.size(), "it goes on after its last tensor");
  return with_aliases(found, metadata);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
