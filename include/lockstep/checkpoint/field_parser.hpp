// The fields of a checkpoint's manifest and indices.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::size_t max_metadata_bytes = std::size_t{64} << 20U;

/// Takes fields off the front of untrusted text.
class FieldParser {
 public:
  explicit FieldParser(std::string_view rest) : rest_(rest) {}
  bool empty() const { return rest_.empty(); }

  std::string_view word(char separator) {
    if (rest_.find(separator) == std::string_view::npos) fail({"it ends early"});
    return take_until(rest_, separator);
  }

  void expect(std::string_view key) {
    if (word(' ') != key) fail({"it lacks the field '", key, "'"});
  }

  std::int64_t number(char separator, std::int64_t least, std::int64_t most, const char* what) {
    const auto value = parse_number<std::int64_t>(word(separator));
    if (!value || *value < least || *value > most) fail({"its ", what, " is not a number from ", least, " to ", most});
    return *value;
  }

  std::int64_t field(const char* key, std::int64_t least, std::int64_t most) {
    expect(key);
    return number('\n', least, most, key);
  }

  std::string hex_digits(char separator) {
    const std::string_view digits = word(separator);
    if (!is_hex(digits)) fail({"it has a malformed checksum or name"});
    return std::string(digits);
  }

  /// Any bytes, after their length and before a newline.
  std::string counted() {
    const auto length = static_cast<std::size_t>(number(':', 0, max_metadata_bytes, "length of a name"));
    if (length >= rest_.size() || rest_[length] != '\n') fail({"it ends early"});
    std::string bytes(rest_.substr(0, length));
    rest_.remove_prefix(length + 1);
    return bytes;
  }

 private:
  std::string_view rest_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
