// Schedule and ReduceOnPlateau, beside the user's own changes and across resumes.
#include "lockstep/checkpoint/members.hpp"
#include "warnings.hpp"

namespace rates {

/// Takes a step, and returns the rate that it applied.
double next_rate(auto& probe) {
  const double before = probe.applied();
  probe.trainer.step(1.0, linear_loss);
  return probe.applied() - before;
}

void scale_rate(auto& probe, double factor) {
  auto& options = probe.optimizer.param_groups()[0].options();
  options.set_lr(options.get_lr() * factor);
}

/// The rate of each step, where the step is followed by one observation, and then by a restart.
template <class... Policies>
std::vector<double> after_observing(const std::vector<double>& values, auto... settings) {
  const SharedFolder folder;
  std::vector<double> applied;
  for (const double value : values) {
    Probe<ls::ReduceOnPlateau, Policies...> probe(world(), settings...);
    probe.trainer.resume(folder.path);
    applied.push_back(std::round(next_rate(probe) * 1e9) / 1e9);
    probe.trainer.template policy<ls::ReduceOnPlateau>().observe(value);
    probe.trainer.save(folder.path);
  }
  return applied;
}

}  // namespace rates

TEST_CASE("step_decay goes on where it was after each restart") {
  const SharedFolder folder;
  for (int life = 0; life < 4; ++life) {
    Probe<ls::Schedule> probe(world(), ls::Schedule{ls::step_decay(3, 0.5)});
    probe.trainer.resume(folder.path);
    for (const int step : {2 * life, 2 * life + 1}) CHECK(rates::next_rate(probe) == near(std::pow(0.5, step / 3)));
    probe.trainer.save(folder.path);
  }
  CHECK_ERROR(ls::step_decay(0, 0.5), "step_decay");
}

TEST_CASE("a change of the rate from outside rescales the schedule, before a save and after a resume") {
  const SharedFolder folder;
  Probe<ls::Schedule> probe(world(), ls::Schedule{ls::warmup(2)});
  CHECK(rates::next_rate(probe) == near(0.5));
  CHECK(rates::next_rate(probe) == near(1));
  rates::scale_rate(probe, 0.5);
  probe.trainer.save(folder.path);
  rates::scale_rate(probe, 0.5);
  CHECK(rates::next_rate(probe) == near(0.25));
  CHECK(rates::next_rate(probe) == near(0.25));

  Probe<ls::Schedule> resumed(world(), ls::Schedule{ls::warmup(2)});
  resumed.trainer.load(folder.path);
  rates::scale_rate(resumed, 0.5);
  CHECK(rates::next_rate(resumed) == near(0.25));
}

TEST_CASE("a group that is added to the first of two optimizers gets its own schedule, with or without a load") {
  using torch::optim::SGD;
  const SharedFolder folder;
  for (const bool loads : {false, true}) {
    Pair pair;
    const Tensor added = pair->register_parameter("added", torch::zeros({}, torch::kFloat64), false);
    SGD first(std::vector{pair->w}, 1.0), second(std::vector{pair->v}, 0.5);
    ls::Trainer<Pair, ls::Schedule> trainer(world(), pair, ls::optimizers(first, second), ls::Schedule{ls::warmup(4)});
    trainer.step(1.0, linear_loss);
    ls::add_group(first, {added.requires_grad_()}, torch::optim::SGDOptions(0.01));
    if (loads) {
      trainer.save(folder.path);
      trainer.load(folder.path);
    }
    for (int step = 0; step < 3; ++step) trainer.step(1.0, linear_loss);
    CHECK(first.param_groups()[0].options().get_lr() == 1);
    CHECK(first.param_groups()[1].options().get_lr() == 0.01);
    CHECK(second.param_groups()[0].options().get_lr() == 0.5);
  }
}

TEST_CASE("a schedule comes back from a factor of 0, and a new one keeps the starting rates") {
  Probe<ls::Schedule> probe(world(), ls::Schedule{[](std::int64_t step) { return step == 1 ? 0.0 : 0.5; }});
  for (const double rate : {0.5, 0.0, 0.5}) CHECK(rates::next_rate(probe) == near(rate));
  probe.trainer.policy<ls::Schedule>() = ls::Schedule{ls::linear(4)};
  for (const double rate : {0.25, 0.0}) CHECK(rates::next_rate(probe) == near(rate));
  probe.trainer.policy<ls::Schedule>() = ls::Schedule{ls::linear(10)};
  CHECK(rates::next_rate(probe) == near(0.5));
}

TEST_CASE("a schedule that starts from a rate of 0 is an error") {
  ls::World alone = ls::World::single();
  Pair pair;
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  const auto train = [&] {
    ls::Trainer<Pair, ls::Schedule> trainer(alone, pair, optimizer, ls::Schedule{ls::linear(3)});
    trainer.fit(std::vector(3, 1.0), linear_loss);
  };
  train();
  CHECK_ERROR(train(), "Schedule starts from a learning rate of 0");
}

TEST_CASE("a schedule that is resumed with another rate in the code starts from that, and stays with it") {
  const SharedFolder folder;
  for (const auto& [step, scale] : {std::pair{0, 1.0}, {1, 0.1}, {2, 0.1}, {3, 1.0}}) {
    Probe<ls::Schedule> probe(world(), ls::Schedule{ls::linear(8)});
    rates::scale_rate(probe, scale);
    probe.trainer.resume(folder.path);
    CHECK(rates::next_rate(probe) == near(scale * (1 - step / 8.0)));
    probe.trainer.save(folder.path);
  }
}

TEST_CASE("a load goes back to the saved rate, unless the program has just set another") {
  const SharedFolder folder;
  Probe<> probe;
  rates::next_rate(probe);
  probe.trainer.save(folder.path);
  rates::scale_rate(probe, 0.5);
  rates::next_rate(probe);
  probe.trainer.load(folder.path);
  CHECK(rates::next_rate(probe) == near(1));
  rates::scale_rate(probe, 0.25);
  warnings::check_warns("the optimizer's lr = 1, but this run has 0.25", [&] { probe.trainer.load(folder.path); });
  CHECK(rates::next_rate(probe) == near(0.25));
}

TEST_CASE("LibTorch's StepLR goes on where it was once it is in the checkpoint") {
  const SharedFolder folder;
  for (int step = 0; step < 7; ++step) {
    Probe<> probe;
    torch::optim::StepLR scheduler(probe.optimizer, 3, 0.5);
    probe.trainer.checkpoint_with("scheduler", scheduler);
    probe.trainer.resume(folder.path);
    scheduler.step();
    CHECK(rates::next_rate(probe) == near(std::pow(0.5, step / 3)));
    probe.trainer.save(folder.path);
  }
}

TEST_CASE("a scheduler is no part of a model's identity, which would be a new one to remember at each save") {
  Probe<> probe;
  torch::optim::StepLR scheduler(probe.optimizer, 3, 0.5);
  ls::detail::SavedModule model{ls::detail::Model(probe.pair)};
  ls::detail::SavedScheduler count(scheduler);
  CHECK(ls::detail::identity_of({{"", &model}, {"scheduler", &count}}).size() == probe.pair->parameters().size());
}

TEST_CASE("ReduceOnPlateau follows PyTorch's rule, with a restart after every observation") {
  using rates::after_observing, ls::ReduceOnPlateau;
  using Rates = std::vector<double>;
  CHECK(after_observing({5, 5, 4, 4, 4, 4, 4, 0}, ReduceOnPlateau{.factor = 0.5, .patience = 1}) ==
        Rates{1, 1, 1, 1, 1, 0.5, 0.5, 0.25});
  CHECK(after_observing({10, 9.5, 8.9, NAN, 0}, ReduceOnPlateau{.factor = 0.5, .patience = 0, .threshold = 0.1}) ==
        Rates{1, 1, 0.5, 0.5, 0.25});
  CHECK(after_observing({1, 1, 1, 1, 1, 1},
                        ReduceOnPlateau{.factor = 0.5, .patience = 0, .cooldown = 1, .min_lr = 0.3}) ==
        Rates{1, 1, 0.5, 0.5, 0.3, 0.3});
  CHECK(after_observing({1, 2, 1, 0}, ReduceOnPlateau{.patience = 0, .maximize = true}) == Rates{1, 1, 1, 0.1});
  CHECK(after_observing<ls::Schedule>({1, 1, 0, 0}, ReduceOnPlateau{.factor = 0.5, .patience = 0},
                                      ls::Schedule{ls::linear(4)}) == Rates{1, 0.75, 0.25, 0.125});
  CHECK_ERROR(Probe<ReduceOnPlateau>(world(), ReduceOnPlateau{.factor = 1.5}), "factor");
}
