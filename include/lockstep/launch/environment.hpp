// What the environment says about this process's place in a job.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

#include "lockstep/comm/preferences.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Where a launcher put this process.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = -1;  // Negative where the launcher does not say.
  int local_size = -1;
  std::string node = {};
  bool one_machine = false;  // Neither is true where the launcher does not say.
  bool several_machines = false;
  std::string rank_variable = {};  // Empty for lockstep's own launcher.
  std::string hint = {};           // What may be wrong if other ranks do not come.

  // The store is in a file that the launcher holds open, at an address, or else in a file named after the job.
  int store_descriptor = -1;
  std::string address = {};
  int port = 0;
  bool launcher_serves = false;
  std::string job = {};  // Empty if the launcher gives it no name.

  bool serves_store() const { return rank == 0 && !address.empty() && !launcher_serves; }
  std::string name() const { return text({rank_variable, ",", address, ",", port, ",", job, ",", rank, ",", size}); }
};

class Environment {
 public:
  using Lookup = std::function<const char*(const char*)>;
  explicit Environment(Lookup lookup = [](const char* name) { return std::getenv(name); })
      : lookup_(std::move(lookup)) {}

  /// Without the white space around it, which files of variables often leave. An empty variable counts as unset.
  [[gnu::cold]] std::string get(const char* name) const {
    const char* const found = lookup_(name);
    std::string value = found ? found : "";
    value.erase(value.find_last_not_of(white_space) + 1);
    return value.erase(0, value.find_first_not_of(white_space));
  }
  bool has(const char* name) const { return !get(name).empty(); }

  [[gnu::cold]] Preferences preferences() const {
    Preferences chosen{.backend = one_of("LOCKSTEP_BACKEND", {"shm", "gloo", "nccl"}),
                       .device = one_of("LOCKSTEP_DEVICE", {"cpu", "cuda"}),
                       .verify = flag("LOCKSTEP_VERIFY", false),
                       .tune_malloc = flag("LOCKSTEP_TUNE_MALLOC", true)};
    if (has("LOCKSTEP_TIMEOUT")) chosen.timeout = seconds("LOCKSTEP_TIMEOUT");
    return chosen;
  }

  /// How many ranks `launch` starts, given this process's `placement`; 1 if it is a rank itself.
  int ranks_to_start(int otherwise, const std::optional<Placement>& placement = std::nullopt) const {
    if (placement && placement->size > 1) return 1;
    if (has("LOCKSTEP_RANKS")) return number("LOCKSTEP_RANKS", 1, max_ranks);
    return placement ? 1 : otherwise;
  }

  int restarts() const { return has("LOCKSTEP_RESTARTS") ? number("LOCKSTEP_RESTARTS", 0, 1'000'000) : 0; }

  /// Nothing if no launcher started this process. The innermost launcher wins, as torchrun does under srun. But one of
  /// a single rank gives way, since a container or a shell often has such variables from its own start.
  [[gnu::cold]] std::optional<Placement> placement(int parent) const {
    if (auto own = self_started(parent)) return own;
    std::optional<Placement> single;
    for (const Launcher& launcher : launchers) {
      // SLURM_PROCID does not count: a batch script has it with no step, and a shell is a step of one task.
      const bool gives_rank = has(launcher.rank) && &launcher != &launchers.back();
      const bool gives_several = has(launcher.size) && get(launcher.size) != "1";
      if (!gives_rank && !gives_several) continue;
      // A batch script may export WORLD_SIZE, and leave the rank to srun.
      const auto agrees = [&](const Launcher& other) {
        return has(other.rank) && get(other.size) == get(launcher.size);
      };
      if (!has(launcher.rank) && std::any_of(launchers.begin(), launchers.end(), agrees)) continue;
      Placement place = read(launcher);
      if (is_taken(place)) return std::nullopt;
      // torchrun itself is always the innermost, and each task of an srun may well start one of its own.
      if (place.size > 1 || (&launcher == launchers.data() && has("TORCHELASTIC_RUN_ID"))) return place;
      if (!single) single = std::move(place);
    }
    return single;
  }

  /// A program that this rank starts inherits its launcher's variables, and must not take them for its own.
  static void mark_taken(const Placement& place) {
    ::setenv("LOCKSTEP_PLACE", text({::getpid(), " ", place.name()}).c_str(), /*overwrite=*/1);
  }

 private:
  static constexpr const char* white_space = " \t\r\n";

  struct Launcher {
    const char* rank;
    const char* size;
    const char* local_rank;
    const char* local_size;
    const char* node;
    std::array<const char*, 2> job;
  };

  static constexpr std::array<Launcher, 4> launchers{{
      {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", {"", ""}},
      {"OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE",
       "",
       {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_NODEID", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
  }};

  [[gnu::cold]] bool is_taken(const Placement& place) const {
    const std::string taken = get("LOCKSTEP_PLACE");
    std::string_view rest = taken;
    return take_number(rest) != ::getpid() && rest == place.name();
  }

  /// LOCKSTEP_JOB is "launcher descriptor rank size". A program that a rank starts inherits it, and is no rank.
  [[gnu::cold]] std::optional<Placement> self_started(int parent) const {
    const std::string job = get("LOCKSTEP_JOB");
    std::string_view rest = job;
    if (job.empty() || take_number(rest) != parent) return std::nullopt;
    const std::int64_t descriptor = take_number(rest);
    const std::int64_t rank = take_number(rest);
    const std::int64_t size = take_number(rest);
    if (descriptor < 0 || descriptor > 1 << 30 || rank < 0 || rank >= size || size > max_ranks) {
      refuse("LOCKSTEP_JOB", "left to lockstep::launch");
    }
    return Placement{.rank = static_cast<int>(rank),
                     .size = static_cast<int>(size),
                     .store_descriptor = static_cast<int>(descriptor)};
  }

  [[gnu::cold]] Placement read(const Launcher& names) const {
    require(names.rank, names.size);
    require(names.size, names.rank);
    Placement place{.rank = number(names.rank, 0, max_ranks - 1),
                    .size = number(names.size, 1, max_ranks),
                    .node = get(names.node),
                    .rank_variable = names.rank};
    if (has(names.local_rank)) place.local_rank = number(names.local_rank, 0, max_ranks - 1);
    if (has(names.local_size)) place.local_size = number(names.local_size, 1, max_ranks);
    if (place.rank >= place.size) contradict(names.rank, names.size);
    if (place.local_rank >= place.size) contradict(names.local_rank, names.size);
    if (place.local_size > place.size) contradict(names.local_size, names.size);
    if (place.local_size > 0 && place.local_rank >= place.local_size) contradict(names.local_rank, names.local_size);
    if (place.size == 1) return place;

    const int slurm_nodes = parse_number<int>(get("SLURM_STEP_NUM_NODES")).value_or(0);
    const bool slurm = &names == &launchers.back();
    place.several_machines = place.local_size > 0 ? place.local_size < place.size : slurm && slurm_nodes > 1;
    // Ranks that were given RANK may come from several steps of Slurm's, each on one node.
    const bool by_rank = &names == launchers.data();
    place.one_machine = place.local_size > 0 ? place.local_size == place.size : !by_rank && slurm_nodes == 1;
    if (slurm && has("SLURM_PTY_PORT")) {
      place.hint =
          "; a shell from srun --pty runs the program in one task only: use srun, or unset SLURM_STEP_NUM_TASKS";
    } else {
      place.hint = text({"; the job's size is from ", names.size});
    }

    // mpirun and srun name no address, and on one machine none is needed.
    if (place.one_machine && !by_rank && !has("MASTER_ADDR") && !has("MASTER_PORT")) {
      if (has(names.job[0]) || has(names.job[1])) place.job = text({get(names.job[0]), " ", get(names.job[1])});
      return place;
    }
    if (!has("MASTER_ADDR") || !has("MASTER_PORT")) {
      fail({names.size, " is ", place.size, ", but ", has("MASTER_ADDR") ? "MASTER_PORT" : "MASTER_ADDR",
            " is not set; give every rank MASTER_ADDR and MASTER_PORT, the address of rank 0 and a free port there"});
    }
    place.address = get("MASTER_ADDR");
    place.port = number("MASTER_PORT", 1, 65535);
    place.launcher_serves = get("TORCHELASTIC_USE_AGENT_STORE") == "True";
    return place;
  }

  [[gnu::cold]] int number(const char* name, int least, int most) const {
    const int value = parse_number<int>(get(name)).value_or(least - 1);
    if (value < least || value > most) refuse(name, text({"a whole number from ", least, " to ", most}));
    return value;
  }

  [[gnu::cold]] std::string lower_case(const char* name) const {
    std::string value = get(name);
    for (char& letter : value) {
      if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
    }
    return value;
  }

  [[gnu::cold]] bool flag(const char* name, bool otherwise) const {
    const std::string value = one_of(name, {"0", "1", "false", "true", "no", "yes", "off", "on"});
    return value.empty() ? otherwise : value == "1" || value == "true" || value == "yes" || value == "on";
  }

  [[gnu::cold]] double seconds(const char* name) const {
    std::string value = lower_case(name);
    double unit = 1;
    if (value.ends_with('m')) unit = 60;
    if (value.ends_with('h')) unit = 3600;
    if (unit > 1 || value.ends_with('s')) value.pop_back();
    const double total = parse_number<double>(value).value_or(0) * unit;
    if (!(total > 0 && total <= 1e6)) refuse(name, "a time above 0 and up to 1000000 seconds, such as 600, 10m or 2h");
    return total;
  }

  [[gnu::cold]] std::string one_of(const char* name, const Strings& choices) const {
    std::string value = lower_case(name);
    if (value.empty() || std::find(choices.begin(), choices.end(), value) != choices.end()) return value;
    refuse(name, "one of " + listed(choices));
  }

  void require(const char* name, const char* because) const {
    if (!has(name)) fail({because, " is set, but ", name, " is not; set both or neither"});
  }
  [[noreturn]] void refuse(const char* name, const std::string& wanted) const {
    fail({name, " is '", get(name).substr(0, 80), "', but must be ", wanted});
  }
  [[noreturn]] void contradict(const char* a, const char* b) const {
    fail({a, "=", get(a), " contradicts ", b, "=", get(b)});
  }

  Lookup lookup_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
