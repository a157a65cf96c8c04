// What a collective is for.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Ranks whose labels differ get an error instead of a result.
struct Label {
  const char* what = "";    // Read during the submission only.
  std::int64_t step = -1;   // Counted from 1; negative outside a step.
  std::uint64_t facts = 0;  // A hash of all else that the ranks must agree on.
  /// The facts in words, asked for only after a mismatch. Whoever the function refers to owns it, in a shared_ptr made
  /// once. A Work may outlive that owner, and the error is then only less precise.
  std::weak_ptr<const std::function<Strings()>> explain = {};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
