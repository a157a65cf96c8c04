// Ending a job that a signal has stopped, once its state is saved.
#pragma once

#include <csignal>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// All ranks throw this at the same point, and `launch` then ends their processes. It is no std::exception, so that a
/// program's own handlers for errors let it pass.
struct Interrupted {
  int signal;

  int exit_status() const { return 128 + signal; }
};

/// Whether `launch` is there to catch an `Interrupted`.
inline bool launch_body_runs = false;

/// For a process that is ending already. A signal to a process group comes twice, since the launcher passes its own on,
/// and torchrun sends one more when the first rank has ended.
inline void ignore_stop_signals() {
  std::signal(SIGTERM, SIG_IGN);
  std::signal(SIGUSR1, SIG_IGN);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
