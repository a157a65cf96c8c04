// Ranks that drift apart get an error, without LOCKSTEP_VERIFY.
#include "bare_runner.hpp"
#include "late_backend.hpp"

namespace drift {

/// Trains a pair, changes it on rank 1 after `changed_at` steps, and returns the step that throws, or 0.
template <class... Policies>
std::int64_t step_of_error(std::int64_t changed_at, const auto& change) {
  late::World on;
  Probe<Policies...> probe(on.world);
  const std::string error = error_of([&] {
    while (probe.trainer.steps() < changed_at + 40) {
      if (probe.trainer.steps() == changed_at) change(probe);
      probe.trainer.step(1.0 + rank(), linear_loss);
    }
  });
  if (error == "no error") return 0;
  CHECK_MESSAGE(error.find("the replicas differ") != std::string::npos, error);
  return probe.trainer.steps() + 1;
}

void shift(const Tensor& tensor) { tensor.detach().add_(rank()); }

}  // namespace drift

TEST_SUITE("two ranks slow") {
  TEST_CASE("the interval between checks of the weights has a cap") {
    CHECK(drift::step_of_error<>(3060, [](Probe<>& probe) { drift::shift(probe.pair->w); }) == 3072);
  }
}

TEST_SUITE("two ranks") {
  TEST_CASE("weights that differ are found at growing intervals, and at once after a change of layout") {
    using drift::shift, drift::step_of_error;
    CHECK(step_of_error<>(11, [](Probe<>&) {}) == 0);
    CHECK(step_of_error<>(11, [](Probe<>& probe) { shift(probe.pair->w); }) == 16);
    CHECK(step_of_error<>(9, [](Probe<>& probe) { shift(probe.pair->v.requires_grad_(false)); }) == 10);
    CHECK(step_of_error<>(9, [](Probe<>& probe) { probe.pair->v.set_data(torch::full({3}, 1.0 * rank())); }) == 10);
    using Rounds = ls::DiLoCo<3>;
    CHECK(step_of_error<Rounds>(9, [](Probe<Rounds>&) {}) == 0);
    CHECK(step_of_error<Rounds>(9, [](Probe<Rounds>& probe) { shift(probe.pair->w); }) == 12);
  }

  TEST_CASE("a forward that writes to a weight by its own data is an error, which sharding does not hide") {
    const auto check = [](auto&& probe) {
      const auto writes = [](Pair& pair, double x) { return pair->w.detach().add_(x), linear_loss(pair, x); };
      const auto two_steps = [&](double x) { probe.trainer.step(x, writes), probe.trainer.step(x, writes); };
      two_steps(1.0);
      CHECK_ERROR(two_steps(1.0 + rank()), "the replicas differ");
    };
    late::World first, second, third;
    check(Probe<>(first.world));
    check(Probe<ls::Sharded>(second.world));
    check(Probe<ls::Sharded, ls::GlobalSAM>(third.world));
  }

  TEST_CASE("the check before a save covers weights, optimizer state and averages, and leaves the world working") {
    using Run = BareRunner<ls::Ema>;
    const auto error_after = [](const std::function<Tensor(Run&)>& victim) {
      Run run(ls::Ema{0.5});
      run.step();
      run.runner.check_replicas();
      drift::shift(victim(run));
      return error_of([&] { run.runner.check_replicas(); });
    };
    const auto moment = [](Run& run) {
      return static_cast<torch::optim::AdamParamState&>(*run.optimizer.state()[run.pair->v.unsafeGetTensorImpl()])
          .exp_avg();
    };
    const auto average = [](Run& run) { return run.policies.get<ls::Ema>().state.averages[0]; };
    CHECK(error_after([](Run& run) { return run.pair->v; }).find("parameter v") != std::string::npos);
    CHECK(error_after(moment).find("optimizer's state for v") != std::string::npos);
    CHECK(error_after(average).find("Ema's state for w") != std::string::npos);

    BareRunner<ls::LocalSGD<2>> local;
    for (int step = 0; step < 3; ++step) {
      local.step();
      CHECK_NOTHROW(local.runner.check_replicas());
    }
  }

  TEST_CASE("a Frozen model starts from rank 0's weights and buffers, and is compared from then on") {
    late::World on;
    Pair student, teacher(1 + rank());
    const Tensor table = teacher->register_buffer("table", torch::full({2}, 5.0 + rank()));
    torch::optim::SGD optimizer(student->parameters(), 1.0);
    ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> trainer(on.world, {student, teacher}, optimizer);
    CHECK(flat({teacher->w, table}).equal(torch::tensor({1.0, 5.0, 5.0}, torch::kFloat64)));
    drift::shift(teacher->v);
    CHECK_ERROR(trainer.step(1.0, [](Pair& s, Pair& t, double) { return s->w * t->v; }), "frozen parameter 1.v");
  }

  TEST_CASE("a Frozen model that is in the middle of another trainer's round is neither copied nor compared") {
    Probe<ls::LocalSGD<4>> other;
    other.trainer.step(1.0 + rank(), linear_loss);
    Pair student;
    torch::optim::SGD optimizer(student->parameters(), 1.0);
    ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> trainer(world(), {student, other.pair}, optimizer);
    trainer.step(1.0, [](Pair& s, Pair& t, double) { return s->w * t->w; });
    CHECK(other.applied() == 1 + rank());
    CHECK(student->w.item<double>() == 1.5);
  }

  TEST_CASE("summing a buffer that the step has copied is an error that names LocalBuffers") {
    const auto counted = []<class... Policies>(Policies... settings) {
      Pair router;
      const Tensor counts = router->register_buffer("counts", torch::zeros({2}));
      torch::optim::SGD optimizer(router->parameters(), 1.0);
      ls::Trainer<Pair, Policies...> trainer(world(), router, optimizer, settings...);
      const auto loss = [&](Pair& p, double x) {
        if (p->is_training()) counts[rank()].add_(3);
        return p->w * x;
      };
      trainer.step(1.0, loss);
      trainer.evaluate(std::vector{1.0}, loss);
      if constexpr (sizeof...(Policies) == 0) {
        CHECK_ERROR(world().sum(counts), "LocalBuffers");
        CHECK_ERROR(world().mean(counts[1]), "LocalBuffers");
        CHECK_ERROR(world().group().all_reduce(counts, "the counts").wait(), "LocalBuffers");
        const std::vector<std::int64_t> bounds{0, 1, 2};
        CHECK_ERROR(world().group().reduce_scatter(counts, bounds, "the counts").wait(), "LocalBuffers");
        counts.zero_()[rank()].add_(3);
      }
      return world().sum(counts);
    };
    CHECK(counted().equal(torch::full({2}, 3.0)));
    CHECK(counted(ls::LocalBuffers{.names = {"counts"}}).equal(torch::full({2}, 3.0)));
  }

  TEST_CASE("statistics that each rank has recalibrated are no copies") {
    const torch::nn::BatchNorm1d recalibrated(torch::nn::BatchNorm1dOptions(1).momentum(1.0)), other(1);
    torch::nn::Sequential net(recalibrated, other);
    torch::optim::SGD optimizer(net->parameters(), 1.0);
    ls::Trainer<torch::nn::Sequential> trainer(world(), net, optimizer);
    trainer.step(torch::ones({2, 1}), [](auto& n, const Tensor& x) { return n->forward(x).sum(); });
    CHECK_ERROR(world().mean(recalibrated->running_mean), "LocalBuffers");
    recalibrated.ptr()->forward(torch::full({2, 1}, 4.0 * rank()));
    CHECK(world().mean(recalibrated->running_mean).item<double>() == 2);
    CHECK_ERROR(world().mean(other->running_mean), "LocalBuffers");
  }
}
