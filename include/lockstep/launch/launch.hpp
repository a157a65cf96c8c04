// From `main` to a World on every rank.
#pragma once

#include <concepts>
#include <type_traits>

#include "lockstep/comm/world.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

[[gnu::cold]] int launch_ranks(int argc, char** argv, c10::function_ref<int(World&)> body, int default_ranks);

}  // namespace detail

/// Runs `body(world)` on every rank, and returns the status for `main` to return. `body` may return a status of its
/// own.
///
/// Under torchrun, mpirun or srun this joins their job. Otherwise it starts LOCKSTEP_RANKS copies of the program, or
/// `default_ranks`, so code before it runs in every process. Call it once.
template <std::invocable<World&> Body>
int launch(int argc, char** argv, Body&& body, int default_ranks = 1) {
  const auto with_status = [&](World& world) -> int {
    using Result = std::invoke_result_t<Body&, World&>;
    static_assert(std::is_void_v<Result> || std::same_as<Result, int>,
                  "lockstep: the body of launch returns an exit status. Return an int, or nothing.");
    if constexpr (std::same_as<Result, int>) {
      return body(world);
    } else {
      body(world);
      return 0;
    }
  };
  return detail::launch_ranks(argc, argv, with_status, default_ranks);
}

}}  // namespace lockstep::LOCKSTEP_ABI
