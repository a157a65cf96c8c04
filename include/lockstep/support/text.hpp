// Reading and writing the little text that ranks and files exchange.
#pragma once

#include <sys/random.h>

#include <charconv>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <c10/util/ArrayRef.h>
#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using Strings = std::vector<std::string>;

/// The number that all of `digits` spells, if any.
template <class Number>
std::optional<Number> parse_number(std::string_view digits) {
  Number number{};
  const char* const first = digits.data();
  const char* const last = first + digits.size();
  const auto [end, error] = std::from_chars(first, last, number);
  return error == std::errc{} && end == last ? std::optional(number) : std::nullopt;
}

/// Removes and returns what stands before the first `separator`, or everything.
inline std::string_view take_until(std::string_view& rest, char separator) {
  const std::string_view head = rest.substr(0, rest.find(separator));
  rest.remove_prefix(head.size() == rest.size() ? head.size() : head.size() + 1);
  return head;
}

/// Removes a field of our own making, and reads it as a number.
inline std::int64_t take_number(std::string_view& rest, char separator = ' ') {
  return parse_number<std::int64_t>(take_until(rest, separator)).value_or(-1);
}

/// Each with a space after it, so that `unpack_numbers` gives them back.
[[gnu::cold]] inline std::string pack_numbers(c10::ArrayRef<std::int64_t> numbers) {
  std::string packed;
  for (const std::int64_t number : numbers) packed += text({number, " "});
  return packed;
}

[[gnu::cold]] inline std::vector<std::int64_t> unpack_numbers(std::string_view packed) {
  std::vector<std::int64_t> numbers;
  while (!packed.empty()) numbers.push_back(take_number(packed));
  return numbers;
}

/// Joins strings of any content so that `unpack_strings` gives them back.
[[gnu::cold]] inline std::string pack_strings(const Strings& lines) {
  std::string packed;
  for (const std::string& line : lines) packed += text({line.size(), ":", line});
  return packed;
}

[[gnu::cold]] inline Strings unpack_strings(std::string_view packed) {
  Strings lines;
  while (!packed.empty()) {
    const auto length = static_cast<std::size_t>(take_number(packed, ':'));
    lines.emplace_back(packed.substr(0, length));
    packed.remove_prefix(lines.back().size());
  }
  return lines;
}

/// The first names, between commas.
[[gnu::cold]] inline std::string listed(const Strings& names) {
  constexpr std::size_t shown = 20;
  std::string out;
  for (std::size_t i = 0; i < names.size() && i < shown; ++i) out += text({i == 0 ? "" : ", ", names[i]});
  return names.size() > shown ? text({out, " and ", names.size() - shown, " more"}) : out;
}

/// As in "[8, 6]".
[[gnu::cold]] inline std::string bracketed(c10::ArrayRef<std::int64_t> numbers) {
  std::string list = "[";
  for (std::size_t i = 0; i < numbers.size(); ++i) list += text({i > 0 ? ", " : "", numbers[i]});
  return list + "]";
}

[[gnu::cold]] inline std::string hex(std::uint64_t number) {
  std::string digits(16, '0');
  for (std::size_t i = 16; i-- > 0; number >>= 4U) digits[i] = "0123456789abcdef"[number & 15U];
  return digits;
}

/// Whether `hex` could have given it.
inline bool is_hex(std::string_view digits) {
  return digits.size() == 16 && digits.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// A number that no other call, in any process, returns. It leaves Torch's generators alone.
[[gnu::cold]] inline std::uint64_t nonce() {
  std::uint64_t number = 0;
  if (::getentropy(&number, sizeof number) != 0) fail({"the system gives no random numbers"});
  return number;
}

/// One write, so that the lines of several ranks do not mix.
[[gnu::cold]] inline void warn(std::initializer_list<Piece> pieces) {
  std::fputs(text({"lockstep: ", text(pieces), "\n"}).c_str(), stderr);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
