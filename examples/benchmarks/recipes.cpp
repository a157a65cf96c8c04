// Measures Muon's update with and without sharding, or a GPT's step with and without recomputation, or Publish, for
// `bench.py recipes`. The two take turns, and rank 0 prints a line of JSON for each turn.
#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "../common/report.hpp"
#include "../gpt/model.hpp"
#include "counting_allocator.hpp"

namespace bench { namespace {

namespace ls = lockstep;
using torch::Tensor;

struct Options {
  std::string measure = "muon";
  gpt::Shape shape;
  std::int64_t batch = 1;
  int rounds = 5;
};

/// Its blocks' matrices alone are trained, by Muon.
template <class... Policies>
class MuonRun {
 public:
  MuonRun(ls::World& world, const Options& options) : world_(world), model_(matrices_only(options.shape)) {}

  /// The seconds of the slowest rank's update.
  double step() {
    const double before = trainer_.timing().update;
    trainer_.step(0, [](gpt::Gpt& model, int) {
      Tensor total = torch::zeros({});
      for (const Tensor& matrix : model->hidden_matrices()) total = total + (matrix * torch::randn_like(matrix)).sum();
      return total;
    });
    return std::ranges::max(world_.gather(trainer_.timing().update - before));
  }

 private:
  static gpt::Gpt matrices_only(const gpt::Shape& shape) {
    gpt::Gpt model(shape);
    for (const Tensor& weight : model->parameters()) weight.requires_grad_(false);
    for (const Tensor& matrix : model->hidden_matrices()) matrix.requires_grad_(true);
    return model;
  }

  ls::World& world_;
  gpt::Gpt model_;
  ls::Muon muon_{model_->hidden_matrices()};
  ls::Trainer<gpt::Gpt, Policies...> trainer_{world_, model_, muon_};
};

void measure_muon(ls::World& world, const Options& options) {
  MuonRun<> whole(world, options);
  MuonRun<ls::Sharded> sharded(world, options);
  for (int round = 0; round <= options.rounds; ++round) {
    const double plain = whole.step(), other = sharded.step();
    if (round > 0) examples::say(world, R"({"seconds": [)", plain, ", ", other, "]}");
  }
}

class GptRun {
 public:
  GptRun(ls::World& world, const Options& options, bool recompute)
      : model_(options.shape),
        trainer_(world, model_, optimizer_),
        tokens_(torch::randint(gpt::vocabulary, {options.batch, options.shape.context + 1}, torch::kLong)) {
    if (recompute) model_->recompute_blocks();
  }

  /// The peak counts all that the step allocates: activations, and their gradients and the weights' on the way back.
  void step() {
    const double before = trainer_.timing().total;
    std::int64_t live = 0;
    trainer_.step(tokens_, [&](gpt::Gpt& model, const Tensor& rows) {
      live = CountingAllocator::live_bytes();
      CountingAllocator::reset_peak();
      return torch::cross_entropy_loss(model(rows.slice(1, 0, -1)).flatten(0, 1), rows.slice(1, 1).flatten());
    });
    seconds = trainer_.timing().total - before;
    bytes = CountingAllocator::peak_bytes() - live;
  }

  double seconds = 0;
  std::int64_t bytes = 0;

 private:
  gpt::Gpt model_;
  torch::optim::AdamW optimizer_{model_->parameters()};
  ls::Trainer<gpt::Gpt> trainer_;
  Tensor tokens_;
};

void measure_recompute(ls::World& world, const Options& options) {
  GptRun plain(world, options, /*recompute=*/false), other(world, options, /*recompute=*/true);
  for (int round = 0; round <= options.rounds; ++round) {
    plain.step();
    other.step();
    if (round == 0) continue;
    examples::say(world, R"({"seconds": [)", plain.seconds, ", ", other.seconds, R"(], "bytes": [)", plain.bytes, ", ",
                  other.bytes, "]}");
  }
}

/// A plain copy of the weights, beside all of a step under Publish that is not a pass or the update.
void measure_publish(ls::World& world, const Options& options) {
  gpt::Gpt model(options.shape);
  torch::optim::SGD sgd(model->parameters(), 0.1);
  ls::Trainer<gpt::Gpt, ls::Publish> trainer(world, model, sgd);
  const ls::NamedTensors weights = ls::named_tensors(model);
  const ls::Tensors copies = ls::wide_copies(weights);
  const auto rest = [&timing = trainer.timing()] {
    return timing.total - timing.forward - timing.backward - timing.update;
  };
  for (int round = -2; round < options.rounds; ++round) {
    const double before = rest();
    trainer.step(0, [](gpt::Gpt& net, int) { return net(torch::zeros({1, 8}, torch::kLong)).mean(); });
    const torch::NoGradGuard no_grad;
    const auto start = std::chrono::steady_clock::now();
    at::_foreach_copy_(copies, ls::tensors_of(weights));
    const std::chrono::duration<double> copy = std::chrono::steady_clock::now() - start;
    if (round >= 0) examples::say(world, R"({"seconds": [)", copy.count(), ", ", rest() - before, "]}");
  }
}

}}  // namespace bench

int main(int argc, char** argv) {
  return examples::report_errors("bench_recipes", [&] {
    bench::Options options;
    examples::Flags flags("Measures Muon or recomputation. Run examples/benchmarks/bench.py recipes instead.");
    flags.choice("--measure", options.measure, {"muon", "recompute", "publish"}, "what to measure");
    flags.number("--layers", options.shape.layers, 1, "transformer blocks");
    flags.number("--width", options.shape.width, gpt::head_width, "the model's width, a multiple of 32");
    flags.number("--context", options.shape.context, 1, "tokens in a sequence");
    flags.number("--batch", options.batch, 1, "sequences in a batch");
    flags.number("--rounds", options.rounds, 1, "turns for each, after one to warm up");
    if (!flags.parse(argc, argv)) return 0;
    if (options.shape.width % gpt::head_width != 0) examples::fail("--width must be a multiple of ", gpt::head_width);

    if (options.measure == "recompute") bench::CountingAllocator::install();
    torch::set_num_threads(1);
    return lockstep::launch(argc, argv, [&](lockstep::World& world) {
      lockstep::seed(world, 0);
      if (options.measure == "publish") return bench::measure_publish(world, options);
      (options.measure == "muon" ? bench::measure_muon : bench::measure_recompute)(world, options);
    });
  });
}
