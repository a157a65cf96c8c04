// From `main` to a World on every rank.
#pragma once

#include <ATen/Parallel.h>

#include <concepts>
#include <optional>
#include <type_traits>

#include "lockstep/comm/spawn.hpp"
#include "lockstep/comm/world.hpp"

namespace lockstep::inline LOCKSTEP_ABI {
namespace detail {

/// mpirun and srun leave every rank to think that it has the machine to itself.
[[gnu::cold]] inline void share_cores(const World& world) {
  if (world.local_size() == 1 || Environment().has("OMP_NUM_THREADS")) return;
  const int machine = static_cast<int>(std::thread::hardware_concurrency());
  at::set_num_threads(std::max(1, std::min(at::get_num_threads(), machine / world.local_size())));
}

[[gnu::cold]] inline int run_rank(World& world, c10::function_ref<int(World&)> body) {
  Job& job = job_of(world);
  try {
    share_cores(world);
    const int status = body(world);
    if (status != 0 && world.size() > 1) job.watch().report(text({"rank ", world.rank(), " returned status ", status}));
    job.leave();
    return status;
  } catch (...) {
    const std::string cause = current_cause();
    warn({world.size() > 1 ? text({"[rank ", world.rank(), "] "}) : "", cause});
    job.watch().report(text({"rank ", world.rank(), " failed: ", cause}));
    job.leave();
    return 1;
  }
}

[[gnu::cold]] inline int launch_ranks(int argc, char** argv, c10::function_ref<int(World&)> body, int default_ranks) {
  try {
    if (default_ranks < 1 || default_ranks > max_ranks)
      fail({"cannot launch ", default_ranks, " ranks; ask for 1 to ", max_ranks});
    const Environment environment;
    environment.preferences();  // Refuses bad values once, before there are several processes to do so.
    const auto placement = environment.placement(::getppid());
    const int ranks = placement ? 1 : environment.ranks_to_start(default_ranks);
    if (ranks > 1) return Spawner().run(argc, argv, ranks);
    World world = World::from_env();
    return run_rank(world, body);
  } catch (...) {
    warn({current_cause()});
    return 1;
  }
}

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

}  // namespace lockstep::inline LOCKSTEP_ABI
