// A fit() with a folder, for `bench.py recovery`. It either runs until it is killed, or times the rescue's upkeep.
#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "../common/report.hpp"
#include "models.hpp"

namespace bench { namespace {

namespace ls = lockstep;
using Net = std::shared_ptr<Model>;

struct Options {
  std::string folder;
  std::string model = "gpt";
  std::int64_t layers = 3, width = 96, batch = 8;
  std::int64_t save_every = 100;
  int rounds = 0;
};

/// Sees the end of each step without being a callback, which would cost a second meeting.
struct Observer {
  static constexpr ls::Hooks hooks{.after_step = true};
  void after_step(const ls::Step& step) const { see(step.steps()); }

  std::function<void(std::int64_t)> see;
};

class Job {
 public:
  Job(ls::World& world, const Options& options)
      : world_(world),
        options_(options),
        net_(make_model(options.model, options.layers, options.width)),
        adamw_(net_->parameters()),
        trainer_(world, net_, adamw_, Observer{[this](std::int64_t steps) { see(steps); }}),
        order_(world, 64 * options.batch, {.batch_size = options.batch}) {
    ls::seed(world, 0);
    data_ = net_->random_batch(order_.samples());
  }

  void run() {
    if (options_.rounds == 0) return fit({.checkpoint = options_.folder, .save_every = options_.save_every}, 1 << 30);
    for (int round = 0; round < options_.rounds; ++round) {
      for (const bool callback : {false, true}) {
        std::array<double, 2> seconds{};
        for (const bool rescue : {round % 2 == 0, round % 2 != 0}) seconds[rescue ? 1 : 0] = time(rescue, callback);
        examples::say(world_, R"({"callback": )", callback, R"(, "off": )", seconds[0], R"(, "on": )", seconds[1], "}");
      }
    }
  }

 private:
  void see(std::int64_t steps) {
    ends_.push_back(std::chrono::steady_clock::now());
    if (options_.rounds == 0)
      std::cout << examples::text(world_.rank(), ' ', ::getpid(), ' ', steps, '\n') << std::flush;
  }

  void fit(ls::FitOptions how, std::int64_t steps) {
    how.progress = false;
    how.steps = steps;
    const auto loss = [](Net& net, const auto& batch) {
      torch::rand({1000});  // As dropout would, so that the generator has to travel.
      return net->loss({batch[0], batch[1]});
    };
    trainer_.fit(order_, std::array{data_.x, data_.y}, loss, how);
  }

  /// The median time from one step's end to the next.
  double time(bool rescue, bool callback) {
    ls::FitOptions how{.checkpoint = examples::text(options_.folder, '/', trainer_.steps()), .save_every = 1 << 30};
    how.rescue = rescue;
    if (callback) how.on_step = [](ls::FitStep&) {};
    ends_.clear();
    fit(how, trainer_.steps() + 12);
    std::vector<double> gaps;
    for (std::size_t i = 3; i < ends_.size(); ++i)
      gaps.push_back(std::chrono::duration<double>(ends_[i] - ends_[i - 1]).count());
    std::ranges::sort(gaps);
    return gaps[gaps.size() / 2];
  }

  ls::World& world_;
  const Options& options_;
  Net net_;
  torch::optim::AdamW adamw_;
  ls::Trainer<Net, Observer> trainer_;
  ls::Sampler order_;
  Batch data_;
  std::vector<std::chrono::steady_clock::time_point> ends_;
};

}}  // namespace bench

int main(int argc, char** argv) {
  return examples::report_errors("bench_recovery", [&] {
    bench::Options options;
    examples::Flags flags("Trains with a folder. Run examples/benchmarks/bench.py recovery instead.");
    flags.string("--folder", "DIR", options.folder, "for checkpoints");
    flags.choice("--model", options.model, {"gpt", "mlp"}, "what to train");
    flags.number("--layers", options.layers, 1, "of the model");
    flags.number("--width", options.width, 1, "of the model");
    flags.number("--batch", options.batch, 1, "of each rank");
    flags.number("--save-every", options.save_every, 1, "steps between checkpoints");
    flags.number("--rounds", options.rounds, 0, "time so many; with 0, print rank, process and number of each step");
    if (!flags.parse(argc, argv)) return 0;
    return lockstep::launch(argc, argv, [&](lockstep::World& world) { bench::Job(world, options).run(); });
  });
}
