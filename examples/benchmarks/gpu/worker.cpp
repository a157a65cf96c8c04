// Times one C++ contender on one work, for compare.py, and prints a line of JSON.
#include <ATen/autocast_mode.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <lockstep/lockstep.hpp>

#include <chrono>
#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "../../common/flags.hpp"
#include "models.hpp"

namespace bench::gpu { namespace {

namespace ls = lockstep;

constexpr double rate = 3e-4;

struct Options {
  Work work;
  std::string method = "lockstep";
  std::string device = "cuda";
  std::string file;
  bool capture = false;
  int compared = 12;
  int warmup = 28;
  int rounds = 5;
  int steps = 20;

  torch::Device place() const { return device == "cuda" ? torch::Device(torch::kCUDA, 0) : torch::kCPU; }
};

/// `step` trains on a batch, and returns its loss.
void measure(const Options& options, c10::function_ref<torch::Tensor(const Batch&)> step) {
  const bool on_gpu = options.place().is_cuda();
  const std::vector<Batch> batches = make_batches(options.work, options.place());
  std::size_t next = 0;
  const auto run = [&](int steps) {
    torch::Tensor loss;
    for (int i = 0; i < steps; ++i) loss = step(batches[next++ % batches.size()]);
    if (on_gpu) torch::cuda::synchronize();
    return loss;
  };

  std::string out = examples::text(R"({"loss": )", run(options.compared).item<double>(), R"(, "seconds": [)");
  run(options.warmup);
  for (int round = 0; round < options.rounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    run(options.steps);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    out += examples::text(round > 0 ? ", " : "", elapsed.count() / options.steps);
  }
  c10::CachingDeviceAllocator::DeviceStats memory;
  if (on_gpu) memory = c10::getDeviceAllocator(torch::kCUDA)->getDeviceStats(0);
  std::cout << out << R"(], "allocated": )" << memory.allocated_bytes[0].peak << R"(, "reserved": )"
            << memory.reserved_bytes[0].peak << "}\n";
}

/// The loop that one would write by hand, with the kernel that the trainer uses for AdamW.
void plain_loop(const Options& options) {
  const std::shared_ptr<Model> model = make_model(options.work, options.place());
  const std::vector<torch::Tensor> weights = model->parameters();
  std::vector<torch::Tensor> means, squares;
  for (const torch::Tensor& weight : weights) {
    means.push_back(torch::zeros_like(weight));
    squares.push_back(torch::zeros_like(weight));
  }
  const std::vector<torch::Tensor> counts(weights.size(), torch::zeros({}, options.place()));
  const torch::optim::AdamWOptions adam(rate);
  const torch::DeviceType device = options.place().type();
  at::autocast::set_autocast_dtype(device, torch::kBFloat16);

  measure(options, [&](const Batch& batch) {
    at::autocast::set_autocast_enabled(device, options.work.is_gpt());
    const torch::Tensor loss = model->loss(batch);
    at::autocast::set_autocast_enabled(device, false);
    at::autocast::clear_cache();
    loss.backward();

    const torch::NoGradGuard no_grad;
    std::vector<torch::Tensor> gradients;
    gradients.reserve(weights.size());
    for (const torch::Tensor& weight : weights) gradients.push_back(std::exchange(weight.mutable_grad(), {}));
    counts[0].add_(1);
    at::_fused_adamw_(weights, gradients, means, squares, {}, counts, rate, std::get<0>(adam.betas()),
                      std::get<1>(adam.betas()), adam.weight_decay(), adam.eps(), /*amsgrad=*/false,
                      /*maximize=*/false);
    return loss.detach();
  });
}

template <class... Policies, class Net>
void train(const Options& options, const Net& net, const auto& loss) {
  ls::World world = ls::World::single(options.place());
  torch::optim::AdamW optimizer(ls::parameters(net), rate);
  if (options.capture) {
    ls::Trainer<Net, ls::Capture, Policies...> trainer(world, net, optimizer);
    measure(options, [&](const Batch& batch) { return trainer.step(batch, loss).loss; });
  } else {
    ls::Trainer<Net, Policies...> trainer(world, net, optimizer);
    measure(options, [&](const Batch& batch) { return trainer.step(batch, loss).loss; });
  }
}

void contend(const Options& options) {
  if (options.method == "plain") return plain_loop(options);
  if (options.method == "exported") {
    return train(options, ls::Exported(options.file, options.place()),
                 [](ls::Exported& net, const Batch& batch) { return net(batch.x, batch.y); });
  }
  const std::shared_ptr<Model> model = make_model(options.work, options.place());
  const auto loss = [](std::shared_ptr<Model>& net, const Batch& batch) { return net->loss(batch); };
  if (options.work.is_gpt()) return train<ls::Autocast<torch::kBFloat16>>(options, model, loss);
  train(options, model, loss);
}

}}  // namespace bench::gpu

int main(int argc, char** argv) {
  return examples::report_errors("bench_gpu", [&] {
    bench::gpu::Options options;
    examples::Flags flags("One contender of the GPU benchmark. Run examples/benchmarks/gpu/compare.py instead.");
    flags.choice("--method", options.method, {"plain", "lockstep", "exported"}, "how to train");
    flags.toggle("--capture", options.capture, "add ls::Capture");
    flags.string("--file", "PATH", options.file, "the exported model");
    flags.choice("--device", options.device, {"cpu", "cuda"}, "where to train");
    flags.choice("--model", options.work.model, {"mlp", "gpt", "llama", "resnet"}, "the last two must be exported");
    flags.number("--layers", options.work.layers, 1, "the model's depth");
    flags.number("--width", options.work.width, 1, "the model's width");
    flags.number("--batch", options.work.batch, 1, "examples in a batch");
    flags.number("--length", options.work.length, 0, "an example's tokens, or the side of its image");
    flags.number("--classes", options.work.classes, 0, "different tokens or labels");
    flags.number("--compared", options.compared, 1, "steps before the loss is read");
    flags.number("--warmup", options.warmup, 1, "further steps before the timing");
    flags.number("--rounds", options.rounds, 0, "how often to time");
    flags.number("--steps", options.steps, 1, "steps in a round");
    if (flags.parse(argc, argv)) bench::gpu::contend(options);
    return 0;
  });
}
