// Starts the ranks, or runs this process as one of them.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <cstdlib>
#include <thread>

#include "lockstep/comm/job.hpp"
#include "lockstep/launch/launch.hpp"
#include "lockstep/launch/one_job.hpp"
#include "lockstep/launch/spawn.hpp"
#include "lockstep/support/heap.hpp"
#include "lockstep/support/interrupted.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// mpirun and srun leave every rank to think that it has the machine to itself.
[[gnu::cold]] inline void share_cores(const Job& job) {
  if (job.size() == 1 || Environment().has("OMP_NUM_THREADS")) return;
  const int of_machine = static_cast<int>(std::thread::hardware_concurrency()) / job.local_size();
  const int share = std::min(static_cast<int>(job.cores()), of_machine);
  at::set_num_threads(std::max(1, std::min(at::get_num_threads(), share)));
}

/// The world ends before the exception goes on, since one that ends by unwinding counts as failed.
[[gnu::cold]] inline void end_in_order(World world) { job_of(world).leave(); }

[[gnu::cold]] inline int run_rank(World world, c10::function_ref<int(World&)> body) {
  Job& job = job_of(world);
  launch_body_runs = true;
  const auto body_ended = c10::make_scope_exit([] { launch_body_runs = false; });
  try {
    share_cores(job);
    if (job.preferences().tune_malloc && world.device().is_cpu()) keep_freed_memory();
    const int status = body(world);
    if (status != 0 && world.size() > 1)
      job.monitor().report_exit(text({"rank ", world.rank(), " returned status ", status}), status);
    job.leave();
    return status;
  } catch (const Interrupted& interrupted) {
    ignore_stop_signals();
    job.monitor().post_interrupted(interrupted.signal);
    end_in_order(std::move(world));
    throw;
  } catch (...) {
    const std::string cause = current_cause();
    warn({world.size() > 1 ? text({"[rank ", world.rank(), "] "}) : "", cause});
    job.monitor().report(text({"rank ", world.rank(), " failed: ", cause}));
    job.leave();
    return 1;
  }
}

LOCKSTEP_INLINE int launch_ranks(int argc, char** argv, c10::function_ref<int(World&)> body, int default_ranks) {
  try {
    if (default_ranks < 1 || default_ranks > max_ranks)
      fail({"cannot launch ", default_ranks, " ranks; ask for 1 to ", max_ranks});
    const Environment environment;
    environment.preferences();  // Refuses bad values once, before there are several processes to do so.
    const auto placement = environment.placement(::getppid());
    require_one_job(environment, placement);
    const int ranks = environment.ranks_to_start(default_ranks, placement);
    const int restarts = environment.restarts();
    const bool is_alone = !placement || (placement->size == 1 && placement->store_descriptor < 0);
    if (ranks > 1 || (restarts > 0 && is_alone)) return spawn_ranks(argc, argv, ranks, restarts);
    return run_rank(World::from_env(), body);
  } catch (const Interrupted& interrupted) {
    ignore_stop_signals();
    if (interrupted.signal == SIGINT) std::raise(SIGINT);  // A shell stops its script only if the program dies of it.
    std::exit(interrupted.exit_status());  // What follows `launch` in `main` would take the training for finished.
  } catch (...) {
    warn({current_cause()});
    return 1;
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
