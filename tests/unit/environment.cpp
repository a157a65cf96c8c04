// Launchers' variables, and the choice of backend and device.
#include <fstream>

#include "lockstep/compat/nccl.hpp"
#include "lockstep/launch/choice.hpp"
#include "lockstep/launch/environment.hpp"
#include "lockstep/launch/one_job.hpp"
#include "support.hpp"

namespace environment {

using Variables = std::map<std::string, std::string>;

ls::detail::Environment of(const Variables& variables) {
  return ls::detail::Environment(
      [variables](const char* name) { return variables.contains(name) ? variables.at(name).c_str() : nullptr; });
}

auto place(const Variables& variables) { return of(variables).placement(/*parent=*/77); }

/// Ranks on one machine, each of which sees the GPUs that its string has letters for.
ls::detail::RankTable seeing(const std::vector<std::string>& gpus) {
  ls::detail::RankTable table;
  for (const std::string& letters : gpus) {
    ls::detail::RankInfo& info = table.ranks.emplace_back();
    for (const char letter : letters) info.gpus.emplace_back(1, letter);
  }
  return table;
}

ls::detail::RankTable on_two_machines(const std::string& gpus) {
  ls::detail::RankTable table = seeing({gpus, gpus});
  table.ranks[1].machine = table.ranks[1].nccl_host = "another";
  return table;
}

/// What the last rank decides, as in "nccl cuda:1", and then its notice.
std::string choice(const ls::detail::RankTable& table, const ls::detail::Preferences& wanted = {}, bool nccl = true) {
  const auto chosen = choose(table, table.size() - 1, wanted, {.gloo = true, .nccl = nccl});
  return chosen.backend + " " + chosen.device.str() + (chosen.notice.empty() ? "" : "; " + chosen.notice);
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
  CHECK_ERROR(place({{"PMI_RANK", "0"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "2"}, {"SLURM_STEP_NUM_NODES", "1"}}),
              "MASTER_ADDR is not set");
  CHECK_ERROR(of({{"LOCKSTEP_BACKEND", "mpi"}}).preferences(), "must be one of shm, gloo, nccl");
  CHECK_ERROR(of({{"LOCKSTEP_TIMEOUT", "nan"}}).preferences(), "LOCKSTEP_TIMEOUT is 'nan'");
  CHECK_ERROR(of({{"LOCKSTEP_RANKS", "0"}}).ranks_to_start(1), "LOCKSTEP_RANKS is '0'");
}

TEST_CASE("a launcher of one rank gives way to another, and to LOCKSTEP_RANKS") {
  using environment::of, environment::place;
  environment::Variables variables{{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"PMI_SIZE", "1"}};
  CHECK(of(variables).ranks_to_start(3, place(variables)) == 1);
  variables["LOCKSTEP_RANKS"] = "2";
  CHECK(of(variables).ranks_to_start(3, place(variables)) == 2);
  variables.insert({{"SLURM_PROCID", "2"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_STEP_NUM_NODES", "1"}});
  CHECK(place(variables)->rank == 2);
  CHECK(of(variables).ranks_to_start(3, place(variables)) == 1);
  variables["TORCHELASTIC_RUN_ID"] = "none";  // Each task has started a torchrun of its own.
  CHECK(place(variables)->size == 1);
}

TEST_CASE("a start that would give separate jobs, or too few ranks, is refused") {
  const auto start = [](environment::Variables variables, const environment::Variables& more = {}) {
    variables.insert(more.begin(), more.end());
    require_one_job(environment::of(variables), environment::place(variables));
  };
  const environment::Variables pods{{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "head"}, {"MASTER_PORT", "5"}};
  CHECK_ERROR(start(pods, {{"LOCKSTEP_RANKS", "2"}}), "LOCKSTEP_RANKS is 2, but RANK shows");
  CHECK_ERROR(start(pods, {{"LOCKSTEP_RANKS", "2"}, {"LOCAL_WORLD_SIZE", "1"}}), "already one of 2 ranks");
  CHECK_NOTHROW(start(pods, {{"LOCKSTEP_RANKS", "2"}, {"LOCAL_WORLD_SIZE", "2"}}));

  for (const environment::Variables& hosts : std::vector<environment::Variables>{{{"SM_HOSTS", R"(["a", "b"])"}},
                                                                                 {{"AWS_BATCH_JOB_NUM_NODES", "2"}},
                                                                                 {{"PET_NNODES", "2:4"}},
                                                                                 {{"SLURM_STEP_NUM_NODES", "2"}}}) {
    const std::string words = hosts.begin()->first + " shows 2 hosts";
    environment::Variables standalone = pods;
    standalone["LOCAL_WORLD_SIZE"] = "2";
    CHECK_ERROR(start(hosts), words);
    CHECK_ERROR(start(hosts, {{"LOCKSTEP_RANKS", "8"}}), words);
    CHECK_ERROR(start(hosts, standalone), words);
    CHECK_NOTHROW(start(hosts, pods));
  }
  environment::Variables srun{{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_STEP_NUM_NODES", "1"}};
  CHECK_NOTHROW(start(srun, {{"LOCKSTEP_RANKS", "4"}}));
  CHECK_NOTHROW(start(srun, {{"WORLD_SIZE", "4"}}));
  CHECK_ERROR(start(srun, {{"WORLD_SIZE", "8"}}), "WORLD_SIZE is set, but RANK is not");
  srun.insert({{"MASTER_ADDR", "head"}, {"MASTER_PORT", "5"}});
  srun["SLURM_STEP_NUM_NODES"] = "2";
  CHECK_NOTHROW(start(srun, {{"LOCKSTEP_RANKS", "2"}}));
  CHECK_ERROR(start(srun, {{"LOCKSTEP_RANKS", "4"}}), "already one of 4 ranks");

  CHECK_ERROR(start({{"FLUX_JOB_SIZE", "4"}}), "FLUX_JOB_SIZE shows 4 tasks");
  CHECK_NOTHROW(start({{"SM_HOSTS", R"(["algo-1"])"}, {"PET_NNODES", "1:4"}, {"LOCKSTEP_RANKS", "8"}}));
}

TEST_CASE("variables are read as they were meant") {
  using environment::of, environment::place;
  for (const char* value : {"gloo", "Gloo ", "GLOO\r", "\tgloo\n"})
    CHECK(of({{"LOCKSTEP_BACKEND", value}}).preferences().backend == "gloo");
  for (const char* value : {"1", "true", "Yes", "ON\r"}) CHECK(of({{"LOCKSTEP_VERIFY", value}}).preferences().verify);
  for (const char* value : {"0", "False", "no", "off"})
    CHECK_FALSE(of({{"LOCKSTEP_TUNE_MALLOC", value}}).preferences().tune_malloc);
  for (const char* value : {"1800", "1.8e3", "1800s", "30m", "0.5H\r", " "})
    CHECK(of({{"LOCKSTEP_TIMEOUT", value}}).preferences().timeout == 1800);
  for (const char* value : {"m", "10 miles", "-1h", "12d", "1h30m"})
    CHECK_ERROR(of({{"LOCKSTEP_TIMEOUT", value}}).preferences(), "such as 600, 10m or 2h");
  const auto windows =
      place({{"RANK", "1\r"}, {"WORLD_SIZE", "2\r"}, {"MASTER_ADDR", "head\r"}, {"MASTER_PORT", "5\r"}});
  CHECK(windows->address == "head");
}

TEST_CASE("the backend and device follow from where the ranks are") {
  using environment::choice, environment::on_two_machines, environment::seeing;
  CHECK(choice(seeing({"", ""})) == "shm cpu");
  CHECK(choice(on_two_machines("")) == "gloo cpu");
  CHECK(choice(seeing({"AB", "AB"})) == "nccl cuda:1");
  CHECK(choice(on_two_machines("A")) == "nccl cuda:0");
  CHECK(choice(seeing({"A"})) == "shm cuda:0");
  CHECK_ERROR(choice(seeing({"", ""}), {.backend = "nccl"}), "rank 0 sees no GPU");
  CHECK_ERROR(choice(seeing({"A", "A"}), {.backend = "nccl"}), "ranks would share a GPU");
  CHECK_ERROR(choice(seeing({"AB", "AB"}), {.backend = "nccl"}, /*nccl=*/false), "this build has no NCCL");
  CHECK_ERROR(choice(on_two_machines(""), {.backend = "shm"}), "several machines");
}

TEST_CASE("GPUs are told apart by what they are, and hosts as NCCL does") {
  using environment::choice, environment::seeing;
  CHECK(choice(seeing({"A", "B", "C"})) == "nccl cuda:0");
  CHECK(choice(seeing({"AB", "CD", "AB"})) == "nccl cuda:1");
  CHECK(choice(seeing({"AB", "BA"})) == "nccl cuda:0");
  ls::detail::RankTable one_card = seeing({"A", "A"});
  one_card.ranks[1].nccl_host = "from NCCL_HOSTID";
  CHECK(choice(one_card, {.backend = "nccl"}) == "nccl cuda:0");
}

TEST_CASE("a GPU or NCCL that is passed over gets a reason") {
  using environment::choice, environment::seeing;
  CHECK(choice(seeing({"A", "A"})) ==
        "gloo cuda:0; using gloo and not NCCL, because ranks would share a GPU (0 and 1)");
  CHECK(choice(seeing({"AB", "AB"}), {}, /*nccl=*/false).find("because this build has no NCCL") != std::string::npos);
  CHECK(choice(seeing({"A", ""})) == "shm cpu; using the CPU, because rank 1 sees no GPU");
  CHECK(
      choice(seeing({"AB", "AB"}), {.backend = "gloo"}).starts_with("gloo cpu; using the CPU, because LOCKSTEP_BACK"));
  CHECK(choice(seeing({"AB", "AB"}), {.backend = "gloo", .device = "cuda"}) == "gloo cuda:1");
}

TEST_CASE("an nccl.h older than LibTorch's NCCL is refused") {
  const std::uint64_t library = std::uint64_t{2} << 32U | 28U << 16U | 9U;
  CHECK_ERROR(ls::detail::require_nccl_header(2, 27, library), "nccl.h of NCCL 2.27, but LibTorch has NCCL 2.28;");
  CHECK_NOTHROW(ls::detail::require_nccl_header(2, 28, library));
  CHECK_NOTHROW(ls::detail::require_nccl_header(3, 0, library));
}

TEST_CASE("a CPU quota is found in either version of cgroups, at any level") {
  const SharedFolder folder;
  const auto quota = [&](const std::string& name, const environment::Variables& files) {
    const auto root = folder.path / (name + std::to_string(rank()));
    for (const auto& [path, content] : files) {
      std::filesystem::create_directories((root / path).parent_path());
      std::ofstream(root / path) << content;
    }
    return ls::detail::cpu_limits(root).quota;
  };
  CHECK(quota("container", {{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "250000 100000\n"}}) == 3);
  CHECK(quota("nested", {{"proc/self/cgroup", "0::/job/task\n"},
                         {"sys/fs/cgroup/job/cpu.max", "200000 100000\n"},
                         {"sys/fs/cgroup/job/task/cpu.max", "max 100000\n"}}) == 2);
  environment::Variables old{{"proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n"},
                             {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n"},
                             {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}};
  CHECK(quota("old", old) == 4);
  old["sys/fs/cgroup/cpu/cpu.cfs_quota_us"] = "-1\n";
  CHECK(quota("unlimited", old) == 0);
}

TEST_CASE("ranks divide only the cores and the quota that they share") {
  const auto cores = [](const ls::detail::CpuLimits& first, const ls::detail::CpuLimits& second) {
    ls::detail::RankTable table = environment::seeing({"", ""});
    table.ranks[0].cpu = first;
    table.ranks[1].cpu = second;
    return table.cores_of(0);
  };
  CHECK(cores({"\x01"}, {"\x02"}) == 1);
  CHECK(cores({"\x01"}, {"\x01"}) == 0.5);
  CHECK(cores({"\xff\xff"}, {"\xff\xff"}) == 8);
  CHECK(cores({"\xff\xff", 4, "job"}, {"\xff\xff", 4, "job"}) == 2);
  CHECK(cores({"\xff\xff", 4, "task 0"}, {"\xff\xff", 4, "task 1"}) == 4);
}
