// One rank of a C++ contender, driven by bench.py. Each line of input gets one line of JSON in reply:
//   run STEPS   trains, and replies with the time and traffic
//   dump PATH   writes the weights as one run of float32
#include <lockstep/lockstep.hpp>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iostream>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>
#include <string>
#include <string_view>

#include "../common/flags.hpp"
#include "floor.hpp"
#include "models.hpp"

namespace bench { namespace {

namespace ls = lockstep;
using examples::text;

constexpr double rate = 1e-3;
constexpr int group_period = 4;
constexpr int power_warmup = 4;

struct Options {
  std::string method = "plain";
  std::string model = "mlp";
  std::string device = "cpu";
  std::int64_t layers = 8;
  std::int64_t width = 64;
  std::int64_t batch = 32;
  int accumulate = 1;
  int period = 16;
  int fragments = 2;
  int delay = 1;
  int power_rank = 1;
};

void reply(const std::string& fields) { std::cout << text('{', fields, "}\n") << std::flush; }

class Worker {
 public:
  Worker(const Options& options, int rank, torch::Device device)
      : accumulate_(options.accumulate),
        device_(device),
        model_(make_model(options.model, options.layers, options.width)),
        data_(*model_, options.batch, options.accumulate, rank, device) {
    model_->to(device);
  }

  void serve_floor() {
    Floor floor(*model_, data_, accumulate_, torch::optim::AdamWOptions(rate));
    serve([&] { floor.step(); }, nullptr);
  }

  template <class... Policies>
  void serve_trainer(ls::World& world, const Policies&... policies) {
    using Accumulate = ls::Accumulate<ls::dynamic>;
    torch::optim::AdamW optimizer(ls::parameters(model_), rate);
    ls::Trainer<std::shared_ptr<Model>, Accumulate, Policies...> trainer(world, model_, optimizer,
                                                                         Accumulate{accumulate_}, policies...);
    // Sized, as a data set is, and longer than any run.
    auto windows = trainer.windows(ranges::views::iota(0, 1 << 30) |
                                   ranges::views::transform([this](int index) { return data_[index]; }));
    auto window = windows.begin();
    const auto loss = [](std::shared_ptr<Model>& model, const Batch& batch) { return model->loss(batch); };
    const auto step = [&] {
      trainer.step(*window, loss);
      ++window;
    };
    timing_ = &trainer.timing();
    serve(step, &world);
  }

 private:
  void serve(const std::function<void()>& step, const ls::World* world) const {
    std::int64_t parameters = 0;
    for (const torch::Tensor& weight : model_->parameters()) parameters += weight.numel();
    reply(text(R"("backend": ")", world != nullptr ? world->backend() : "none", R"(", "parameters": )", parameters));

    for (std::string command, argument; std::cin >> command >> std::ws && std::getline(std::cin, argument);) {
      if (command == "run") {
        run(step, std::stoi(argument), world);
      } else {
        dump(argument);
      }
    }
  }

  void run(const std::function<void()>& step, int steps, const ls::World* world) const {
    const auto traffic = [&] { return world != nullptr ? world->traffic() : ls::Traffic{}; };
    const auto waiting = [&] { return timing_ != nullptr ? timing_->waiting : 0.0; };
    const ls::Traffic before = traffic();
    const double waited = waiting();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < steps; ++i) step();
    if (device_.is_cuda()) torch::cuda::synchronize(device_.index());
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    const ls::Traffic after = traffic();
    reply(text(R"("seconds": )", elapsed.count(), R"(, "bytes": )", after.bytes - before.bytes, R"(, "collectives": )",
               after.collectives - before.collectives, R"(, "waiting": )", waiting() - waited));
  }

  void dump(const std::string& path) const {
    std::ofstream file(path, std::ios::binary);
    for (const torch::Tensor& weight : model_->parameters()) {
      const auto dense = weight.detach().cpu().contiguous();
      file.write(static_cast<const char*>(dense.const_data_ptr()), static_cast<std::streamsize>(dense.nbytes()));
    }
    if (!file.flush()) examples::fail("cannot write ", path);
    reply("");
  }

  int accumulate_;
  torch::Device device_;
  std::shared_ptr<Model> model_;
  Data data_;
  const ls::Timing* timing_ = nullptr;
};

/// The floor has no World, so it picks its rank and device as one would.
void be_floor(const Options& options) {
  const char* const variable = std::getenv("RANK");
  const int rank = variable != nullptr ? std::stoi(variable) : 0;
  torch::Device device(options.device);
  if (device.is_cuda()) {
    if (!torch::cuda::is_available()) examples::fail("--device cuda needs a GPU and a CUDA build of LibTorch");
    device.set_index(static_cast<c10::DeviceIndex>(rank % torch::cuda::device_count()));
  }
  Worker(options, rank, device).serve_floor();
}

void be_rank(ls::World& world, const Options& options) {
  Worker worker(options, world.rank(), world.device());
  const auto offer = [&](std::string_view method, const auto&... policies) {
    if (method == options.method) worker.serve_trainer(world, policies...);
  };
  offer("plain");
  offer("sharded", ls::Sharded{});
  offer("bf16", ls::Autocast<torch::kBFloat16>{});
  offer("compress", ls::Compress<torch::kFloat16>{});
  offer("power-sgd", ls::PowerSGD{.rank = options.power_rank, .warmup = power_warmup});
  offer("local", ls::LocalSGD<ls::dynamic>{.period = options.period});
  offer("hierarchical", ls::HierarchicalSGD{.levels = {{.period = group_period, .group_size = world.local_size()},
                                                       {.period = options.period, .group_size = world.size()}}});
  offer("diloco", ls::DiLoCo<ls::dynamic>{.period = options.period});
  offer("streaming", ls::StreamingDiLoCo<ls::dynamic>{
                         .period = options.period, .fragments = options.fragments, .delay = options.delay});
}

}}  // namespace bench

int main(int argc, char** argv) {
  return examples::report_errors("bench_worker", [&] {
    bench::Options options;
    examples::Flags flags("One rank of a benchmark contender. Run examples/benchmarks/bench.py instead.");
    flags.choice(
        "--method", options.method,
        {"floor", "plain", "sharded", "bf16", "compress", "power-sgd", "local", "hierarchical", "diloco", "streaming"},
        "how to train");
    flags.choice("--model", options.model, {"mlp", "chain", "gpt", "cnn"}, "what to train");
    flags.choice("--device", options.device, {"cpu", "cuda"}, "the floor's device; a trainer follows LOCKSTEP_DEVICE");
    flags.number("--layers", options.layers, 1, "the model's depth");
    flags.number("--width", options.width, 1, "the model's width");
    flags.number("--batch", options.batch, 1, "examples in a batch");
    flags.number("--accumulate", options.accumulate, 1, "batches a step");
    flags.number("--period", options.period, 1, "steps between averages over all ranks");
    flags.number("--fragments", options.fragments, 1, "of StreamingDiLoCo");
    flags.number("--delay", options.delay, 0, "of StreamingDiLoCo");
    flags.number("--power-rank", options.power_rank, 1, "of PowerSGD");
    if (!flags.parse(argc, argv)) return 0;

    torch::set_num_threads(1);
    // A trainer gets what `launch` gives a user's program, its tuning of malloc included, and the floor does not.
    if (options.method != "floor")
      return lockstep::launch(argc, argv, [&](lockstep::World& world) { bench::be_rank(world, options); });
    bench::be_floor(options);
    return 0;
  });
}
