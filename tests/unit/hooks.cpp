// User policies, Ema and Schedule.
#include "support.hpp"

namespace hooks {

template <char Name>
struct Diary {
  static constexpr ls::Hooks hooks{.before_update = true, .after_step = true};
  std::string* entries = nullptr;
  bool approve = true;

  bool before_update(const ls::Step& step) const {
    *entries += Name + std::to_string(step.gradients().at(0).tensor.item<int>()) + " ";
    return approve;
  }
  void after_step(const ls::Step& step) const {
    *entries += Name + std::string(step.result().skipped ? "-" : "+") + std::to_string(step.steps()) + " ";
  }
};

}  // namespace hooks

TEST_CASE("hooks run in the order written, see the final gradient, and any rank may veto") {
  std::string entries;
  using A = hooks::Diary<'a'>;
  using B = hooks::Diary<'b'>;
  Probe<B, ls::ClipNorm, A> probe(world(), A{&entries}, B{&entries}, ls::ClipNorm{.max_norm = 3.5});
  probe.trainer.step(10.0, linear_loss);
  probe.trainer.policy<B>().approve = rank() != world().size() - 1;
  CHECK(probe.trainer.step(2.5, linear_loss).skipped);
  probe.trainer.step(ls::Window<double>{}, linear_loss);
  CHECK(entries == "b3 a3 b+1 a+1 b2 a2 b-2 a-2 b-3 a-3 ");
  CHECK(probe.applied() == near(3.5, 1e-6));
}

TEST_CASE("Ema starts at the first weights, ignores skipped steps, and swaps in for a while") {
  Probe<ls::Ema> probe(world(), ls::Ema{.decay = 0.75});
  probe.trainer.step(4.0, linear_loss);
  probe.trainer.step(ls::Window<double>{}, linear_loss);
  probe.trainer.step(4.0, linear_loss);
  {
    const auto guard = probe.trainer.policy<ls::Ema>().swap_in();
    CHECK(probe.applied() == near(0.75 * 1 + 0.25 * 8));
    CHECK_ERROR(probe.trainer.save("unused"), "swapped in");
  }
  CHECK(probe.applied() == near(8));
}

TEST_CASE("Ema keeps 32 bits for a 16-bit model") {
  Pair pair(1, torch::kBFloat16);
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  ls::Trainer<Pair, ls::Ema> trainer(world(), pair, optimizer, ls::Ema{.decay = 0.999});
  trainer.step(-1.0, linear_loss);
  CHECK(trainer.policy<ls::Ema>().state.averages[0].item<double>() == near(1.001, 1e-6));
}

TEST_CASE("a schedule follows the steps, at any world size, from each group's own rate") {
  Pair pair;
  std::vector<torch::optim::OptimizerParamGroup> groups{{{pair->w}}, {{pair->v}}};
  torch::optim::SGD optimizer(groups, 1.0);
  optimizer.param_groups()[1].options().set_lr(4);
  ls::Trainer<Pair, ls::Schedule> trainer(world(), pair, optimizer, ls::Schedule{ls::linear(10)});
  trainer.fit(std::vector(5, 1.0), linear_loss);
  CHECK(optimizer.param_groups()[0].options().get_lr() == 0.5);
  CHECK(optimizer.param_groups()[1].options().get_lr() == 2);
  CHECK(pair->w.item<double>() == near(-(1 + 0.9 + 0.8 + 0.7 + 0.6)));
}

TEST_CASE("the schedule helpers") {
  const auto factor = ls::warmup(4, ls::cosine(10, 0.2));
  CHECK(factor(0) == 0.25);
  CHECK(factor(3) == 1);
  CHECK(factor(4) == 1);
  CHECK(factor(9) == near(0.6));
  CHECK(factor(100) == near(0.2));
  CHECK(ls::warmup(2)(50) == 1);
  CHECK_ERROR(ls::linear(0), "linear needs 1 step or more");
}

TEST_CASE("a schedule need not know the step after the last") {
  const std::vector factors{1.0, 0.5};
  Probe<ls::Schedule> probe(world(), ls::Schedule{[&](std::int64_t step) { return factors.at(step); }});
  probe.trainer.fit(factors, linear_loss);
  CHECK(probe.applied() == near(1.25));
}

TEST_CASE("swapped-in averages are never averaged in place of the weights") {
  ls::World alone = ls::World::single();
  Probe<ls::LocalSGD<2>, ls::Ema> probe(alone, ls::Ema{.decay = 0.5});
  probe.trainer.step(1.0, linear_loss);
  const auto guard = probe.trainer.policy<ls::Ema>().swap_in();
  CHECK_ERROR(probe.trainer.synchronize(), "synchronize before you swap");
}
