// Buffers that belong to their rank, such as caches.
#pragma once

#include <string>
#include <vector>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// These buffers, or those under these modules, are never copied, compared or averaged, and are saved by rank.
struct LocalBuffers {
  std::vector<std::string> names = {};

  static constexpr Declaration declaration{
      .name = "LocalBuffers", .needs_settings = true, .hooks = {.configure = true}};

  void fields(Fields& field) const {
    for (const std::string& name : names) field("name", name).fixed();
  }
  void configure(StepSettings& settings) const { settings.local_buffers = names; }
};

}}  // namespace lockstep::LOCKSTEP_ABI
