// Sharded.
#include "support.hpp"

namespace sharded {

/// Looks at the gradients on their way to the update.
struct Weigh {
  static constexpr ls::Hooks hooks{.before_update = true};
  std::int64_t elements = 0;
  void before_update(const ls::Step& step) {
    elements = 0;
    for (const ls::NamedTensor& gradient : step.gradients()) elements += gradient.tensor.numel();
  }
};

}  // namespace sharded

TEST_CASE("state and gradients are divided evenly, though one embedding is most of the model") {
  nn::Sequential net(nn::Embedding(1000, 7), nn::Linear(7, 3));
  torch::optim::Adam optimizer(net->parameters(), 0.1);
  ls::Trainer<nn::Sequential, ls::Sharded, sharded::Weigh> trainer(world(), net, optimizer);
  trainer.step(torch::tensor({rank()}), [](nn::Sequential& n, const Tensor& x) { return n->forward(x).sum(); });

  std::int64_t bytes = 0;
  for (const auto& [key, state] : optimizer.state()) {
    bytes += static_cast<std::int64_t>(static_cast<torch::optim::AdamParamState&>(*state).exp_avg().storage().nbytes());
  }
  const std::int64_t all = 7000 + 24;
  CHECK(bytes / 4 <= all / world().size() + 1);
  CHECK(world().sum(bytes) == 4 * all);
  CHECK(trainer.policy<sharded::Weigh>().elements == bytes / 4);
  trainer.verify();
}

TEST_CASE("state from before the trainer is cut and kept, and a stray zero_grad does no harm") {
  nn::Sequential net = mlp(), plain = mlp();
  torch::optim::AdamW optimizer(net->parameters(), 0.01), plain_optimizer(plain->parameters(), 0.01);
  const auto plain_step = [](nn::Sequential& model, torch::optim::AdamW& own, int step) {
    own.zero_grad();
    mlp_loss(model, batch_of(0, step)).backward();
    own.step();
  };
  plain_step(net, optimizer, 0);
  ls::Trainer<nn::Sequential, ls::Sharded> trainer(world(), net, optimizer);
  for (int step = 0; step < 4; ++step) {
    plain_step(plain, plain_optimizer, step);
    if (step > 0) trainer.step(batch_of(0, step), mlp_loss);
    optimizer.zero_grad(step % 2 == 0);
  }
  CHECK(distance(weights_of(net), weights_of(plain)) < 1e-12);
}

TEST_CASE("two parameters over one memory are refused") {
  Pair pair;
  pair->v.set_data(pair->w);
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  CHECK_ERROR((ls::Trainer<Pair, ls::Sharded>(world(), pair, optimizer)), "w and v are two tensors over one memory");
}

TEST_SUITE("two ranks") {
  TEST_CASE("clipping uses the norm of all shards") {
    Probe<ls::Sharded, ls::ClipNorm> probe(world(), ls::ClipNorm{.max_norm = 1});
    const auto result = probe.trainer.step(1.0, [](Pair& p, double) { return 3 * p->w + 4 * p->v; });
    CHECK(result.grad_norm.item<double>() == 5);
    CHECK(probe.pair->w.item<double>() == near(-0.6, 1e-6));
    CHECK(probe.pair->v.item<double>() == near(-0.8, 1e-6));
  }

  TEST_CASE("with SyncEveryBatch no whole gradient is kept between batches") {
    Pair pair;
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::detail::Engine engine(world(), {{ls::detail::Model(pair)}}, optimizer, [](ls::detail::Settings& settings) {
      settings.batches = 3;
      settings.sharded = settings.reduce_each = true;
    });
    std::vector<std::size_t> held;
    const auto forward = [&](std::size_t) {
      held.push_back(engine.buckets->buckets[0].flat.storage().nbytes() + (pair->w.grad().defined() ? 1 : 0));
      return ls::LossSum{pair->w + pair->v};
    };
    engine.run_step(
        {3, forward}, [&] { ls::detail::Sweep(engine, ls::detail::Op::sweep_each, engine.job.world()).run(); }, [] {});
    CHECK(held == std::vector<std::size_t>{32, 0, 0});  // Room for both weights in both regions.
    CHECK(engine.buckets->buckets[0].share.sum().item<double>() == near(1));
  }
}

TEST_CASE("a strided weight with fewer elements than there are ranks") {
  nn::Linear linear(nn::LinearOptions(2, 2).bias(false));
  linear->weight.set_data(torch::zeros({2, 2}).t());
  torch::optim::SGD optimizer(linear->parameters(), 1.0);
  ls::Trainer<nn::Linear, ls::Sharded> trainer(world(), linear.ptr(), optimizer);
  trainer.step(torch::arange(4.0).view({2, 2}), [](nn::Linear& l, const Tensor& x) { return (l->weight * x).sum(); });
  CHECK(distance(linear->weight, -torch::arange(4.0).view({2, 2})) < 1e-6);
}

TEST_CASE("a run that clipped by a NaN recovers from a checkpoint") {
  const SharedFolder folder;
  Probe<ls::Sharded, ls::ClipNorm> probe(world(), ls::ClipNorm{.max_norm = 10});
  probe.trainer.save(folder.path);
  probe.trainer.step(1.0 * NAN, linear_loss);
  probe.trainer.load(folder.path);
  CHECK(probe.trainer.step(2.0, linear_loss).grad_norm.item<double>() == near(2));
}
