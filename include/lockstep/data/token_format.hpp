// How a token file is laid out, as its header says.
#pragma once

#include <cstring>
#include <optional>
#include <string_view>
#include <vector>

#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct TokenLayout {
  std::int64_t offset = 0;  // Bytes before the first token.
  std::int64_t tokens = 0;
  std::int64_t width = 0;  // Bytes in a token.
  bool is_signed = false;
  bool big_endian = false;
  std::vector<std::int64_t> fortran_shape = {};  // Of an array that is stored by columns. It is read by rows.

  /// Where in the file a token lies.
  std::int64_t offset_of(std::int64_t token) const {
    if (fortran_shape.empty()) return offset + token * width;
    std::int64_t stored = 0;
    for (std::size_t dim = fortran_shape.size(); dim-- > 0; token /= fortran_shape[dim])
      stored = stored * fortran_shape[dim] + token % fortran_shape[dim];
    return offset + stored * width;
  }
};

/// The unsigned little-endian number with this index, among those of `width` bytes.
inline std::uint64_t token_at(std::string_view bytes, std::int64_t index, std::int64_t width) {
  std::uint64_t token = 0;
  std::memcpy(&token, bytes.data() + index * width, width);
  return token;
}

/// llm.c's files start with 256 int32: a date as the magic number, a version, and in token files the count of tokens.
inline std::optional<TokenLayout> llm_c_layout(std::string_view head) {
  const std::uint64_t magic = token_at(head, 0, 4), version = token_at(head, 1, 4);
  if (magic / 10000 != 2024 || version > 99) return std::nullopt;
  const bool gpt2 = magic == 20240520 && version == 1, llama3 = magic == 20240801 && version == 7;
  if (!gpt2 && !llama3)
    fail(
        {"it has llm.c's header with magic number ", magic, " and version ", version, ", which is not that of tokens"});
  return TokenLayout{.offset = 1024, .tokens = static_cast<std::int64_t>(token_at(head, 2, 4)), .width = gpt2 ? 2 : 4};
}

/// What follows a key in a .npy header, such as {'descr': '<u2', 'fortran_order': False, 'shape': (3, 4), }.
inline std::string_view npy_field(std::string_view header, std::string_view key) {
  const std::size_t colon = header.find(':', header.find(key));
  const std::size_t value = colon == std::string_view::npos ? colon : header.find_first_not_of(" '(", colon + 1);
  if (value == std::string_view::npos) fail({"its .npy header has no ", key});
  return header.substr(value);
}

/// NumPy's files start with six fixed bytes, a version in two, the header's length, and the header.
inline std::optional<TokenLayout> npy_layout(std::string_view head) {
  if (!head.starts_with("\x93NUMPY")) return std::nullopt;
  const std::uint64_t version = token_at(head, 6, 1);
  if (version < 1 || version > 3) fail({"it is a .npy file of version ", version, ", and not of 1 to 3"});
  const std::int64_t length_bytes = version == 1 ? 2 : 4;
  const auto length = static_cast<std::int64_t>(token_at(head.substr(8), 0, length_bytes));
  const std::string_view header = head.substr(8 + length_bytes, length);

  std::string_view rest = npy_field(header, "'descr'");
  const std::string_view type = take_until(rest, '\'');
  const bool integer = type.size() == 3 && (type[1] == 'i' || type[1] == 'u') &&
                       (type[2] == '1' || type[2] == '2' || type[2] == '4' || type[2] == '8');
  if (!integer) fail({"it holds NumPy's type '", type, "'; save the tokens as integers, as with astype(numpy.uint32)"});
  TokenLayout layout{.offset = 8 + length_bytes + length,
                     .tokens = 1,
                     .width = type[2] - '0',
                     .is_signed = type[1] == 'i',
                     .big_endian = type[0] == '>'};

  const bool by_columns = npy_field(header, "'fortran_order'").starts_with("True");
  rest = npy_field(header, "'shape'");
  for (std::string_view shape = take_until(rest, ')'); !shape.empty();) {
    const std::int64_t size = take_number(shape, ',');
    if (size < 0 || __builtin_mul_overflow(layout.tokens, size, &layout.tokens)) fail({"its .npy shape is damaged"});
    if (by_columns) layout.fortran_shape.push_back(size);
    if (shape.starts_with(' ')) shape.remove_prefix(1);
  }
  return layout;
}

/// Nothing for a file of bare tokens. `head` is the start of the file.
inline std::optional<TokenLayout> layout_in_header(std::string_view head) {
  if (head.size() < 12) return std::nullopt;
  for (const char* signature : {"PK\x03\x04", "\x1f\x8b\x08", "\x28\xb5\x2f\xfd"}) {
    if (head.starts_with(signature)) fail({"it is a zip, gzip or zstd archive; write the tokens with numpy.save"});
  }
  if (auto layout = npy_layout(head)) return layout;
  return llm_c_layout(head);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
