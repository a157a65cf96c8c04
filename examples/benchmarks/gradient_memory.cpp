// Measures the peak of gradient memory, for `bench.py memory`. Each rank prints one line of JSON.
//
// All that is allocated after the model and its data counts. The optimizer is SGD without momentum, which has no state,
// and the batches are small, so that is gradients, their buckets and the transport's copies, and a few activations.
#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "../common/flags.hpp"
#include "counting_allocator.hpp"
#include "models.hpp"
#include "process_status.hpp"

namespace bench { namespace {

namespace ls = lockstep;

// The first step lays out the buckets, and the second uses them again.
constexpr int steps = 2;

struct Options {
  std::string method = "plain";
  std::int64_t layers = 8;
  std::int64_t width = 64;
  std::int64_t batch = 4;
  int accumulate = 1;
};

/// The highest use of memory between `start` and `stop`, beyond the use at its construction.
struct Peak {
  std::int64_t live_before = CountingAllocator::live_bytes();
  std::int64_t resident_before = status_bytes("RssAnon");
  std::int64_t live = 0;
  std::int64_t resident = 0;

  static void start() {
    CountingAllocator::reset_peak();
    if (!(std::ofstream("/proc/self/clear_refs") << "5" << std::flush))
      examples::fail("cannot reset the resident peak");
  }

  /// Mapped files are left out, since they are code.
  void stop() {
    live = std::max(live, CountingAllocator::peak_bytes() - live_before);
    resident = std::max(resident, status_bytes("VmHWM") - status_bytes("RssFile") - resident_before);
  }
};

/// Ends a measurement when the last gradient has been reduced.
struct StopBeforeUpdate {
  static constexpr ls::Hooks hooks{.before_update = true};
  Peak* peak = nullptr;

  bool before_update(const ls::Step&) const {
    peak->stop();
    return true;
  }
};

template <class... Policies>
void measure(ls::World& world, const Options& options) {
  using Accumulate = ls::Accumulate<ls::dynamic>;
  const std::shared_ptr<Model> model = std::make_shared<Mlp>(options.layers, options.width, /*residual=*/true);
  torch::manual_seed(world.rank());
  std::vector<Batch> batches(static_cast<std::size_t>(steps) * options.accumulate);
  for (Batch& batch : batches) batch = model->random_batch(options.batch);
  torch::optim::SGD optimizer(ls::parameters(model), 1e-3);

  Peak backward;
  Peak whole_step;
  std::int64_t activations = 0;
  const auto loss = [&](std::shared_ptr<Model>& trained, const Batch& batch) {
    const std::int64_t before = CountingAllocator::live_bytes();
    torch::Tensor value = trained->loss(batch);
    activations = std::max(activations, CountingAllocator::live_bytes() - before);
    return value;
  };

  ls::Trainer<std::shared_ptr<Model>, Accumulate, StopBeforeUpdate, Policies...> trainer(
      world, model, optimizer, Accumulate{options.accumulate}, StopBeforeUpdate{.peak = &backward});
  for (auto&& window : trainer.windows(batches)) {
    Peak::start();
    trainer.step(window, loss);
    whole_step.stop();
  }
  std::cout << examples::text(R"({"live": )", backward.live, R"(, "resident": )", backward.resident,
                              R"(, "live_in_step": )", whole_step.live, R"(, "activations": )", activations, "}\n")
            << std::flush;
}

}}  // namespace bench

int main(int argc, char** argv) {
  return examples::report_errors("bench_gradient_memory", [&] {
    bench::Options options;
    examples::Flags flags("Measures the peak of gradient memory. Run examples/benchmarks/bench.py memory instead.");
    flags.choice("--method", options.method, {"plain", "sharded", "every-batch"}, "how to train");
    flags.number("--layers", options.layers, 1, "the model's depth");
    flags.number("--width", options.width, 1, "the model's width");
    flags.number("--batch", options.batch, 1, "examples in a batch");
    flags.number("--accumulate", options.accumulate, 1, "batches a step");
    if (!flags.parse(argc, argv)) return 0;

    bench::CountingAllocator::install();
    torch::set_num_threads(1);
    return lockstep::launch(argc, argv, [&](lockstep::World& world) {
      if (options.method == "plain") bench::measure<>(world, options);
      if (options.method == "sharded") bench::measure<lockstep::Sharded>(world, options);
      if (options.method == "every-batch") bench::measure<lockstep::Sharded, lockstep::SyncEveryBatch>(world, options);
    });
  });
}
