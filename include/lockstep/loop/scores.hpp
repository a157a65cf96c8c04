// A result's scores, as the logs and the progress bar write them.
#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <string>

#include "lockstep/extend/loss.hpp"
#include "lockstep/support/escape.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// JSON has no NaN or infinity.
inline std::string json_number(double number) { return std::isfinite(number) ? text({number}) : "null"; }

inline std::string rounded(double number, int digits) {
  std::array<char, 32> buffer{};
  return {buffer.data(),
          std::to_chars(buffer.data(), buffer.data() + buffer.size(), number, std::chars_format::general, digits).ptr};
}

/// As in "loss 0.3121, accuracy 0.9".
inline std::string scores_in_words(const StepResult& result) {
  std::string words = result.loss.defined() ? "loss " + rounded(result.loss.item<double>(), 4) : "";
  for (const auto& [name, value] : result.metrics)
    words += text({words.empty() ? "" : ", ", printable(name), " ", rounded(value.item<double>(), 4)});
  return words;
}

/// Adds a value without replacing another: a name that is taken gains underscores.
inline void add_scalar(std::map<std::string, double>& scalars, std::string name, double value) {
  while (!scalars.emplace(name, value).second) name += '_';
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
