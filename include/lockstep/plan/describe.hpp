// A plan in words.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "lockstep/plan/plan.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct OpText {
  std::string_view name;
  std::string_view meaning;
};

/// In the order of `Op`.
inline constexpr std::array<OpText, op_count> op_texts{{
    {"set_rate", "set this step's learning rates"},
    {"keep_buffers", "copy the buffers, in case of a skip"},
    {"anchor", "remember the weights that the round starts from"},
    {"probe", "first sweep: forward and backward on each batch"},
    {"perturb", "move the weights uphill"},
    {"sweep", "forward and backward on each batch; reduce with the last"},
    {"sweep_each", "forward and backward on each batch; reduce with each"},
    {"restore", "put the weights back"},
    {"normalise", "divide the gradient by the sum of the counts"},
    {"measure", "take the gradient's norm"},
    {"adapt_scale", "skip on overflow, and adapt the loss scale"},
    {"skip_non_finite", "skip on NaN or inf"},
    {"clip", "clip the gradient"},
    {"before_update", "call the hooks"},
    {"vote", "skip if any rank vetoes"},
    {"update", "step the optimizer"},
    {"hand_out", "exchange the updated shares"},
    {"average", "average the weights"},
    {"outer_step", "take a Nesterov step along the averaged change"},
    {"tick", "advance the clock"},
    {"next_rate", "set the next step's learning rates"},
    {"after_step", "call the hooks"},
}};

/// One line for each entry: op, scope, when, meaning.
[[gnu::cold]] inline std::string describe(const Plan& plan) {
  constexpr std::array<std::string_view, 4> scopes{"rank", "group", "sharing", "world"};
  constexpr std::array<std::string_view, 5> whens{"always", "in warm-up", "after warm-up", "unless skipped",
                                                  "round end"};
  std::string out;
  const auto column = [&](std::string_view words, std::size_t width) {
    out.append(words).append(width - words.size(), ' ');
  };
  for (const Entry& entry : plan) {
    const OpText& op = op_texts[static_cast<std::size_t>(entry.op)];
    column("", 2);
    column(op.name, 17);
    column(scopes[static_cast<std::size_t>(entry.scope)], 9);
    column(whens[static_cast<std::size_t>(entry.when)], 16);
    out.append(op.meaning).append("\n");
  }
  return out;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
