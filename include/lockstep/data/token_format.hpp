// Telling from its first bytes how a token file is laid out, or that it is something else.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <string_view>

#include "lockstep/data/token_file.hpp"
#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct TokenLayout {
  std::int64_t offset = 0;  // Bytes before the first token.
  std::int64_t width = 2;   // Bytes in a token.
};

/// The unsigned little-endian number with this index, among those of `width` bytes.
inline std::uint64_t token_at(std::string_view bytes, std::int64_t index, std::int64_t width) {
  std::uint64_t token = 0;
  std::memcpy(&token, bytes.data() + index * width, width);
  return token;
}

/// llm.c's files start with 256 int32: a date as the magic number, a version, and in token files the count of tokens.
inline std::optional<TokenLayout> llm_c_layout(std::string_view head, std::int64_t bytes) {
  if (head.size() < 12) return std::nullopt;
  const std::uint64_t magic = token_at(head, 0, 4), version = token_at(head, 1, 4);
  if (magic / 10000 != 2024 || version > 99) return std::nullopt;
  const bool gpt2 = magic == 20240520 && version == 1, llama3 = magic == 20240801 && version == 7;
  if (!gpt2 && !llama3)
    fail(
        {"it has llm.c's header with magic number ", magic, " and version ", version, ", which is not that of tokens"});
  const TokenLayout layout{.offset = 1024, .width = gpt2 ? 2 : 4};
  const auto tokens = static_cast<std::int64_t>(token_at(head, 2, 4));
  const std::int64_t wanted = layout.offset + tokens * layout.width;
  if (bytes != wanted) fail({"its header promises ", tokens, " tokens, or ", wanted, " bytes, but it has ", bytes});
  return layout;
}

inline void refuse_other_formats(std::string_view head) {
  constexpr std::array<std::array<std::string_view, 2>, 9> signatures{
      {{"\x93NUMPY", "a NumPy .npy file"},
       {"PK\x03\x04", "a zip archive, as torch.save writes"},
       {"\x1f\x8b\x08", "compressed with gzip"},
       {"\x28\xb5\x2f\xfd", "compressed with zstd"},
       {"\x80\x02\x8a\x0a\x6c\xfc", "a file of torch.save"},
       {"\x80\x04\x95", "a Python pickle"},
       {"PAR1", "a Parquet file"},
       {"ARROW1", "an Arrow file"},
       {"MMIDIDX", "a Megatron index"}}};
  for (const auto& [signature, what] : signatures) {
    if (head.starts_with(signature)) fail({"it is ", what, "; write the bare tokens, as NumPy's tofile() does"});
  }
  if (head.size() > 10 && head.substr(4, 6) == std::string_view("\0\0\0\0{\"", 6))
    fail({"it is a safetensors file; write the bare tokens, as NumPy's tofile() does"});
}

/// Whether these are tokens that were written as floats: whole numbers in a vocabulary's range, and of several values.
template <class Float>
bool looks_like_floats(std::string_view head) {
  const std::size_t count = head.size() / sizeof(Float);
  Float first = 0;
  bool several = false;
  for (std::size_t i = 0; i < count; ++i) {
    Float value = 0;
    std::memcpy(&value, head.data() + i * sizeof value, sizeof value);
    if (!(value >= 0 && value < 0x1p21 && value == std::floor(value))) return false;
    if (i == 0) first = value;
    several = several || value != first;
  }
  return count >= 16 && several;
}

/// Any tokenizer's output has bytes that text lacks: small tokens have zeros, and large ones every value.
inline bool looks_like_text(std::string_view head) {
  const auto is_control = [](unsigned char byte) { return byte < 0x20 && (byte < '\t' || byte > '\r'); };
  if (head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff")) return true;  // UTF-16.
  const bool ascii = std::all_of(head.begin(), head.end(), [](unsigned char byte) { return byte < 0x80; });
  return head.size() >= (ascii ? 16U : 256U) && std::none_of(head.begin(), head.end(), is_control);
}

/// A bare file does not say how wide its tokens are, and with the wrong width it would train on nonsense.
inline void refuse_wrong_width(std::string_view head, std::int64_t width, const TokenFileOptions& options) {
  std::array<std::uint64_t, 2> largest{};  // At even and at odd positions.
  const std::int64_t tokens = std::ssize(head) / width;
  for (std::int64_t i = 0; i < tokens; ++i) largest[i % 2] = std::max(largest[i % 2], token_at(head, i, width));
  const bool odd_ones_are_high_halves = largest[1] == 0 ? largest[0] > 1 : largest[1] < 4 && largest[0] > 255;
  if (!options.type && tokens >= 64 && odd_ones_are_high_halves) {
    fail(
        {"every second 16-bit token is zero or nearly so, as if the tokens were wider; "
         "give their type, such as .type = torch::kUInt32"});
  }
  const std::uint64_t most = std::max(largest[0], largest[1]);
  if (options.vocabulary == 0 && most >= 1U << 21U) {
    fail({"as ", 8 * width, "-bit tokens it holds ", most,
          ", as if the tokens were narrower; give their type, or the vocabulary if it is that large"});
  }
}

/// `head` is the start of a file of `bytes` bytes.
inline TokenLayout token_layout(std::string_view head, std::int64_t bytes, const TokenFileOptions& options) {
  const at::ScalarType type = options.type.value_or(at::kUInt16);
  const auto width = static_cast<std::int64_t>(c10::elementSize(type));
  if (!c10::isIntegralType(type, /*includeBool=*/false)) fail({"tokens are integers, not ", c10::toString(type)});
  if (const auto layout = llm_c_layout(head, bytes)) {
    if (options.type && layout->width != width)
      fail({"its header says that tokens have ", 8 * layout->width, " bits, not ", 8 * width});
    return *layout;
  }
  refuse_other_formats(head);
  if (width > 1 && looks_like_text(head))
    fail({"it is text; tokenize it first, or read its bytes as tokens with .type = torch::kUInt8"});
  if (const bool wide = looks_like_floats<double>(head); wide || looks_like_floats<float>(head))
    fail({"it holds ", wide ? 64 : 32, "-bit floats; write the tokens as integers, as with astype(numpy.uint16)"});
  if (bytes % width != 0) fail({"its ", bytes, " bytes are not a whole number of ", 8 * width, "-bit tokens"});
  refuse_wrong_width(head, width, options);
  return {.width = width};
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
