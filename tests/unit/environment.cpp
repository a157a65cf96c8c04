// Launchers' variables, and the choice of backend and device.
#include "lockstep/launch/choice.hpp"
#include "support.hpp"

namespace environment {

using Variables = std::map<std::string, std::string>;

ls::detail::Environment of(const Variables& variables) {
  return ls::detail::Environment(
      [variables](const char* name) { return variables.contains(name) ? variables.at(name).c_str() : nullptr; });
}

auto place(const Variables& variables) { return of(variables).placement(/*parent=*/77); }

/// What rank 1 of two decides, as in "nccl cuda:1".
std::string choice(int gpus, bool one_machine, const ls::detail::Preferences& wanted = {}, bool nccl = true) {
  const ls::detail::RankTable table{"", {{"a", "", "", gpus}, {one_machine ? "a" : "b", "", "", gpus}}};
  const auto chosen = choose(table, 1, wanted, {.gloo = true, .nccl = nccl});
  return chosen.backend + " " + chosen.device.str();
}

}  // namespace environment

TEST_CASE("each launcher's variables are read, and the innermost wins") {
  using environment::place;
  environment::Variables variables{{"SLURM_PROCID", "3"}, {"SLURM_NTASKS", "8"}};
  CHECK_FALSE(place(variables));  // A batch script, and no step.
  variables.insert(
      {{"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_LOCALID", "1"}, {"MASTER_ADDR", "head"}, {"MASTER_PORT", "5"}});
  CHECK(place(variables)->rank == 3);
  CHECK(place(variables)->local_rank == 1);
  variables.insert({{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "4"}});
  CHECK(place(variables)->size == 4);
  variables.insert({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
  CHECK(place(variables)->launcher_serves);
  variables["LOCKSTEP_JOB"] = "76 3 4 5";  // Inherited from a rank that is not our parent.
  CHECK(place(variables)->size == 2);
  variables["LOCKSTEP_JOB"] = "77 3 4 5";
  CHECK(place(variables)->size == 5);
}

TEST_CASE("missing, malformed and contradictory variables are named") {
  using environment::of, environment::place;
  CHECK_ERROR(place({{"RANK", "0"}}), "RANK is set, but WORLD_SIZE is not");
  CHECK_ERROR(place({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), "RANK=2 contradicts WORLD_SIZE=2");
  CHECK_ERROR(place({{"RANK", "0"}, {"WORLD_SIZE", "2x"}}), "WORLD_SIZE is '2x'");
  CHECK_ERROR(place({{"RANK", "0"}, {"WORLD_SIZE", "65537"}}), "from 1 to 65536");
  CHECK_ERROR(place({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "head"}}), "MASTER_PORT is not set");
  CHECK_ERROR(place({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "1"}, {"LOCAL_WORLD_SIZE", "1"}}),
              "LOCAL_RANK=1 contradicts LOCAL_WORLD_SIZE=1");
  CHECK_ERROR(place({{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_STEP_NUM_NODES", "2"}}),
              "MASTER_ADDR is not set");
  CHECK_ERROR(of({{"LOCKSTEP_BACKEND", "mpi"}}).preferences(), "must be one of shm, gloo, nccl");
  CHECK_ERROR(of({{"LOCKSTEP_TIMEOUT", "nan"}}).preferences(), "LOCKSTEP_TIMEOUT is 'nan'");
  CHECK_ERROR(of({{"LOCKSTEP_RANKS", "0"}}).ranks_to_start(1), "LOCKSTEP_RANKS is '0'");
}

TEST_CASE("the backend and device follow from where the ranks are") {
  using environment::choice;
  CHECK(choice(0, true) == "shm cpu");
  CHECK(choice(0, false) == "gloo cpu");
  CHECK(choice(2, true) == "nccl cuda:1");
  CHECK(choice(1, false) == "nccl cuda:0");
  CHECK(choice(1, true) == "gloo cuda:0");
  CHECK(choice(2, true, {}, /*nccl=*/false) == "gloo cuda:1");
  CHECK(choice(2, true, {.backend = "gloo"}) == "gloo cpu");
  CHECK_ERROR(choice(0, true, {.backend = "nccl"}), "rank 0 sees no GPU");
  CHECK_ERROR(choice(1, true, {.backend = "nccl"}), "ranks would share a GPU");
  CHECK_ERROR(choice(2, true, {.backend = "nccl"}, /*nccl=*/false), "this build has no NCCL");
  CHECK_ERROR(choice(0, false, {.backend = "shm"}), "several machines");
}
