// The index.json of weights that Hugging Face has split over several files.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "lockstep/weights/json.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The file that holds each tensor, relative to the index's folder.
using ShardIndex = std::map<std::string, std::string>;

inline std::string_view without_byte_order_mark(std::string_view content) {
  return content.substr(content.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

inline bool is_json_object(std::string_view start) {
  start = without_byte_order_mark(start);
  return start.substr(std::min(start.find_first_not_of(" \t\r\n"), start.size())).starts_with('{');
}

inline ShardIndex read_shard_index(std::string_view content) {
  check_limit(content.size(), max_json_bytes, "bytes in an index");
  if (content.substr(0, 4).find('\0') != std::string_view::npos) fail({"it is not UTF-8 text; save it as that"});
  ShardIndex index;
  JsonReader json(without_byte_order_mark(content), "it is not a JSON index of shards");
  json.object([&](const std::string& field) {
    if (field != "weight_map") return json.skip();
    json.object([&](const std::string& name) {
      const std::string file = json.string();
      const bool outside = file.starts_with('/') || ("/" + file).find("/../") != std::string::npos;
      if (file.empty() || outside || file.find('\0') != std::string::npos)
        fail({"it puts ", name, " in \"", file, "\", which is not a file in its folder"});
      if (index.emplace(name, file).first->second != file) fail({"it puts ", name, " in two files"});
      check_limit(index.size(), max_tensors, "tensors");
    });
  });
  json.end();
  if (index.empty()) fail({"it is JSON, but has no weight_map that lists tensors"});
  return index;
}

/// As in "model-00001-of-00002.safetensors", and not "fold-2-of-5.pt".
inline bool is_shard_name(std::string_view name) {
  constexpr std::size_t digits = 5;
  const std::size_t of = name.rfind("-of-");
  if (of == std::string_view::npos || of < digits || !parse_number<std::uint32_t>(name.substr(of - digits, digits)))
    return false;
  name.remove_prefix(of + 4);
  return parse_number<std::int64_t>(name.substr(0, name.find_first_not_of("0123456789"))) > 1;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
