// Times how long a save stops training, for `bench.py save`. Blocking and background saves take turns, and rank 0
// prints a line of JSON for each turn. The first line has the first save of each kind.
#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "../common/report.hpp"

namespace bench { namespace {

namespace ls = lockstep;
namespace nn = torch::nn;

constexpr std::int64_t width = 1024;

/// Each layer adds 12.6 MB to the checkpoint, with AdamW's state.
nn::Sequential chain(int layers) {
  nn::Sequential net;
  for (int i = 0; i < layers; ++i) net->push_back(nn::Linear(width, width));
  return net;
}

/// Each kind of save has a trainer of its own, since a blocking save frees the memory that background saves keep.
class SavingRun {
 public:
  SavingRun(ls::World& world, int layers, std::filesystem::path folder, ls::SaveOptions options)
      : world_(world), folder_(std::move(folder)), options_(options), net_(chain(layers)) {}

  void step() {
    trainer_.step(torch::randn({4, width}), [](nn::Sequential& net, const auto& x) { return net->forward(x).sum(); });
  }

  double time_steps(int steps) {
    return time([&] {
      for (int i = 0; i < steps; ++i) step();
    });
  }

  double time_preparation() {
    return time([&] { trainer_.prepare_save(options_); });
  }

  double time_save() {
    const double seconds = time([&] { trainer_.save(folder_, {}, options_); });
    trainer_.wait_for_save();
    return seconds;
  }

  std::uintmax_t saved_bytes() const {
    std::uintmax_t bytes = 0;
    for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
      if (entry.path().extension() == ".zip") bytes += entry.file_size();
    }
    return bytes;
  }

 private:
  /// The seconds of the slowest rank.
  double time(const std::function<void()>& work) {
    world_.barrier();
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return std::ranges::max(world_.gather(elapsed.count()));
  }

  ls::World& world_;
  std::filesystem::path folder_;
  ls::SaveOptions options_;
  nn::Sequential net_;
  torch::optim::AdamW optimizer_{net_->parameters()};
  ls::Trainer<nn::Sequential> trainer_{world_, net_, optimizer_};
};

}}  // namespace bench

int main(int argc, char** argv) {
  return examples::report_errors("bench_save", [&] {
    std::string folder = ".";
    int layers = 1, rounds = 1, steps = 1, prepare = 0;
    examples::Flags flags("Times saves. Run examples/benchmarks/bench.py save instead.");
    flags.string("--folder", "PATH", folder, "where to save");
    flags.number("--layers", layers, 1, "of 12.6 MB each");
    flags.number("--rounds", rounds, 1, "turns for each, after the first");
    flags.number("--steps", steps, 1, "before each save");
    flags.number("--prepare", prepare, 0, "1 calls prepare_save after the first step, as fit does");
    if (!flags.parse(argc, argv)) return 0;

    torch::set_num_threads(1);
    return lockstep::launch(argc, argv, [&](lockstep::World& world) {
      lockstep::seed(world, 0);
      bench::SavingRun blocking(world, layers, folder + "/blocking", {});
      bench::SavingRun background(world, layers, folder + "/background", {.background = true});
      // The first steps grow the heap, and are slower.
      for (bench::SavingRun* run : {&blocking, &background}) run->time_steps(steps);
      for (int round = 0; round <= rounds; ++round) {
        blocking.time_steps(steps);
        const double blocked = blocking.time_save();
        const double preparing = prepare != 0 && round == 0 ? background.time_preparation() : 0;
        const double stepping = background.time_steps(steps), stalled = background.time_save();
        examples::say(world, R"({"seconds": [)", blocked, ", ", preparing + stalled, R"(], "steps": [)", stepping,
                      R"(], "bytes": [)", blocking.saved_bytes(), ", ", background.saved_bytes(), "]}");
      }
    });
  });
}
