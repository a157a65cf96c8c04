// Checking the width that the user has given for a file of bare tokens. A wrong one would train on nonsense.
#pragma once

#include "lockstep/data/token_format.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::uint64_t largest_usual_vocabulary = 1U << 21U;

/// Whether the bytes are tokens of `width` whose upper halves are all but unused. Read at any smaller width, they would
/// give tokens with zeros between them.
inline bool upper_halves_are_empty(std::string_view bytes, std::int64_t width) {
  std::uint64_t lower = 0, upper = 0;
  std::int64_t evidence = 0;
  for (std::int64_t i = 0; i < std::ssize(bytes) / width; ++i) {
    lower = std::max(lower, token_at(bytes, 2 * i, width / 2));
    upper = std::max(upper, token_at(bytes, 2 * i + 1, width / 2));
    evidence += token_at(bytes, i, width) != 0 ? 1 : 0;
  }
  // Ids above 65,535 do reach into the upper half of 32 bits, but then they fill the lower one.
  return evidence >= 16 && upper < largest_usual_vocabulary >> 16U && 64 * upper < lower;
}

/// Whether most tokens but for the zeros are beyond the vocabulary, as they are if each is several narrower ones.
inline bool mostly_too_large(std::string_view bytes, std::int64_t width, std::uint64_t vocabulary) {
  std::int64_t excess = 0;
  for (std::int64_t i = 0; i < std::ssize(bytes) / width; ++i) {
    const std::uint64_t token = token_at(bytes, i, width);
    if (token != 0) excess += token >= vocabulary ? 1 : -1;
  }
  return excess > 0;
}

/// `bytes` are pieces from all over the file. A `vocabulary` of 0 is not known.
inline void check_token_width(std::string_view bytes, std::int64_t width, std::uint64_t vocabulary) {
  for (std::int64_t wider = 8; wider > width; wider /= 2) {
    if (!upper_halves_are_empty(bytes, wider)) continue;
    fail({"its tokens have ", 8 * wider, " bits, not ", 8 * width,
          ", to judge by the zeros between them; give .type = ",
          wider == 8 ? "torch::kInt64" : text({"torch::kUInt", 8 * wider}),
          ", or if the zeros are tokens, write the file with numpy.save"});
  }
  const std::uint64_t limit = vocabulary > 0 ? vocabulary : largest_usual_vocabulary;
  if (!mostly_too_large(bytes, width, limit)) return;
  std::int64_t narrower = width;
  while (narrower > 1 && mostly_too_large(bytes, narrower, limit)) narrower /= 2;
  fail({"most of its ", 8 * width, "-bit tokens are ", limit, " or more. ",
        narrower < width ? text({"They may have ", 8 * narrower, " bits, or be no integers; "}) : "",
        "check .type and .vocabulary"});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
