// As much JSON as safetensors headers and shard indices need. It builds no tree: the caller says what it expects next.
#pragma once

#include <c10/util/FunctionRef.h>

#include <string>
#include <string_view>

#include "lockstep/support/text.hpp"
#include "lockstep/weights/stored.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

class JsonReader {
 public:
  /// `complaint` starts the message for text that is not JSON.
  JsonReader(std::string_view json, const char* complaint) : all_(json), rest_(json), complaint_(complaint) {}

  /// The first character of the next value.
  char peek() {
    skip_spaces();
    if (rest_.empty()) refuse("a value");
    return rest_[0];
  }

  /// Calls `member` with each key. It must read or skip the value.
  void object(c10::function_ref<void(const std::string&)> member) {
    sequence('{', '}', [&] {
      const std::string key = string();
      expect(':');
      member(key);
    });
  }

  void array(c10::function_ref<void()> item) { sequence('[', ']', item); }

  std::string string() {
    expect('"');
    std::string out;
    while (!rest_.empty() && rest_[0] != '"' && static_cast<unsigned char>(rest_[0]) >= ' ') {
      const char next = take(1)[0];
      if (next == '\\') {
        append_escaped(out);
      } else {
        out += next;
      }
    }
    if (!rest_.starts_with('"')) refuse("the end of a string");
    take(1);
    return out;
  }

  /// Reads any value, and returns -1 unless it is a natural number.
  std::int64_t natural_number() {
    if (peek() >= '0' && peek() <= '9') return parse_number<std::int64_t>(word()).value_or(-1);
    skip();
    return -1;
  }

  void skip() {
    if (peek() == '{') return object([&](const std::string&) { skip(); });
    if (peek() == '[') return array([&] { skip(); });
    if (peek() == '"') {
      string();
    } else {
      word();
    }
  }

  void end() {
    skip_spaces();
    if (!rest_.empty()) refuse("the end of the text");
  }

 private:
  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  std::string_view take(std::size_t count) {
    if (count > rest_.size()) refuse("more text");
    rest_.remove_prefix(count);
    return all_.substr(all_.size() - rest_.size() - count, count);
  }

  bool accept(char wanted) {
    skip_spaces();
    return rest_.starts_with(wanted) && !take(1).empty();
  }

  void expect(char wanted) {
    if (!accept(wanted)) refuse(std::string{'\'', wanted, '\''});
  }

  void sequence(char open, char close, c10::function_ref<void()> element) {
    expect(open);
    check_limit(++depth_, max_nesting, "levels of nesting");
    for (bool first = true; !accept(close); first = false) {
      if (!first && !accept(',')) refuse(text({"',' or '", std::string{close}, "'"}));
      element();
    }
    --depth_;
  }

  /// A number, true, false or null, or what Python's json module writes for a number that is not finite.
  std::string_view word() {
    const std::string_view found = rest_.substr(0, rest_.find_first_of(",]} \t\r\n"));
    const bool number = !found.empty() && found.find_first_not_of("0123456789+-.eE") == std::string_view::npos;
    bool known = number;
    for (const char* each : {"true", "false", "null", "NaN", "Infinity", "-Infinity"}) known = known || found == each;
    if (!known) refuse("a value");
    return take(found.size());
  }

  void append_escaped(std::string& out) {
    constexpr std::string_view letters = "\"\\/bfnrt", meanings = "\"\\/\b\f\n\r\t";
    const char letter = take(1)[0];
    if (letter != 'u') {
      if (letters.find(letter) == std::string_view::npos) refuse("a known escape");
      out += meanings[letters.find(letter)];
      return;
    }
    std::uint32_t code = utf16_unit();
    if (code >> 10U == 0xd800U >> 10U && take(2) == "\\u") {
      const std::uint32_t low = utf16_unit();
      if (low >> 10U == 0xdc00U >> 10U) code = 0x10000U + ((code & 0x3ffU) << 10U) + (low & 0x3ffU);
    }
    if (code >= 0xd800U && code < 0xe000U) refuse("a whole surrogate pair");
    // UTF-8: a first byte that says how many follow, and then six bits in each.
    constexpr std::uint32_t first_bytes[] = {0x00, 0xc0, 0xe0, 0xf0};
    std::uint32_t following = 0;
    for (const std::uint32_t bound : {0x80U, 0x800U, 0x10000U}) following += code >= bound ? 1 : 0;
    out += static_cast<char>(first_bytes[following] | code >> (6 * following));
    while (following-- > 0) out += static_cast<char>(0x80U | (code >> (6 * following) & 0x3fU));
  }

  std::uint32_t utf16_unit() {
    const char* const digits = take(4).data();
    std::uint32_t unit = 0;
    if (std::from_chars(digits, digits + 4, unit, 16).ptr != digits + 4) refuse("four hexadecimal digits");
    return unit;
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    const std::string_view before = all_.substr(0, all_.size() - rest_.size());
    fail({complaint_, ": expected ", expected, " in line ", std::count(before.begin(), before.end(), '\n') + 1,
          ", at byte ", before.size()});
  }

  std::string_view all_, rest_;
  const char* complaint_;
  std::size_t depth_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
