// A small training job in which something goes wrong on rank 1, or on FAULTY_RANK, chosen by name. The tests read what
// it prints.
#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <lockstep/comm/job.hpp>
#include <lockstep/lockstep.hpp>
#include <lockstep/support/interrupted.hpp>
#include <thread>

namespace ls = lockstep;
using torch::nn::Linear;

namespace {

std::atomic<bool> has_had_signal = false;

void say(const ls::World& world, const std::string& words) {
  std::cout << "rank " + std::to_string(world.rank()) + " " + words + "\n" << std::flush;
}

void limit_file_size(rlim_t bytes) {
  std::signal(SIGXFSZ, SIG_IGN);
  const rlimit limit{bytes, RLIM_INFINITY};
  ::setrlimit(RLIMIT_FSIZE, &limit);
}

Linear linear_on(torch::Device device) {
  torch::manual_seed(0);
  Linear net(1024, 512);
  net->to(device);
  return net;
}

template <class... Policies>
struct Job {
  explicit Job(ls::World& world, auto... settings) : world(world), trainer(world, net, optimizer, settings...) {}

  void step() {
    trainer.step(torch::full({1024}, world.rank() + 1.0, world.device()), [&](Linear& n, const torch::Tensor& x) {
      if (throws) throw std::runtime_error("the loss broke");
      return n(x).square().mean();
    });
  }

  void report() {
    trainer.synchronize();
    trainer.verify();
    say(world, "of " + std::to_string(world.size()) + ", local " + std::to_string(world.local_rank()) + " of " +
                   std::to_string(world.local_size()) + ", over " + world.backend() + ", ends at " +
                   std::to_string(net->weight.sum().template item<double>()));
  }

  ls::World& world;
  Linear net = linear_on(world.device());
  torch::optim::SGD optimizer{net->parameters(), 1e-3};
  ls::Trainer<Linear, Policies...> trainer;
  bool throws = false;
};

void save_to_full_disk(Job<>& job, const std::string& folder) {
  job.trainer.save(folder);
  job.step();
  try {
    job.trainer.save(folder, {{"ballast", torch::zeros({4'000'000})}});
  } catch (const ls::Error& error) {
    say(job.world, std::string("caught ") + error.what());
  }
  job.trainer.load(folder);
  say(job.world, "is back at step " + std::to_string(job.trainer.steps()));
}

/// Dies, and leaves two children that do nothing for a minute: one only forked, and one that runs another program.
void die_with_children(const ls::World& world) {
  for (const bool executes : {false, true}) {
    const pid_t child = ::fork();
    if (child == 0) {
      ::close(STDOUT_FILENO);
      ::close(STDERR_FILENO);
      if (executes) ::execlp("sleep", "sleep", "60", nullptr);
      ::sleep(60);
      ::_exit(0);
    }
    say(world, "leaves child " + std::to_string(child));
  }
  std::raise(SIGKILL);
}

/// Returns whether to go on.
bool misbehave(const std::string& fault, Job<>& job) {
  if (fault == "throw") job.throws = true;
  if (fault == "exit") std::exit(3);
  if (fault == "exit-0") std::_Exit(0);
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "children") die_with_children(job.world);
  if (fault == "stop") std::raise(SIGSTOP);
  if (fault == "chatter") std::cout << std::string(1 << 20, 'x') << std::flush;
  if (fault == "stall") std::this_thread::sleep_for(std::chrono::minutes(5));
  if (fault == "slow") std::this_thread::sleep_for(std::chrono::milliseconds(2500));
  if (fault == "barrier") job.world.barrier();
  if (fault == "freeze") job.net->bias.requires_grad_(false);
  if (fault == "rate") job.optimizer.param_groups()[0].options().set_lr(0.5);
  if (fault == "drift") job.net->bias.detach().add_(1);
  if (fault == "signal-then-kill") {
    ::kill(::getppid(), SIGUSR2);
    while (!has_had_signal) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::raise(SIGKILL);
  }
  if (fault == "restart" && std::string(std::getenv("TORCHELASTIC_RESTART_COUNT")) == "0") std::raise(SIGKILL);
  return fault != "leave";
}

/// What can go wrong between the members of a Group.
void misuse_group(ls::World& world, const std::string& fault) {
  const ls::Group all = world.group();
  const bool odd = world.rank() == 1;
  const auto ones = [&](std::int64_t count) { return torch::ones({count}, world.device()); };
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::seconds(6)); };
  if (fault == "group-peers") all.exchange(ones(4), ones(4), (all.rank() + 1) % all.size(), "gossip").wait();
  if (fault == "group-purposes") all.exchange(ones(4), ones(4), 1 - all.rank(), odd ? "news" : "gossip").wait();
  if (fault == "group-sizes") all.exchange(ones(4), ones(odd ? 5 : 4), 1 - all.rank(), "gossip").wait();
  if (fault == "group-members") world.group(odd ? std::vector{1, 2} : std::vector{0, 1, 2});
  if (fault == "group-exit" && odd) std::_Exit(0);
  if (fault == "group-kill" && odd) std::raise(SIGKILL);
  if (fault == "group-exit" || fault == "group-kill") world.group(std::vector{1, world.rank()});
  if (fault == "group-order") {
    ls::Work first = all.all_reduce(ones(4), odd ? "pears" : "apples");
    ls::Work second = all.all_reduce(ones(4), odd ? "apples" : "pears");
    (odd ? second : first).wait();
  }
  if (fault == "group-dropped") {
    const torch::Tensor sent = ones(100'000) * (world.rank() + 1);
    if (odd) std::this_thread::sleep_for(std::chrono::seconds(12));
    ls::Work work = all.broadcast(sent, 0, "a broadcast");
    if (!odd) return;
    work.wait();
    return say(world, "receives " + std::to_string(sent.max().item<int>()));
  }
  if (fault == "group-late") {
    const torch::Tensor sum = ones(4);
    if (odd) pause();
    ls::Work work = all.all_reduce(sum, "a slow sum");
    if (!odd) pause();
    work.wait();
    say(world, "sums to " + std::to_string(sum[0].item<int>()));
  }
  world.barrier();
}

/// Ends a World while rank 0 has a collective in flight that no other rank ever starts.
void outlive_world() {
  ls::Work work;
  {
    ls::World world = ls::World::from_env();
    if (world.rank() == 0) work = world.group().all_reduce(torch::ones({4}), "a lonely sum");
    std::this_thread::sleep_for(std::chrono::seconds(world.rank() + 1));
  }
  try {
    work.wait();
  } catch (const ls::Error& error) {
    std::cout << error.what() << "\n";
  }
}

int return_status_and_exit_last(ls::World& world) {
  if (world.rank() != 1) world.barrier();
  std::atexit([] { std::this_thread::sleep_for(std::chrono::seconds(2)); });
  return 3;
}

/// Ends as `fit` does after a signal. The faulty rank takes its time, and gets a second SIGTERM meanwhile.
void interrupt(ls::World& world) {
  if (!ls::detail::launch_body_runs) throw std::logic_error("launch is not seen");
  std::printf("rank %d left this in a buffer\n", world.rank());
  if (world.rank() == 0) {
    std::atexit([] {
      std::raise(SIGTERM);
      std::this_thread::sleep_for(std::chrono::seconds(std::getenv("SLOW_END") ? 8 : 0));
      std::puts("rank 0 had time to end");
    });
  }
  try {
    throw ls::detail::Interrupted{SIGTERM};
  } catch (const std::exception&) {
    say(world, "caught it");
  }
}

/// glibc maps a block of this size afresh, unless it has been told to keep freed memory.
void report_malloc(const ls::World& world) {
  const std::size_t before = ::mallinfo2().hblks;
  void* volatile block = std::malloc(std::size_t{24} << 20);
  say(world, ::mallinfo2().hblks > before ? "maps large blocks" : "keeps large blocks");
  std::free(block);
}

void run(ls::World& world, const std::string& fault, const std::string& folder) {
  if (fault.starts_with("group-")) return misuse_group(world, fault);
  if (fault == "program") {
    const std::string command = std::filesystem::read_symlink("/proc/self/exe").string() + " none";
    // NOLINTNEXTLINE(bugprone-command-processor): that is how users start one.
    if (world.rank() == 0 && std::system(command.c_str()) != 0) throw std::runtime_error("the program failed");
    return;
  }
  if (fault == "malloc") return report_malloc(world);
  if (fault == "threads") return say(world, "has " + std::to_string(torch::get_num_threads()) + " threads");
  if (fault == "groups" || fault == "crossed") {
    Job<ls::LocalSGD<3>> job(world, ls::LocalSGD<3>{.group_size = 2});
    if (fault == "crossed" && world.rank() == 1) world.barrier();
    for (int step = 0; step < 4; ++step) job.step();
    say(world, job_of(world).group(2).shares_memory() ? "shares memory in its group" : "does not share memory");
    return job.report();
  }

  if (fault == "little-memory" && world.rank() == 1) limit_file_size(1 << 20);
  const char* const named = std::getenv("FAULTY_RANK");
  const int faulty = named ? std::stoi(named) : 1;
  Job<> job(world);
  for (int step = 1; step <= 4 || fault == "forever"; ++step) {
    if (step == 3 && fault == "forever") say(world, "runs as process " + std::to_string(::getpid()));
    if (step == 3 && world.rank() == faulty && !misbehave(fault, job)) return;
    job.step();
  }
  if (fault == "full-disk") {
    if (world.rank() == 1) limit_file_size(8 << 20);
    save_to_full_disk(job, folder);
  }
  job.report();
  if (fault == "late-end" && world.rank() == faulty) std::this_thread::sleep_for(std::chrono::seconds(3));
}

}  // namespace

int main(int argc, char** argv) {
  const std::string fault = argc > 1 ? argv[1] : "none";
  if (fault == "signal-then-kill") std::signal(SIGUSR2, [](int) { has_had_signal = true; });
  if (fault == "no-memory") limit_file_size(100'000);
  const char* const job = std::getenv("LOCKSTEP_JOB");
  if (fault == "early-exit" && job && std::string(job).ends_with(" 1 2")) return 0;  // Rank 1 of 2.
  if (fault == "chdir") {
    std::filesystem::create_directory("out");
    std::filesystem::current_path("out");
    return ls::launch(argc, argv,
                      [](ls::World& world) { say(world, "is in " + std::filesystem::current_path().string()); });
  }
  if (fault == "outlive") {
    outlive_world();
    return 0;
  }
  if (fault == "own-main") {
    ls::World world = ls::World::from_env();
    run(world, "none", "");
    world.barrier();
    return 0;
  }
  if (fault == "interrupt") {
    ls::launch(argc, argv, interrupt);
    return std::puts("main goes on");
  }
  if (fault == "status") return ls::launch(argc, argv, return_status_and_exit_last);
  const int status = ls::launch(argc, argv, [&](ls::World& world) { run(world, fault, argc > 2 ? argv[2] : ""); });
  if (fault == "forever") std::puts("main goes on");
  return status;
}
