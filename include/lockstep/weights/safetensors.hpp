// Finds the tensors in a safetensors file: the length of a JSON header, that header, then the data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/weights/stored.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

inline bool is_safetensors(std::string_view start) { return start.size() > 8 && start[7] == '\0' && start[8] == '{'; }

// `Json` is nlohmann::json. As a template parameter it need not be defined in files that read no safetensors.
template <class Json>
Json safetensors_header(Cursor& in) {
  const std::string_view header = in.take(in.number(8));
  check_limit(header.size(), max_json_bytes, "bytes in a header");
  std::size_t containers = 0;
  for (const char c : header) containers += c == '{' || c == '[' ? 1 : 0;
  check_limit(containers, 4 * max_tensors, "JSON objects and arrays");
  Json parsed = Json::parse(header.begin(), header.end(), nullptr, /*allow_exceptions=*/false);
  check_intact(parsed.is_object(), "its header is not a JSON object");
  parsed.erase("__metadata__");
  check_limit(parsed.size(), max_tensors, "tensors");
  return parsed;
}

template <class Json>
std::vector<std::int64_t> safetensors_numbers(const Json& entry, const char* field) {
  const auto list = entry.find(field);
  check_intact(list != entry.end() && list->is_array(), "a tensor lacks its shape or offsets");
  check_limit(list->size(), max_dimensions, "dimensions");
  std::vector<std::int64_t> numbers;
  for (const Json& number : *list) {
    numbers.push_back(number.is_number_unsigned() ? static_cast<std::int64_t>(std::uint64_t{number}) : -1);
    check_intact(numbers.back() >= 0, "a tensor's size or offset is not a natural number");
  }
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

template <class Json>
std::vector<StoredTensor> read_safetensors(std::string_view file) {
  Cursor in(file);
  const Json header = safetensors_header<Json>(in);
  const std::string_view data = in.rest();

  std::vector<StoredTensor> found;
  std::multimap<std::size_t, std::size_t> lengths;  // By offset.
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    check_limit(entry.key().size(), max_name_bytes, "bytes in a name");
    const std::vector<std::int64_t> range = safetensors_numbers(*entry, "data_offsets");
    const auto type = entry->find("dtype");
    check_intact(range.size() == 2 && range[0] <= range[1], "a tensor's offsets are not a range");
    check_intact(type != entry->end() && type->is_string(), "a tensor lacks its type");
    const std::string_view bytes = Cursor(data, range[0]).take(range[1] - range[0]);
    if (!bytes.empty()) lengths.emplace(range[0], bytes.size());

    found.push_back({.name = entry.key(),
                     .element = find_type(&ElementType::safetensors, type->template get_ref<const std::string&>()),
                     .sizes = safetensors_numbers(*entry, "shape")});
    if (found.back().element != nullptr) lay_out(found.back(), bytes);
  }

  std::size_t covered = 0;
  for (const auto& [offset, length] : lengths) {
    check_intact(offset == covered, "its tensors overlap or leave a gap");
    covered += length;
  }
  check_intact(covered == data.size(), "it goes on after its last tensor");
  return found;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
