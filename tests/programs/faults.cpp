// A small training job in which something goes wrong on rank 1, chosen by name. The tests read what it prints.
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <lockstep/comm/job.hpp>
#include <lockstep/lockstep.hpp>
#include <thread>

namespace ls = lockstep;
using torch::nn::Linear;

namespace {

void say(const ls::World& world, const std::string& words) {
  std::cout << "rank " + std::to_string(world.rank()) + " " + words + "\n" << std::flush;
}

void limit_file_size(rlim_t bytes) {
  std::signal(SIGXFSZ, SIG_IGN);
  const rlimit limit{bytes, RLIM_INFINITY};
  ::setrlimit(RLIMIT_FSIZE, &limit);
}

template <class... Policies>
struct Job {
  explicit Job(ls::World& world, auto... settings) : world(world), trainer(world, net, optimizer, settings...) {}

  void step() {
    trainer.step(torch::full({1024}, world.rank() + 1.0), [&](Linear& n, const torch::Tensor& x) {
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
  Linear net = (torch::manual_seed(0), Linear(1024, 512));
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

/// Returns whether to go on.
bool misbehave(const std::string& fault, Job<>& job) {
  if (fault == "throw") job.throws = true;
  if (fault == "exit") std::exit(3);
  if (fault == "exit-0") std::_Exit(0);
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "stall") std::this_thread::sleep_for(std::chrono::minutes(5));
  if (fault == "slow") std::this_thread::sleep_for(std::chrono::milliseconds(2500));
  if (fault == "barrier") job.world.barrier();
  if (fault == "freeze") job.net->bias.requires_grad_(false);
  if (fault == "rate") job.optimizer.param_groups()[0].options().set_lr(0.5);
  if (fault == "drift") job.net->bias.detach().add_(1);
  if (fault == "restart" && std::string(std::getenv("TORCHELASTIC_RESTART_COUNT")) == "0") std::raise(SIGKILL);
  return fault != "leave";
}

void run(ls::World& world, const std::string& fault, const std::string& folder) {
  if (fault == "groups" || fault == "crossed") {
    Job<ls::LocalSGD<3>> job(world, ls::LocalSGD<3>{.group_size = 2});
    if (fault == "crossed" && world.rank() == 1) world.barrier();
    for (int step = 0; step < 4; ++step) job.step();
    say(world, job_of(world).group(2).shares_memory() ? "shares memory in its group" : "does not share memory");
    return job.report();
  }

  if (fault == "little-memory" && world.rank() == 1) limit_file_size(1 << 20);
  Job<> job(world);
  for (int step = 1; step <= 4 || fault == "forever"; ++step) {
    if (step == 3 && fault == "forever") say(world, "runs as process " + std::to_string(::getpid()));
    if (step == 3 && world.rank() == 1 && !misbehave(fault, job)) return;
    job.step();
  }
  if (fault == "full-disk") {
    if (world.rank() == 1) limit_file_size(8 << 20);
    save_to_full_disk(job, folder);
  }
  job.report();
}

}  // namespace

int main(int argc, char** argv) {
  const std::string fault = argc > 1 ? argv[1] : "none";
  if (fault == "no-memory") limit_file_size(100'000);
  if (fault == "own-main") {
    ls::World world = ls::World::from_env();
    run(world, "none", "");
    world.barrier();
    return 0;
  }
  return ls::launch(argc, argv, [&](ls::World& world) { run(world, fault, argc > 2 ? argv[2] : ""); });
}
