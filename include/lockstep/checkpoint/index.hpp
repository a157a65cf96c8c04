// The index of a part, which names and shapes its records. docs/checkpoint-format.md has the layout.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/checkpoint/field_parser.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::size_t max_index_entries = 1'000'000;
inline constexpr std::int64_t max_dimensions = 64;

/// What one record of a part holds. Tensors are stored contiguously, so there are no strides to distrust.
struct IndexEntry {
  std::string name;
  std::string type;
  std::vector<std::int64_t> sizes;
  std::int64_t elements = 1;
};

[[gnu::cold]] inline std::string print_index(const std::vector<IndexEntry>& entries) {
  std::string out;
  for (const auto& [name, type, sizes, elements] : entries)
    out += text({type, " ", sizes.size(), " ", pack_numbers(sizes), name.size(), ":", name, "\n"});
  return out;
}

[[gnu::cold]] inline std::vector<IndexEntry> parse_index(std::string_view content) {
  constexpr std::int64_t most = std::int64_t{1} << 56;
  std::vector<IndexEntry> entries;
  for (FieldParser fields(content); !fields.empty();) {
    if (entries.size() == max_index_entries) fail({"it has more than ", max_index_entries, " values"});
    IndexEntry& entry = entries.emplace_back();
    entry.type = fields.word(' ');
    std::int64_t extent = 1;  // Without the zeros, since strides must not overflow either.
    for (std::int64_t left = fields.number(' ', 0, max_dimensions, "number of dimensions"); left > 0; --left) {
      entry.sizes.push_back(fields.number(' ', 0, most / extent, "size of a tensor"));
      extent *= std::max<std::int64_t>(entry.sizes.back(), 1);
      entry.elements *= entry.sizes.back();
    }
    entry.name = fields.counted();
  }
  return entries;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
