// Putting a disagreement between two ranks into words.
#pragma once

#include <algorithm>
#include <string>

#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Names the first line in which two ranks' facts differ; empty if there is none.
[[gnu::cold]] inline std::string first_difference(int rank_a, const Strings& a, int rank_b, const Strings& b) {
  const auto [line_a, line_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  if (line_a == a.end() && line_b == b.end()) return {};
  return text({"rank ", rank_a, " has ", line_a == a.end() ? "nothing more" : line_a->c_str(), ", but rank ", rank_b,
               " has ", line_b == b.end() ? "nothing more" : line_b->c_str()});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
