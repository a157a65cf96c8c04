// Capture, with a double in place of CUDA graphs. It must give the bits of the run without it.
#include <lockstep/capture/replay_check.hpp>

#include <set>
#include <thread>

#include "capture_cases.hpp"
#include "cudnn_stand_in.hpp"
#include "recording_double.hpp"

namespace capture {

using namespace capture_tests;

struct Inner {
  Tensor pair[2];
  std::vector<std::vector<Tensor>> ragged;
};

struct Outer {
  std::tuple<Tensor, std::pair<Tensor, Tensor>> tuple;
  torch::data::Example<> example;
  torch::data::TensorExample bare{Tensor()};
  Inner inner;
  std::array<Tensor, 1> array;
  Tensor absent;
};

inline Tensor number(double value) { return torch::full({}, value, torch::kFloat64); }

inline int calls = 0;
inline double host = 1;
inline Tensor once(Pair& pair, const Tensor& x) { return ++calls, pair->w * x; }
inline Tensor twice(Pair& pair, const Tensor& x) { return ++calls, pair->w * x * 2; }

/// A rank on its own, which goes on after an error.
struct Alone {
  void steps(int count, const auto& loss, const Tensor& x = number(1)) {
    for (int i = 0; i < count; ++i) probe.trainer.step(x, loss);
  }

  recording::OnTheCpu recorder;
  ls::World world = ls::World::single();
  Probe<ls::Capture> probe{world};
};

/// Three passes warm up, and all replays of the next 32 steps are checked. Then the next check is 53 replays away.
inline constexpr int settled = 3 + 32;

/// How many graphs `work` replays. A pass has two.
inline std::int64_t replays_in(const std::function<void()>& work) {
  const std::int64_t before = recording::replays;
  work();
  return recording::replays - before;
}

TEST_CASE("Capture gives the bits of the run without it") {
  const recording::OnTheCpu recorder;
  CHECK(replays_in([] { compare_mixes(torch::kCPU, 0); }) > 0);
}

TEST_CASE("Capture resumes bit for bit, though it warms up and checks at other steps") {
  const recording::OnTheCpu recorder;
  compare_resumed(torch::kCPU, 0);
}

TEST_CASE("Capture does nothing on the CPU") {
  Probe<ls::Capture> probe;
  calls = 0;
  for (int i = 0; i < 9; ++i) probe.trainer.step(number(1), once);
  CHECK(calls == 9);
  CHECK(probe.applied() == near(9));
}

TEST_CASE("Capture runs the loss only to warm up, to record, to check and to evaluate") {
  Alone alone;
  calls = 0;
  for (int i = 1; i <= 100; ++i) alone.steps(1, once, number(i));
  CHECK(calls == settled + 1 + 1);  // The recording, and one later check.
  CHECK(alone.probe.applied() == 50 * 101);
  alone.probe.trainer.evaluate(std::vector{number(1)}, twice);  // It confirms the replays.
  calls = 0;
  CHECK(replays_in([&] { alone.probe.trainer.evaluate(std::vector{number(1), number(2)}, once); }) == 0);
  CHECK(calls == 2);
  CHECK(replays_in([&] { alone.steps(1, once); }) == 2);
}

TEST_CASE("Capture's checks are at most 97 replays apart, and meet every phase of a short period") {
  ls::detail::CheckCalendar calendar;
  std::vector<std::int64_t> checked;
  for (std::int64_t step = 0; step < 25'000; ++step) {
    if (calendar.due(step)) checked.push_back(step);
  }
  CHECK(checked.size() < 25'000 / 60);
  std::int64_t longest_gap = 0;
  for (std::size_t i = 1; i < checked.size(); ++i) longest_gap = std::max(longest_gap, checked[i] - checked[i - 1]);
  CHECK(longest_gap == 97);

  const auto meets_all_phases = [&](std::size_t first, std::size_t count, std::int64_t period) {
    std::set<std::int64_t> phases;
    for (std::size_t i = first; i < first + count; ++i) phases.insert(checked[i] % period);
    return std::ssize(phases) == period;
  };
  for (std::int64_t period = 2; period <= 32; ++period) {
    bool always = meets_all_phases(0, period, period);
    for (std::size_t first = 0; first + 64 < checked.size(); ++first)
      always = always && meets_all_phases(first, 2 * period, period);
    CHECK(always);
  }
}

TEST_CASE("Capture records as many shapes as it may") {
  Alone alone;
  alone.probe.trainer.policy<ls::Capture>().shapes = 2;
  const auto loss = [](Pair& pair, const Tensor& x) { return (pair->w * x).sum(); };
  for (int rows = 10; rows < 90; ++rows) alone.steps(1, loss, torch::zeros({rows}, torch::kFloat64));
  for (int rows = 1; rows <= 3; ++rows) alone.steps(4, loss, torch::ones({rows}, torch::kFloat64));
  for (int rows = 1; rows <= 3; ++rows)
    CHECK(replays_in([&] { alone.steps(1, loss, torch::ones({rows}, torch::kFloat64)); }) == (rows <= 2 ? 2 : 0));
  CHECK(alone.probe.applied() == 5 * 6);
  alone.probe.trainer.policy<ls::Capture>().shapes = 0;
  CHECK_ERROR(alone.steps(1, loss), "Capture's shapes is 0");
}

TEST_CASE("Capture finds every tensor of a nested batch") {
  Alone alone;
  const auto loss = [](Pair& pair, const Outer& b) {
    const auto& [first, second] = b.tuple;
    Tensor sum = first + second.first + second.second + b.example.data + b.example.target + b.bare.data +
                 b.inner.pair[0] + b.inner.pair[1] + b.array[0];
    for (const Tensor& each : b.inner.ragged[0]) sum = sum + each;
    CHECK(!b.absent.defined());
    return pair->w * sum;
  };
  double expected = 0;
  const std::int64_t replays = replays_in([&] {
    for (int i = 0; i < 20; ++i) {
      const Tensor x = number(i);
      Outer batch{{x, {x, x}}, {x, x}, {x}, {{x, x}, {{}, {}}}, {x}, {}};
      batch.inner.ragged[i % 2].push_back(x);  // The same tensors, in another place.
      alone.probe.trainer.step(batch, loss);
      expected += i * (i % 2 == 0 ? 10 : 9);
    }
  });
  CHECK(replays == 2 * 14);
  CHECK(alone.probe.applied() == expected);
}

TEST_CASE("Capture drops its graphs when the loss, the mode or the layout changes") {
  Alone alone;
  Pair& pair = alone.probe.pair;
  // A check that noticed the change would throw.
  const auto gradient_after = [&](const auto& loss) {
    const double before = alone.probe.applied();
    CHECK(replays_in([&] { alone.steps(8, loss); }) == 2 * 5);
    return (alone.probe.applied() - before) / 8;
  };
  CHECK(gradient_after(once) == 1);
  CHECK(gradient_after(twice) == 2);
  CHECK(gradient_after(&once) == 1);
  CHECK(gradient_after(&twice) == 2);
  for (const double factor : {3.0, 4.0})
    CHECK(gradient_after([factor](Pair& p, const Tensor& x) { return p->w * x * factor; }) == factor);

  const auto by_mode = [](Pair& p, const Tensor& x) { return (p->w + p->v) * x * (p->is_training() ? 1 : 5); };
  CHECK(gradient_after(by_mode) == 1);
  pair->eval();
  CHECK(gradient_after(by_mode) == 5);
  pair->w.set_data(pair->w.detach().clone());
  CHECK(gradient_after(by_mode) == 5);
  pair->to(torch::kFloat32);
  CHECK(gradient_after(by_mode) == 5);
  pair->w.requires_grad_(false);
  CHECK(gradient_after(by_mode) == 0);
}

TEST_CASE("Capture names a host value that has gone stale") {
  const auto check_stale = [](const auto& loss, const char* words) {
    Alone alone;
    host = 1;
    alone.steps(8, loss);
    host = 2;
    CHECK_ERROR(alone.steps(1, loss), words);
  };
  check_stale([](Pair& p, const Tensor& x) { return (p->w + 1) * x * host; }, "for the loss, but a plain pass");
  check_stale([](Pair& p, const Tensor& x) { return ls::LossSum{p->w * x, host}; }, "gives 1 for the loss's count");
  check_stale([](Pair& p, const Tensor& x) { return ls::LossSum{p->w * x, 1, {{"rate", host, 1}}}; }, "metric rate");
  check_stale([](Pair& p, const Tensor& x) { return (p->w - p->w.detach()) * (x * host); }, "norm of the gradient");
  check_stale([](Pair& p, const Tensor& x) { return p->w * x + p->w * (host * 1e-13); }, "or with other numbers");
  const auto late_metric = [](Pair& p, const Tensor& x) {
    return host == 1 ? ls::LossSum{p->w * x} : ls::LossSum{p->w * x, 1, {{"late", 1, 1}}};
  };
  check_stale(late_metric, "lacks the metric late");
}

TEST_CASE("Capture finds a penalty on every 16th step, whenever it begins") {
  const auto loss = [](Pair& p, const Tensor& x) { return host == 1 ? p->w * x : p->w * x + p->w.square(); };
  for (const int first : {13, 100}) {
    Alone alone;
    const auto train = [&](int steps) {
      for (int step = 0; step < steps; ++step) {
        host = step >= first && (step - first) % 16 == 0 ? 2 : 1;
        alone.steps(1, loss);
      }
    };
    CHECK_ERROR(train(first < settled ? first + 1 : first + 16 * 53), "depends on a host value");
  }
}

TEST_CASE(
    "Capture checks its last replay before a save, an evaluation or the end of fit, though the loss and the batch are "
    "gone") {
  for (const std::string_view occasion : {"evaluate", "save", "fit"}) {
    const SharedFolder folder;
    Alone alone;
    const auto use = [&] {
      if (occasion == "save") alone.probe.trainer.save(folder.path / std::to_string(rank()));
      if (occasion == "fit") alone.probe.trainer.fit(std::vector<Tensor>{}, once);
      if (occasion == "evaluate") alone.probe.trainer.evaluate(std::vector{number(1)}, once);
    };
    const auto train = [&](int steps) {
      const auto loss = [factor = std::make_shared<double>(2)](Pair& p, const Tensor& x) {
        return p->w * x.mul_(*factor * host) * (p->is_training() ? 1 : 5);
      };
      host = 1;
      alone.steps(steps, loss);
    };
    train(settled + 2);
    alone.probe.pair->eval();
    use();
    CHECK(!alone.probe.pair->is_training());
    alone.probe.pair->train();

    train(settled + 2);
    host = 2;
    CHECK_ERROR(use(), "depends on a host value");
  }
}

TEST_CASE("a check between steps leaves no trace") {
  const recording::OnTheCpu recorder;
  const auto train = [&](bool checks) {
    Run<ls::Capture> run(torch::kCPU, ls::Accumulate<ls::dynamic>{1});
    run.train(settled + 13);
    const Tensor weight = run.net->parameters()[0], gradient = weight.grad().clone();
    const std::int64_t changes = run.net->buffers()[2]._version();
    if (checks) CHECK(replays_in([&] { run.trainer.synchronize(); }) > 0);
    CHECK(weight.grad().equal(gradient));
    if (rank() == 0) CHECK(run.net->buffers()[2]._version() == changes);  // The others receive its buffers.
    return run.train(3);
  };
  CHECK(train(true).equal(train(false)));
}

TEST_CASE("Capture leaves the generator to a loader's threads") {
  Alone alone;
  static std::set<double> drawn;
  const auto loss = [](Pair& p, const Tensor& x) {
    if (!c10::impl::tls_is_dispatch_key_included(recording::key))  // The double's recording rewinds the generator.
      std::thread([] { CHECK(drawn.insert(torch::rand({}, torch::kFloat64).item<double>()).second); }).join();
    return ls::recompute([w = p->w](const Tensor& in) { return w * in; }, x);
  };
  drawn.clear();
  CHECK(replays_in([&] { alone.steps(8, loss); }) == 2 * 5);
  CHECK(alone.probe.applied() == 8);
}

TEST_CASE("Capture follows tensors that change in place, and a check changes none") {
  Alone alone;
  const Tensor factor = number(0), passes = number(0);
  const auto loss = [factor, passes](Pair& p, const Tensor& x) { return passes.add_(1), p->w * x * factor; };
  for (int i = 0; i < 12; ++i) alone.steps(1, std::cref(loss)), factor.add_(1);
  CHECK(alone.probe.applied() == 66);
  CHECK(passes.item<double>() == 12);
}

TEST_CASE("Capture runs cuDNN's RNN dropout plainly") {
  const StandInForCudnn cudnn;
  for (const double rate : {0.0, 0.5}) {
    Alone alone;
    const auto loss = [rate](Pair& p, const Tensor& x) { return p->w * StandInForCudnn::rnn(x, rate); };
    CHECK(replays_in([&] { alone.steps(6, loss); }) == (rate == 0 ? 2 * 3 : 0));
  }
}

TEST_CASE("Capture says so if the loss reads a value") {
  Alone alone;
  const auto loss = [](Pair& p, const Tensor& x) { return p->w * x.item<double>(); };
  CHECK_ERROR(alone.steps(4, loss), "A loss must not read a GPU value on the host");
  CHECK(replays_in([&] { alone.steps(4, once); }) == 2);
  CHECK(alone.probe.applied() == 3 + 4);
}

TEST_CASE("Capture takes a loss that runs a backward, changes its batch, or differentiates by it") {
  Alone alone;
  const auto own_backward = [](Pair& p, const Tensor& x) { return (p->w * x).backward(), p->w * x * 2; };
  const auto changes_batch = [](Pair& p, const Tensor& x) { return (p->w * x.unsqueeze_(0).mul_(2)).sum(); };
  const auto penalty = [](Pair& p, const Tensor& x) {
    return torch::autograd::grad({p->w * x.requires_grad_().square()}, {x}, {}, true, true)[0];
  };
  const auto check = [&](const auto& loss, double gradient, int graphs) {
    const double before = alone.probe.applied();
    CHECK(replays_in([&] { alone.steps(10, loss); }) == graphs * 7);
    CHECK(alone.probe.applied() - before == 10 * gradient);
  };
  check(own_backward, 3, 2);
  check(changes_batch, 2, 2);
  check(penalty, 2, 2);
  check([](Pair& p, const Tensor&) { return p->w.view(at::IntArrayRef()); }, 1, 2);  // Its gradient is the seed itself.
}

TEST_CASE("Capture leaves a pass alone whose gradient reaches beyond the trainer, and says so") {
  Alone alone;
  const Tensor outside = number(1).requires_grad_();
  const auto loss = [outside](Pair& p, const Tensor& x) { return p->w * x + outside; };
  const std::string warning = printed_to(stderr, [&] { CHECK(replays_in([&] { alone.steps(200, loss); }) == 0); });
  CHECK(mentions(warning, "a tensor that is not the trainer's"));
  CHECK(outside.grad().item<double>() == 200);

  const auto sum = [](Pair& p, const Tensor& x) { return p->w + x; };
  CHECK(replays_in([&] { alone.steps(10, sum, outside); }) == 0);
  CHECK(outside.grad().item<double>() == 210);
}

TEST_CASE("Capture replays recomputed activations, unless they are random") {
  for (const double rate : {0.0, 0.5}) {
    Alone alone;
    const auto loss = [rate](Pair& p, const Tensor& x) {
      const auto layer = [w = p->w, rate](const Tensor& in) { return torch::dropout(in, rate, true) * (w + 1e6); };
      return ls::recompute(layer, x).sum();
    };
    const std::int64_t replays = replays_in([&] {
      for (int i = 0; i < 10; ++i) {
        const double before = alone.probe.applied();
        const Tensor total = alone.probe.trainer.step(torch::ones({64}, torch::kFloat64), loss).loss;
        CHECK(alone.probe.applied() - before == near(total.item<double>() / (1e6 - before)));
      }
    });
    CHECK(replays == (rate == 0 ? 2 * 7 : 0));
  }
}

TEST_CASE("a replay counts as a write to the buffers that it changes") {
  const recording::OnTheCpu recorder;
  Pair pair;
  const Tensor moving = pair->register_buffer("moving", number(0));
  const Tensor still = pair->register_buffer("still", number(1));
  ls::World alone = ls::World::single();
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  ls::Trainer<Pair, ls::Capture> trainer(alone, pair, optimizer);
  const auto loss = [moving, still](Pair& p, const Tensor& x) { return moving.add_(x), p->w * still; };
  for (int i = 1; i <= settled + 2; ++i) {
    const std::int64_t moving_before = moving._version(), still_before = still._version();
    trainer.step(number(1), loss);
    CHECK(moving.item<double>() == i);
    CHECK(moving._version() > moving_before);
    CHECK(still._version() == still_before);
  }
}

static_assert(ls::composable<ls::Capture, ls::Sharded, ls::SAM> && !ls::composable<ls::Capture, ls::CrossRankLoss>);

}  // namespace capture
