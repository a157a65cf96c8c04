// Extreme counts, and runs with very many models, groups or metric names. Work is counted, and never timed.
#include <ATen/record_function.h>

#include <fstream>

#include "support.hpp"

namespace limits {

/// The step on these counts, each with a mean gradient of 2, in 32 bits.
template <class... Policies>
double applied_with(const std::vector<double>& counts) {
  Pair pair(0, torch::kFloat32);
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  ls::Trainer<Pair, ls::Accumulate<2>, Policies...> trainer(world(), pair, optimizer);
  const auto result = trainer.step(ls::Window<double>(counts),
                                   [](Pair& p, double count) { return ls::LossSum{(p->w + 1) * (2 * count), count}; });
  CHECK(result.loss.template item<double>() == near(2, 1e-5));
  return -pair->w.item<double>();
}

/// Open descriptors, and mappings of shared memory.
std::ptrdiff_t held_by_process() {
  std::ptrdiff_t held = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) held += line.find("memfd:") != std::string::npos ? 1 : 0;
  return held;
}

std::int64_t work_done = 0;

struct CountedOptions : torch::optim::SGDOptions {
  using SGDOptions::SGDOptions;
  double get_lr() const override { return ++work_done, SGDOptions::get_lr(); }
};

/// The ATen calls and the readings of a rate, from building a trainer to the end of its first step, and the bytes sent.
std::pair<std::int64_t, std::int64_t> cost_of_groups(int count) {
  nn::ParameterList list;
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.reserve(count);
  for (int i = 0; i < count; ++i) list->append(torch::zeros({}, torch::requires_grad()));
  const std::vector<Tensor> weights = list->parameters();
  for (const Tensor& weight : weights) groups.emplace_back(std::vector{weight});
  torch::optim::SGD optimizer(groups, 1.0);
  for (int i = 0; i < count; ++i) optimizer.param_groups()[i].set_options(std::make_unique<CountedOptions>(i + 1));

  work_done = 0;
  const auto callback = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction&) { return ++work_done, std::unique_ptr<at::ObserverContext>(); }));
  const ls::Traffic traffic = traffic_of([&] {
    ls::Trainer<nn::ParameterList, ls::Schedule> trainer(world(), list, optimizer, ls::Schedule{ls::warmup(2)});
    trainer.step(by_rank(1.0, 3.0), [&](nn::ParameterList&, double x) { return torch::stack(weights).sum() * x; });
  });
  at::removeCallback(callback);
  CHECK(torch::stack(weights).equal(-torch::arange(1, count + 1, torch::kFloat32)));
  return {work_done, traffic.bytes};
}

}  // namespace limits

TEST_CASE("counts from 1e-30 to 1e30 give the right step in 32 bits") {
  const double small = 1e-30, large = 1e30;
  for (const auto& counts : std::vector<std::vector<double>>{
           {small}, {large}, {small, large}, {large, small}, {0, small}, {rank() == 0 ? small : large}}) {
    INFO(counts.front(), " to ", counts.back());
    CHECK(limits::applied_with<>(counts) == near(2, 1e-5));
    CHECK(limits::applied_with<ls::Sharded, ls::SyncEveryBatch, ls::GlobalSAM>(counts) == near(2, 1e-5));
    CHECK(limits::applied_with<ls::Compress<torch::kFloat16>>(counts) == near(2, 3e-3));
  }
}

TEST_CASE("any other count but 0 is an error, and changes nothing") {
  ls::World alone = ls::World::single();
  Probe<> probe(alone);
  for (const double count : {1e60, 2e30, 5e-31, 1e-46, 5e-324}) {
    const auto with_number = [](Pair& p, double c) { return ls::LossSum{p->w * c, c}; };
    const auto with_tensor = [](Pair& p, double c) {
      return ls::LossSum{p->w * c, torch::full({}, c, torch::kFloat64)};
    };
    CHECK_ERROR(probe.trainer.step(count, with_number), "count");
    CHECK_ERROR(probe.trainer.step(count, with_tensor), "count");
    CHECK_ERROR(probe.trainer.evaluate(std::vector{count}, with_number), "count");
  }
  probe.trainer.step(1.0, linear_loss);
  CHECK(probe.applied() == 1);
}

TEST_SUITE("two ranks slow") {
  TEST_CASE("500 trained models hold no descriptor and no shared memory once their trainers have ended") {
    std::vector<nn::Linear> kept;
    std::ptrdiff_t held = 0;
    for (int i = 0; i < 500; ++i) {
      if (i == 10) held = limits::held_by_process();
      torch::optim::SGD optimizer(kept.emplace_back(128, 128)->parameters(), 1.0);
      ls::Trainer<nn::Linear> trainer(world(), kept.back(), optimizer);
      trainer.step(by_rank(1.0, 3.0), [](nn::Linear& l, double x) { return (l->weight.sum() + l->bias.sum()) * x; });
    }
    CHECK(limits::held_by_process() <= held + 4);  // A peer may be slow to let go of the last few.
    for (const Tensor& weight : kept.front()->parameters())
      CHECK((!weight.grad().defined() || weight.grad().eq(2).all().item<bool>()));
  }

  TEST_CASE("10,000 optimizer groups cost ten times as much as 1,000") {
    const auto [work, bytes] = limits::cost_of_groups(1'000);
    const auto [more_work, more_bytes] = limits::cost_of_groups(10'000);
    CHECK(work > 1'000);
    CHECK(more_work <= 11 * work);
    CHECK(more_bytes <= 11 * bytes);
  }

  TEST_CASE("with a new metric name at each step, steps stop growing after 256 names") {
    Probe<> probe;
    const auto loss = [](Pair& p, int step) {
      ls::LossSum sum{p->w, 1, {{"always", rank(), 1}}};
      if (rank() == 1) sum.metrics.emplace_back("name " + std::to_string(1000 + step % 700), step, 1);
      return sum;
    };
    std::array<std::int64_t, 2> most_bytes{};
    bool right = true;
    for (int step = 0; step < 720; ++step) {
      ls::StepResult result;
      const ls::Traffic traffic = traffic_of([&] { result = probe.trainer.step(step, loss); });
      most_bytes[step / 360] = std::max(most_bytes[step / 360], traffic.bytes);
      right = right && result.metrics.size() == 2 && result.metrics.at("always").item<double>() == 0.5 &&
              result.metrics.rbegin()->second.item<double>() == step;
    }
    CHECK(right);
    CHECK(most_bytes[1] <= most_bytes[0]);
  }
}

TEST_SUITE("two ranks") {
  TEST_CASE("more than 256 metrics in one step are all reported") {
    Probe<> probe;
    const auto loss = [](Pair& p, int first) {
      ls::LossSum sum{p->w};
      for (int i = first; i < first + 300; ++i) sum.metrics.emplace_back(std::to_string(i), i, 1);
      return sum;
    };
    for (const int first : {0, 0, 50}) {
      const ls::StepResult result = probe.trainer.step(first + 100 * rank(), loss);
      CHECK(result.metrics.size() == 400);
      CHECK(std::all_of(result.metrics.begin(), result.metrics.end(), [](const auto& metric) {
        return metric.second.template item<double>() == std::stod(metric.first);
      }));
    }
  }
}
