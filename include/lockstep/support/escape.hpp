// Names, in a form that is safe in JSON or on a terminal.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// How many bytes the well-formed UTF-8 character at the start of `rest` has, or 0.
inline std::size_t utf8_length(std::string_view rest) {
  const auto byte = [&](std::size_t i) { return i < rest.size() ? static_cast<unsigned char>(rest[i]) : 0U; };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = lead < 0xe0 ? 2 : (lead < 0xf0 ? 3 : 4);
  // These would be overlong, surrogates, or past the last code point.
  if ((lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xed && byte(1) > 0x9f)) return 0;
  if ((lead == 0xf0 && byte(1) < 0x90) || (lead == 0xf4 && byte(1) > 0x8f)) return 0;
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return 0;
  }
  return length;
}

/// The code point of one well-formed character.
inline unsigned code_point(std::string_view character) {
  unsigned point = static_cast<unsigned char>(character[0]);
  if (character.size() > 1) point &= 0x7fU >> character.size();
  for (const char byte : character.substr(1)) point = point << 6U | (static_cast<unsigned char>(byte) & 0x3fU);
  return point;
}

/// Writes as \uXXXX whatever steers a terminal or ends a line, and for JSON quotes and backslashes too. A byte that is
/// not UTF-8 becomes \xXX, or in JSON, which has no such form, the replacement character.
inline std::string escape_name(std::string_view rest, bool json) {
  std::string out;
  while (!rest.empty()) {
    const std::size_t length = utf8_length(rest);
    const std::string_view character = rest.substr(0, std::max<std::size_t>(length, 1));
    const unsigned point = code_point(character);
    const bool control = point < 0x20 || (point >= 0x7f && point < 0xa0) || point == 0x2028 || point == 0x2029;
    if (length == 0) {
      out += json ? "\\ufffd" : "\\x" + hex(point).substr(14);
    } else if (control || (json && (point == '"' || point == '\\'))) {
      out += "\\u" + hex(point).substr(12);
    } else {
      out += character;
    }
    rest.remove_prefix(character.size());
  }
  return out;
}

inline std::string printable(std::string_view name) { return escape_name(name, /*json=*/false); }

inline std::string json_string(std::string_view name) { return '"' + escape_name(name, /*json=*/true) + '"'; }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
