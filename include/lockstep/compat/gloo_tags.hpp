// Choosing which operations of Gloo pair up.
#pragma once

#include "lockstep/config.hpp"

#if LOCKSTEP_WITH_GLOO
#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Gloo pairs operations by a protected counter, and so would add up whatever two ranks send. With a hash of the label
/// in that counter, different operations never pair, at no cost in messages.
struct GlooTags : c10d::ProcessGroupGloo {
  /// `backend` must be a ProcessGroupGloo.
  static void set_next(c10d::Backend& backend, std::uint32_t tag) {
    static_cast<c10d::ProcessGroupGloo&>(backend).*(&GlooTags::collectiveCounter_) = tag;
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif
