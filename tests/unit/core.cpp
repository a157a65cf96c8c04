// What a step means: guards, divisors and metrics.
#include "support.hpp"

using Tokens = std::vector<double>;

TEST_SUITE("two ranks") {
  TEST_CASE("a window is reduced once, as a whole") {
    Probe<ls::Accumulate<2>> probe;
    const auto window = by_rank(ls::Window{1.0, 3.0}, ls::Window{5.0, 7.0});
    CHECK(traffic_of([&] { probe.trainer.step(window, linear_loss); }).collectives == 1);
    CHECK(probe.applied() == 4);
    CHECK(probe.pair->w.grad().item<double>() == 4);
  }

  TEST_CASE("SyncEveryBatch gives the same, in one reduction for each batch that a window could hold") {
    Probe<ls::Accumulate<3>, ls::SyncEveryBatch> probe;
    const auto window = by_rank(ls::Window{1.0, 3.0}, ls::Window{8.0});
    CHECK(traffic_of([&] { probe.trainer.step(window, linear_loss); }).collectives == 3);
    CHECK(probe.applied() == near(4));
  }

  TEST_CASE("two models are under one guard") {
    for (const std::int64_t batches : {2, 4}) {
      Pair a, b;
      torch::optim::SGD optimizer(ls::parameters(a, b), 1.0);
      using Window = ls::Accumulate<ls::dynamic>;
      ls::Trainer<ls::Wrapped<Pair, Pair>, Window> trainer(world(), {a, b}, optimizer, Window{batches});
      trainer.fit(Tokens(batches, by_rank(1.0, 3.0)), [](Pair& p, Pair& q, double x) { return (p->w + 2 * q->w) * x; });
      CHECK(a->w.item<double>() == -2);
      CHECK(b->w.item<double>() == -4);
    }
  }

  TEST_CASE("tokens weigh the same, whichever rank has them") {
    Probe<> probe;
    const ls::StepResult result = probe.trainer.step(by_rank<Tokens>({4}, {0, 0, 0}), token_loss);
    CHECK(probe.applied() == 1);
    CHECK(result.count == 4);
    probe.trainer.step(by_rank<Tokens>({}, {1, 3}), token_loss);
    CHECK(probe.applied() == 1 + 2);
  }

  TEST_CASE("counts that sum to zero skip the update, and the clock goes on") {
    Probe<> probe;
    const ls::StepResult result = probe.trainer.step(Tokens{}, token_loss);
    CHECK(result.skipped);
    CHECK(std::isnan(result.loss.item<double>()));
    CHECK(probe.applied() == 0);
    CHECK(probe.trainer.steps() == 1);
  }

  TEST_CASE("counts stay exact among 32-bit gradients") {
    Pair pair(0, torch::kFloat32);
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::Trainer<Pair> trainer(world(), pair, optimizer);
    const auto loss = [](Pair& p, std::int64_t count) { return ls::LossSum{p->w, torch::tensor(count)}; };
    CHECK(trainer.step(by_rank<std::int64_t>(123456789012345, 2), loss).count == 123456789012347.0);
  }

  TEST_CASE("metrics are over all samples, and an idle rank learns their names") {
    Probe<> probe;
    const auto loss = [](Pair& pair, const Tokens& right) {
      const Tensor correct = torch::tensor(right, torch::kFloat64).sum();
      return ls::LossSum{pair->w + 5, right.size(), {{"accuracy", correct, right.size()}}};
    };
    const auto batch = by_rank<Tokens>({1, 0}, {0});
    CHECK(probe.trainer.evaluate(std::vector(1, batch), loss).metrics.at("accuracy").item<double>() == near(1.0 / 3));

    const auto first = probe.trainer.step(by_rank(ls::Window<Tokens>{}, ls::Window{Tokens{1, 0}}), loss);
    CHECK(first.metrics.at("accuracy").item<double>() == 0.5);
    CHECK(first.loss.item<double>() == 2.5);
    ls::StepResult second;
    CHECK(traffic_of([&] { second = probe.trainer.step(batch, loss); }).collectives == 1);
    CHECK(second.metrics.at("accuracy").item<double>() == near(1.0 / 3));
    CHECK(probe.trainer.step(1.0, linear_loss).metrics.empty());
  }

  TEST_CASE("buffers are those of the lowest rank that ran a batch") {
    for (const int features : {9, 5000}) {  // The larger do not fit beside the gradients.
      nn::BatchNorm1d norm(features);
      torch::optim::SGD optimizer(norm->parameters(), 0.1);
      ls::Trainer<nn::BatchNorm1d> trainer(world(), norm, optimizer);
      const auto loss = [&](nn::BatchNorm1d& n, double x) { return n(torch::full({2, features}, x)).sum(); };

      const auto collectives = traffic_of([&] { trainer.step(by_rank(10.0, 20.0), loss); }).collectives;
      CHECK(collectives == (features == 9 ? 1 : 2));
      CHECK(norm->running_mean[0].item<double>() == near(1, 1e-6));
      trainer.step(by_rank(ls::Window<double>{}, ls::Window{21.0}), loss);
      CHECK(norm->running_mean[0].item<double>() == near(3, 1e-6));
      CHECK(norm->num_batches_tracked.item<int>() == 2);
      trainer.verify();
    }
  }

  TEST_CASE("a forward outside a step neither communicates nor leaves a gradient for the next") {
    Probe<> probe;
    probe.trainer.step(1.0, linear_loss);
    CHECK(traffic_of([&] {
            if (rank() == 0) linear_loss(probe.pair, 100).backward();
          }).collectives == 0);
    const torch::NoGradGuard no_grad;
    probe.trainer.step(2.0, linear_loss);
    probe.optimizer.zero_grad(/*set_to_none=*/false);
    const c10::InferenceMode inference;
    probe.trainer.step(4.0, linear_loss);
    CHECK(probe.applied() == 7);
  }
}

TEST_CASE("a short last window has full weight") {
  ls::World alone = ls::World::single();
  Probe<ls::Accumulate<4>> probe(alone);
  probe.trainer.fit(Tokens(5, 1.0), linear_loss);
  CHECK(probe.trainer.steps() == 2);
  CHECK(probe.applied() == 2);
}

TEST_CASE("clipping comes after accumulation, and after unscaling") {
  ls::World alone = ls::World::single();
  Probe<ls::Accumulate<2>, ls::ClipNorm> plain(alone, ls::ClipNorm{.max_norm = 1});
  CHECK(plain.trainer.step(ls::Window{10.0, -9.0}, linear_loss).grad_norm.item<double>() == 0.5);
  CHECK(plain.applied() == 0.5);
  plain.trainer.policy<ls::ClipNorm>().max_norm = 0.25;
  plain.trainer.step(ls::Window{10.0, -9.0}, linear_loss);
  CHECK(plain.applied() == near(0.75, 1e-6));

  Probe<ls::Accumulate<2>, ls::ClipNorm, ls::Autocast<torch::kFloat16>> scaled(alone, ls::ClipNorm{.max_norm = 1});
  scaled.trainer.step(ls::Window{10.0, -9.0}, linear_loss);
  CHECK(scaled.applied() == 0.5);
}

TEST_CASE("a bad loss or window is named, and a rank on its own can go on") {
  ls::World alone = ls::World::single();
  Probe<ls::Accumulate<2>> probe(alone);
  const auto step_with = [&](const auto& loss) { probe.trainer.step(ls::Window{1.0}, loss); };
  CHECK_ERROR(probe.trainer.step(ls::Window{1.0, 1.0, 1.0}, linear_loss), "has 3 batches, but Accumulate allows 2");
  CHECK_ERROR(step_with([](Pair& p, double) { return p->w * torch::ones(3); }), "one real number, but is Float[3]");
  CHECK_ERROR(step_with([](Pair&, double) { return Tensor(); }), "undefined tensor");
  CHECK_ERROR(step_with([](Pair& p, double) { return ls::LossSum{p->w, -1}; }), "count of a LossSum is -1");
  CHECK_ERROR(step_with([&](Pair& p, double) { return p->w * alone.sum(1); }), "world.sum() was called inside a loss");
  CHECK(probe.trainer.steps() == 0);
  step_with(linear_loss);
  CHECK(probe.applied() == 1);
}

TEST_CASE("evaluate uses eval mode, and gives each submodule its own mode back") {
  nn::Sequential net = mlp(torch::kFloat64, /*batch_norm=*/true);
  net[0]->eval();
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  ls::Trainer<nn::Sequential> trainer(world(), net, optimizer);
  const Tensor buffers = flat(net->buffers());
  const auto result = trainer.evaluate(Tokens(rank(), 1.0 * rank()), [](nn::Sequential& n, double x) {
    CHECK_FALSE(n[1]->is_training());
    CHECK_FALSE(mlp_loss(n, batch_of(0, 0)).requires_grad());
    return torch::tensor(x);
  });
  // Rank r has r batches of r.
  if (world().size() > 1) CHECK(result.loss.item<double>() == near((2.0 * world().size() - 1) / 3));
  CHECK_FALSE(net[0]->is_training());
  CHECK(net[1]->is_training());
  CHECK(flat(net->buffers()).equal(buffers));
}
