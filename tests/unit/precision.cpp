// SkipNonFinite, Autocast and Compress.
#include <lockstep/compat/operator_watch.hpp>

#include "support.hpp"

namespace precision {

using Half = ls::Autocast<torch::kFloat16>;

/// The weights after a few steps in 32 bits, with rows that differ by rank and batch.
template <class... Policies>
Tensor trained(auto... settings) {
  nn::Sequential net = mlp(torch::kFloat32);
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  ls::Trainer<nn::Sequential, ls::Accumulate<2>, Policies...> trainer(world(), net, optimizer, settings...);
  std::vector<Batch> batches;
  for (int i = 0; i < 11; ++i) batches.push_back(batch_of(rank(), i, torch::kFloat32, 1 + (i + rank()) % 3));
  trainer.fit(batches, [](nn::Sequential& n, const Batch& b) {
    return ls::LossSum{(n->forward(b.x) - b.y).square().sum(), b.x.size(0)};
  });
  trainer.synchronize();
  trainer.verify();
  return weights_of(net);
}

template <class... Policies>
void check_precisions(auto... settings) {
  const Tensor exact = trained<Policies...>(settings...);
  const double half = distance(
      exact, trained<Half, ls::Compress<torch::kFloat16>, Policies...>(Half{.initial_scale = 256}, settings...));
  const double brain = distance(
      exact, trained<ls::Autocast<torch::kBFloat16>, ls::Compress<torch::kBFloat16>, Policies...>(settings...));
  CHECK(distance(exact, weights_of(mlp())) > 0.1);
  CHECK((half > 0 && half < 2e-3));
  CHECK((brain > 0 && brain < 1.5e-2));
}

/// The loss of rank 1 overflows in its backward, in the pass with this number.
template <class... Policies>
void check_one_agreed_skip(int bad_pass) {
  Probe<Half, ls::SkipNonFinite, Policies...> probe(world(), ls::SkipNonFinite{.max_in_a_row = 0});
  int pass = 0;
  const auto loss = [&](Pair& p, double) {
    const double size = pass++ == bad_pass && rank() == 1 ? 100 : 1e-3;
    return (p->w + p->v.to(torch::kFloat16).to(torch::kFloat64)) * size;
  };
  CHECK(probe.trainer.step(0.0, loss).skipped);
  CHECK(probe.trainer.template policy<Half>().scale() == 32768);
  CHECK(weights_of(probe.pair).eq(0).all().template item<bool>());
  CHECK_FALSE(probe.trainer.step(0.0, loss).skipped);
  CHECK(probe.applied() == near(1e-3));
}

}  // namespace precision

TEST_CASE("16-bit arithmetic and wires stay close to 32 bits, with the other policies") {
  precision::check_precisions<ls::ClipNorm, ls::SAM, ls::Sharded>(ls::ClipNorm{.max_norm = 1});
  precision::check_precisions<ls::SyncEveryBatch, ls::GlobalSAM>();
  precision::check_precisions<ls::PostLocalSGD<2, 2>>();
}

TEST_CASE("a sum over 4,096 rows overflows fp16 no more often than a mean") {
  const auto skips = [](bool sum) {
    nn::Sequential net = mlp(torch::kFloat32);
    torch::optim::SGD optimizer(net->parameters(), 0.01);
    ls::Trainer<nn::Sequential, precision::Half, ls::Compress<torch::kFloat16>> trainer(world(), net, optimizer);
    const auto loss = [&](nn::Sequential& n, const Batch& b) {
      const Tensor errors = (n->forward(b.x).to(torch::kFloat32) - b.y - 20).square();
      return sum ? ls::LossSum{errors.sum(), 4096} : ls::LossSum{errors.sum() / 4096};
    };
    int skipped = 0;
    for (int step = 0; step < 12; ++step)
      skipped += trainer.step(batch_of(rank(), step, torch::kFloat32, 4096), loss).skipped;
    CHECK(weights_of(net).isfinite().all().item<bool>());
    return skipped;
  };
  const int with_mean = skips(false);
  CHECK(with_mean < 8);
  CHECK(skips(true) == with_mean);
}

TEST_CASE("autocast covers forward alone, and never sees stale weights") {
  nn::Linear linear(nn::LinearOptions(1, 1).bias(false));
  linear->weight.detach().fill_(4);
  torch::optim::SGD optimizer(linear->parameters(), 1.0);
  ls::Trainer<nn::Linear, ls::Autocast<torch::kBFloat16>> trainer(world(), linear, optimizer);
  const auto loss = [](nn::Linear& l, const Tensor& x) {
    const Tensor out = l(x);
    CHECK((out.scalar_type() == torch::kBFloat16));
    return out.sum();
  };
  const std::vector batches{torch::ones({1, 1})};
  CHECK(trainer.evaluate(batches, loss).loss.item<double>() == 4);
  CHECK(trainer.step(batches[0], loss).loss.item<double>() == 4);
  CHECK(trainer.evaluate(batches, loss).loss.item<double>() == near(3, 1e-6));
  CHECK((linear(batches[0]).scalar_type() == torch::kFloat32));
}

TEST_CASE("no list of targets that is copied at once has several types, which a GPU could overrun") {
  static int calls = 0;
  const auto look = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (std::string_view(call.name()) != "aten::_foreach_copy_") return nullptr;
    ++calls;
    const std::vector<Tensor> targets = ls::detail::arguments_of(call)[0].toTensorVector();
    for (const Tensor& target : targets) CHECK(target.dtype().isScalarType(targets[0].scalar_type()));
    return nullptr;
  };
  Pair pair(1, torch::kFloat32);
  pair->v.set_data(pair->v.to(torch::kBFloat16));
  torch::optim::SGD optimizer(pair->parameters(), 0.25);
  ls::Trainer<Pair, ls::Sharded, ls::Ema> trainer(world(), pair, optimizer, ls::Ema{.decay = 0.5});
  const auto callback = at::addThreadLocalCallback(at::RecordFunctionCallback(look).needsInputs(true));
  trainer.step(1.0, [](Pair& p, double x) { return (p->w + p->v) * x; });
  const auto guard = trainer.policy<ls::Ema>().swap_in();
  at::removeCallback(callback);
  CHECK(calls > 0);
  CHECK(weights_of(pair).equal(torch::full({2}, 0.875, torch::kFloat64)));
}

TEST_CASE("the loss scale doubles after a run of good steps") {
  Probe<precision::Half> probe(world(), precision::Half{.initial_scale = 4, .growth_interval = 2});
  probe.trainer.fit(std::vector(5, 1.0), linear_loss);
  CHECK(probe.trainer.policy<precision::Half>().scale() == 16);
  CHECK(probe.applied() == near(5));
}

TEST_CASE("too many skips in a row throw") {
  ls::World alone = ls::World::single();
  Probe<ls::SkipNonFinite, precision::Half> probe(alone, ls::SkipNonFinite{.max_in_a_row = 2});
  probe.trainer.fit(std::vector<double>{NAN, NAN, 1, NAN, NAN}, linear_loss);
  CHECK_ERROR(probe.trainer.step(1.0 * NAN, linear_loss), "3 steps in a row had a NaN or inf");
}

TEST_SUITE("two ranks") {
  TEST_CASE("a NaN on one rank skips on all, leaving state and buffers untouched") {
    nn::Sequential net = mlp(torch::kFloat64, /*batch_norm=*/true);
    torch::optim::Adam optimizer(net->parameters(), 0.1);
    ls::Trainer<nn::Sequential, ls::SkipNonFinite> trainer(world(), net, optimizer);
    const Tensor weights = weights_of(net), buffers = flat(net->buffers());
    const Batch batch = batch_of(rank(), 0);
    if (rank() == 0) batch.x[0][0].fill_(NAN);
    CHECK(trainer.step(batch, mlp_loss).skipped);
    CHECK(optimizer.state().empty());
    CHECK(weights_of(net).equal(weights));
    CHECK(flat(net->buffers()).equal(buffers));
  }

  TEST_CASE("without SkipNonFinite a NaN spreads") {
    Probe<> probe;
    CHECK_FALSE(probe.trainer.step(by_rank<double>(1, NAN), linear_loss).skipped);
    CHECK(std::isnan(probe.applied()));
  }

  TEST_CASE("an overflow on one rank, in one shard or in either sweep is one agreed skip") {
    precision::check_one_agreed_skip<>(0);
    precision::check_one_agreed_skip<ls::Sharded>(0);
    precision::check_one_agreed_skip<ls::SAM>(0);
    precision::check_one_agreed_skip<ls::SAM>(1);
    precision::check_one_agreed_skip<ls::GlobalSAM, ls::Sharded>(0);
  }

  TEST_CASE("Compress halves the bytes, and keeps counts exact") {
    const auto run = []<class Wire>(Wire) {
      nn::Linear linear(100, 100);
      torch::optim::SGD optimizer(linear->parameters(), 1.0);
      ls::Trainer<nn::Linear, Wire> trainer(world(), linear, optimizer);
      const Tensor before = linear->bias.detach().clone();
      const auto loss = [](nn::Linear& l, int count) { return ls::LossSum{l(torch::ones(100)).sum() * count, count}; };
      const auto traffic = traffic_of([&] { CHECK(trainer.step(1'000'001 + rank(), loss).count == 2'000'003); });
      CHECK(distance(before - 1, linear->bias) < 0.01);
      return static_cast<double>(traffic.bytes);
    };
    CHECK(run(ls::Compress<torch::kBFloat16>{}) / run(ls::None{}) == near(0.5, 0.01));
    CHECK(run(ls::Compress<torch::kFloat16>{}) / run(ls::None{}) == near(0.5, 0.01));
  }
}
