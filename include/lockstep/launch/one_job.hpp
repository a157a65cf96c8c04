// Refusing a start that would not give the one job that was asked for.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "lockstep/launch/environment.hpp"
#include "lockstep/support/cores.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A variable by which a scheduler says how often it has started the program's command.
struct SchedulerVariable {
  const char* name;
  std::string_view unit;
  bool is_list = false;  // Of names between commas, and not a number.
};

inline constexpr std::array<SchedulerVariable, 10> scheduler_variables{{
    {"SM_HOSTS", "hosts", true},  // SageMaker
    {"SM_HOST_COUNT", "hosts"},
    {"AWS_BATCH_JOB_NUM_NODES", "hosts"},
    {"AZUREML_NODE_COUNT", "hosts"},
    {"SKYPILOT_NUM_NODES", "hosts"},
    {"PET_NNODES", "hosts"},  // Kubeflow. It is meant for torchrun, and may be MIN:MAX.
    {"SLURM_STEP_NUM_NODES", "hosts"},
    {"FLUX_JOB_SIZE", "tasks"},
    {"JSM_NAMESPACE_SIZE", "tasks"},   // LSF's jsrun
    {"MV2_COMM_WORLD_SIZE", "tasks"},  // MVAPICH
}};

/// The nearest ancestor without `rank_variable`, which is the launcher even if a wrapper script stands between.
[[gnu::cold]] inline std::int64_t launcher_process(const std::string& rank_variable) {
  const std::string entry = text({std::string_view("\0", 1), rank_variable, "="});
  std::int64_t process = ::getppid();
  while (process > 1 && ('\0' + system_file(text({"/proc/", process, "/environ"}))).find(entry) != std::string::npos) {
    const std::string status = system_file(text({"/proc/", process, "/stat"}));  // "id (name) state parent ..."
    std::string_view fields = std::string_view(status).substr(status.rfind(')') + 1);
    take_until(fields, ' ');
    take_until(fields, ' ');
    process = take_number(fields);
  }
  return process;
}

/// Whether torchrun was told that one node of several will do. It passes that on in no variable.
[[gnu::cold]] inline bool is_elastic_from_one_node(const Environment& environment) {
  if (!environment.has("TORCHELASTIC_RUN_ID")) return false;
  std::string command = system_file(text({"/proc/", launcher_process("TORCHELASTIC_RUN_ID"), "/cmdline"}));
  std::replace(command.begin(), command.end(), '\0', '=');
  command += "--nnodes=" + environment.get("PET_NNODES");  // The flag's default.
  std::string_view nodes = std::string_view(command).substr(command.find("--nnodes="));
  take_until(nodes, '=');
  return take_number(nodes, ':') == 1 && take_number(nodes, '=') > 1;
}

/// Copies that do not know of each other would each train a model of their own, on the same data.
[[gnu::cold]] inline void refuse_separate_jobs(const Environment& environment, const Placement& place) {
  for (const auto& [name, unit, is_list] : scheduler_variables) {
    const std::string value = environment.get(name);
    std::string_view rest = value;
    const std::int64_t copies = is_list ? std::count(value.begin(), value.end(), ',') + 1 : take_number(rest, ':');
    const bool alone = place.size == 1 || (unit == "hosts" && place.local_size == place.size);
    if (copies <= 1 || !alone || is_elastic_from_one_node(environment)) continue;
    fail({name, " shows ", copies, " ", unit,
          ", but each would train by itself. Join them with torchrun --nnodes, or with RANK, WORLD_SIZE, MASTER_ADDR ",
          "and MASTER_PORT; if they are meant to be separate jobs, unset ", name});
  }
}

[[gnu::cold]] inline void require_one_job(const Environment& environment, const std::optional<Placement>& placement) {
  const Placement place = placement.value_or(Placement{});
  if (place.store_descriptor >= 0) return;                      // Our launcher has checked.
  if (!placement && environment.has("LOCKSTEP_PLACE")) return;  // A rank has started this program.
  refuse_separate_jobs(environment, place);
  const int asked = environment.ranks_to_start(1);
  if (place.size == 1 || asked == 1 || asked == place.local_size) return;
  // srun gives no local size.
  const std::int64_t nodes = parse_number<int>(environment.get("SLURM_STEP_NUM_NODES")).value_or(0);
  if (place.local_size < 0 && place.rank_variable != "RANK" && asked * nodes == place.size) return;
  fail({"LOCKSTEP_RANKS is ", asked, ", but ", place.rank_variable, " shows that this process is already one of ",
        place.size,
        " ranks, and a rank starts no others. Unset LOCKSTEP_RANKS, and have the launcher start every rank, as ",
        "torchrun --nproc-per-node does"});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
