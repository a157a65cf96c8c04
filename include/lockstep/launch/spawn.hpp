// Starting copies of this program as ranks, and seeing them to their end.
#pragma once

#include <c10/util/ScopeExit.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <bitset>
#include <csignal>
#include <cstring>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <tuple>
#include <vector>

#include "lockstep/launch/rendezvous.hpp"
#include "lockstep/support/cores.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/interrupted.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using SignalSet = std::bitset<NSIG>;

/// While it lives, collects the signals that are meant for the ranks.
class Signals : Immovable {
 public:
  Signals() {
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO | SA_NOCLDSTOP;
    action.sa_sigaction = [](int number, siginfo_t* info, void*) {
      // A terminal sends its signals to the ranks as well. SIGCHLD only has to end our sleep.
      const bool from_terminal = number == SIGINT && info->si_code == SI_KERNEL;
      if (number != SIGCHLD && !from_terminal) pending_.fetch_or(1U << static_cast<unsigned>(number));
    };
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      ::sigaction(numbers[i], &action, &previous_[i]);
      // What nohup ignores stays ignored.
      if (previous_[i].sa_handler == SIG_IGN && numbers[i] == SIGHUP) ::sigaction(numbers[i], &previous_[i], nullptr);
    }
  }
  ~Signals() {
    for (std::size_t i = 0; i < numbers.size(); ++i) ::sigaction(numbers[i], &previous_[i], nullptr);
  }

  /// Those since the last call.
  static SignalSet take() { return pending_.exchange(0); }

  static constexpr std::array numbers{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGCHLD};

 private:
  static inline std::atomic<unsigned> pending_{0};
  std::array<struct sigaction, numbers.size()> previous_{};
};

/// Where `main` began. The ranks begin there too, since they repeat any change of folder that comes before `launch`.
inline const char* const starting_folder = ::getcwd(nullptr, 0);

/// One start of the job. `Signals` must live meanwhile.
class Spawner {
 public:
  /// Returns the job's exit status: that of the first rank to fail, or 0. Throws `Interrupted` if a signal ended it.
  [[gnu::cold]] int run(int argc, char** argv, int ranks) {
    std::fflush(nullptr);
    try {
      for (int rank = 0; rank < ranks; ++rank) children_.push_back(start(argc, argv, rank, ranks));
    } catch (const Error&) {
      warn({current_cause()});
      note_failure(1);
    }
    while (reap() > 0) {
      const SignalSet fresh = Signals::take();
      received_ |= fresh;
      for (const int number : Signals::numbers) {
        if (fresh[number]) send(number);
      }
      // Whoever sends SIGTERM also decides how long the ranks may take to save.
      if (status_ != 0 && !received_[SIGTERM]) end_survivors();
      const timespec nap{.tv_sec = 0, .tv_nsec = 50'000'000};
      ::nanosleep(&nap, nullptr);
    }
    received_ |= Signals::take();
    if (status_ == 0 && interrupted_by_ != 0) throw Interrupted{interrupted_by_};
    if (killed_by_ == SIGINT || received_[killed_by_]) throw Interrupted{killed_by_};
    return status_;
  }

  /// Whether it failed because a rank was killed or hung, while nobody had asked it to stop.
  bool has_lost_a_rank() const {
    const bool asked_to_stop = received_[SIGINT] || received_[SIGTERM] || received_[SIGHUP] || interrupted_by_ != 0;
    return status_ != 0 && is_rank_lost_ && !asked_to_stop;
  }

 private:
  /// After a failure the others get time to fail by themselves, with a message, and then to clean up.
  void end_survivors() {
    if (awaits_rescue() && for_rescue_.seconds() < timeout_) since_failure_ = {};
    if (since_failure_.seconds() > 5 && !std::exchange(terminated_, true)) send(SIGTERM);
    if (since_failure_.seconds() > 7) send(SIGKILL);
  }

  /// A rank in a long pass has yet to hear of the failure. One that is still silent after another's rescue hangs.
  [[gnu::cold]] bool awaits_rescue() const {
    Monitor monitor = monitor_of_job();
    bool ready = false, over = false;
    for (std::int64_t rank = 0; rank < std::ssize(children_); ++rank) {
      const RescueStage stage = monitor.rescue_of(rank);
      if (stage == RescueStage::running && children_[rank] != 0) return true;
      ready = ready || (stage == RescueStage::ready && children_[rank] != 0);
      over = over || stage == RescueStage::over;
    }
    return ready && !over;
  }

  [[gnu::cold]] Monitor monitor_of_job() const {
    const auto prefix = Monitor(store_, 0, 1, 1).read(Rendezvous::prefix_key);
    return {c10::make_intrusive<c10d::PrefixStore>(prefix.value_or(""), store_), 0, 1, 1};
  }

  /// Ranks are executed afresh, since a bare fork is unsafe once OpenMP, autograd or CUDA has started a thread.
  [[gnu::cold]] pid_t start(int argc, char** argv, int rank, int ranks) const {
    const pid_t launcher = ::getpid();
    const std::string job = text({"LOCKSTEP_JOB=", launcher, " ", store_->descriptor(), " ", rank, " ", ranks});
    const std::string threads = text({"OMP_NUM_THREADS=", std::max(1, cpu_limits().usable_cores() / ranks)});
    std::vector<const char*> variables{job.c_str()};
    for (char** variable = environ; *variable; ++variable) {
      if (!std::string_view(*variable).starts_with("LOCKSTEP_JOB=")) variables.push_back(*variable);
    }
    if (!Environment().has("OMP_NUM_THREADS")) variables.insert(variables.begin(), threads.c_str());
    variables.push_back(nullptr);

    std::vector<char*> arguments(argv, argv + argc);
    arguments.push_back(nullptr);
    // Under its real path, a rank has the program's name in `top`.
    std::array<char, 4096> path{};
    const bool named =
        ::readlink("/proc/self/exe", path.data(), path.size() - 1) > 0 && ::access(path.data(), X_OK) == 0;

    const pid_t child = ::fork();
    if (child < 0) fail({"cannot start rank ", rank, ": ", last_system_error()});
    if (child > 0) return child;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (starting_folder) std::ignore = ::chdir(starting_folder);
    if (::getppid() == launcher) {
      ::execve(named ? path.data() : "/proc/self/exe", arguments.data(), const_cast<char* const*>(variables.data()));
    }
    ::_exit(127);
  }

  /// Returns how many ranks still run.
  [[gnu::cold]] int reap() {
    int running = 0;
    for (std::size_t rank = 0; rank < children_.size(); ++rank) {
      int status = 0;
      if (children_[rank] == 0) continue;
      if (::waitpid(children_[rank], &status, WNOHANG) == 0) {
        ++running;
        continue;
      }
      children_[rank] = 0;
      ended(static_cast<std::int64_t>(rank), status);
    }
    return running;
  }

  [[gnu::cold]] void ended(std::int64_t rank, int status) {
    Monitor(store_, 0, 1, 1).post_gone(rank);  // Without the prefix, for the ranks that are still joining.
    Monitor monitor = monitor_of_job();
    const bool orderly = monitor.is_gone(rank);
    // The cause comes first, since a rank that sees only that this one is gone would report less.
    const auto gone = c10::make_scope_exit([&] { monitor.post_gone(rank); });
    const bool killed = WIFSIGNALED(status);
    // An uncaught exception aborts, and a terminal interrupts.
    is_rank_lost_ |= killed && !terminated_ && WTERMSIG(status) != SIGABRT && WTERMSIG(status) != SIGINT;
    if (status == 0 || status_ != 0) return;

    interrupted_by_ = monitor.interrupted_by();
    if (interrupted_by_ != 0 && !killed && WEXITSTATUS(status) == Interrupted{interrupted_by_}.exit_status()) return;

    const std::string cause = killed ? text({"rank ", rank, " was killed by signal ", WTERMSIG(status), " (",
                                             ::strsignal(WTERMSIG(status)), ")"})
                                     : text({"rank ", rank, " exited with status ", WEXITSTATUS(status)});
    monitor.report(cause);
    is_rank_lost_ |= monitor.has_timed_out();
    if (killed || !orderly) warn({cause});
    killed_by_ = killed ? WTERMSIG(status) : 0;
    const int own = killed ? 128 + killed_by_ : WEXITSTATUS(status);
    const int first = monitor.exit_status();
    note_failure(first != 0 ? first : own);
  }

  void note_failure(int status) {
    status_ = status;
    since_failure_ = for_rescue_ = {};
  }

  void send(int number) const {
    for (const pid_t child : children_) {
      if (child == 0) continue;
      ::kill(child, number);
      if (number == SIGTERM) ::kill(child, SIGCONT);  // A stopped rank would never act on it.
    }
  }

  c10::intrusive_ptr<AppendOnlyStore> store_ = c10::make_intrusive<AppendOnlyStore>(anonymous_file());
  std::vector<pid_t> children_;  // By rank; 0 once it has ended.
  int status_ = 0;
  double timeout_ = Environment().preferences().timeout;
  Stopwatch since_failure_;  // Or since the rescue.
  Stopwatch for_rescue_;
  bool terminated_ = false;
  SignalSet received_;
  int killed_by_ = 0;  // The signal of which the first rank to fail died.
  bool is_rank_lost_ = false;
  int interrupted_by_ = 0;
};

[[gnu::cold]] inline int spawn_ranks(int argc, char** argv, int ranks, int restarts) {
  const Signals signals;
  for (int restart = 1;; ++restart) {
    Spawner spawner;
    const int status = spawner.run(argc, argv, ranks);
    if (restart > restarts || !spawner.has_lost_a_rank()) return status;
    warn({"the job has lost a rank, and starts again (restart ", restart, " of ", restarts, ")"});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
