// Trains a GPT under one way of sharding, for `bench.py sharding`. Rank 0 prints a line of JSON.
#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

#include "../common/report.hpp"
#include "../gpt/model.hpp"
#include "counting_allocator.hpp"
#include "process_status.hpp"

namespace bench { namespace {

namespace ls = lockstep;
using torch::Tensor;

struct Options {
  std::string policy = "FullySharded";
  gpt::Shape shape;
  int steps = 6;
  bool counts_tensors = false;
};

template <class Policy>
void train(ls::World& world, const Options& options, bool reports) {
  const std::int64_t before = status_bytes("VmRSS");
  const auto construct = [&] { return gpt::Gpt(options.shape); };
  gpt::Gpt model = std::same_as<Policy, ls::FullySharded> ? ls::build_paged(construct) : construct();
  torch::optim::AdamW adamw(model->parameters());
  ls::Trainer<gpt::Gpt, Policy> trainer(world, model, adamw);
  std::vector<double> seconds;
  for (int step = 0; step < options.steps; ++step) {
    const double start = trainer.timing().total;
    trainer.step(torch::randint(gpt::vocabulary, {1, options.shape.context + 1}, torch::kLong), [](gpt::Gpt& net,
                                                                                                   const Tensor& rows) {
      return torch::cross_entropy_loss(net(rows.slice(1, 0, -1)).flatten(0, 1), rows.slice(1, 1).flatten());
    });
    if (step >= 2) seconds.push_back(trainer.timing().total - start);
  }
  if (!reports) return;
  std::ranges::sort(seconds);
  const auto most = [&](auto own) { return std::ranges::max(world.gather(own)); };
  examples::say(world, R"({"seconds": )", most(seconds[seconds.size() / 2]), R"(, "resident": )",
                most(status_bytes("VmHWM") - before), R"(, "live": )", most(CountingAllocator::peak_bytes()), "}");
}

}}  // namespace bench

int main(int argc, char** argv) {
  return examples::report_errors("bench_sharding", [&] {
    bench::Options options;
    examples::Flags flags("Measures sharded training. Run examples/benchmarks/bench.py sharding instead.");
    flags.choice("--policy", options.policy, {"FullySharded", "Sharded"}, "what to measure");
    flags.number("--layers", options.shape.layers, 1, "transformer blocks");
    flags.number("--width", options.shape.width, gpt::head_width, "the model's width, a multiple of 32");
    flags.number("--steps", options.steps, 3, "of which two warm up");
    flags.toggle("--count-tensors", options.counts_tensors, "also find the peak of live tensors");
    if (!flags.parse(argc, argv)) return 0;
    if (options.counts_tensors) bench::CountingAllocator::install();
    return lockstep::launch(argc, argv, [&](lockstep::World& world) {
      lockstep::seed(world, 0);
      const auto train =
          options.policy == "Sharded" ? bench::train<lockstep::Sharded> : bench::train<lockstep::FullySharded>;
      // So that the code that LibTorch loads on the way does not count as growth.
      train(world, {.shape = {.layers = 1, .width = gpt::head_width}, .steps = 2}, /*reports=*/false);
      train(world, options, /*reports=*/true);
    });
  });
}
