// A plan in words.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "lockstep/plan/plan.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One line for an entry: op, scope, when, meaning.
[[gnu::cold]] inline std::string describe(const Op& op) {
  constexpr std::array scopes{"rank", "shards", "sharing", "peers", "world"};
  constexpr std::array whens{"always", "unless skipped", "local step", "round end", "once equal"};
  std::string out = "  ";
  const auto column = [&](std::string_view words, std::size_t width) {
    out.append(words).append(words.size() < width ? width - words.size() : 1, ' ');
  };
  column(op.op, 17);
  column(scopes[static_cast<std::size_t>(op.scope)], 9);
  column(op.stage == Stage::attach ? "at the start" : whens[static_cast<std::size_t>(op.when)], 16);
  return out.append(op.meaning).append("\n");
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
