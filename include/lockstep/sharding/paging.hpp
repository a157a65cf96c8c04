// Constructing a model that does not fit in memory.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "lockstep/parameters/model.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

[[gnu::cold]] void construct_paged(c10::function_ref<Model()> construct);

}  // namespace detail

/// Returns `construct()`, a model whose large parameters lie in a temporary file, and are in memory only while
/// operators use them. A `FullySharded` trainer takes them from there. A pointer to a large tensor's memory dangles
/// once operators use others.
auto build_paged(const auto& construct) {
  std::optional<decltype(construct())> model;
  detail::construct_paged([&] { return detail::Model(model.emplace(construct())); });
  return std::move(*model);
}

}}  // namespace lockstep::LOCKSTEP_ABI
