// Optimizers that need a closure, derivatives in an evaluation, and rules that offer weights or sum over their shards.
#include "../../examples/optimizers/prodigy.hpp"
#include "../../examples/optimizers/schedule_free.hpp"
#include "support.hpp"

namespace closures {

inline torch::optim::LBFGSOptions searching() {
  return torch::optim::LBFGSOptions().max_iter(4).line_search_fn("strong_wolfe");
}

/// The residual of a differential equation.
inline ls::LossSum residual(nn::Sequential& net, const Batch& b) {
  const Tensor x = b.x.detach().clone().requires_grad_();
  const Tensor slope = torch::autograd::grad({net->forward(x).sum()}, {x}, {}, true, true)[0];
  return {(slope - x.cos()).square().sum() + (net->forward(x) - b.y).square().sum(), x.size(0)};
}

inline Batch own_batch(int r) { return batch_of(r, 0, torch::kFloat64, 2 + r); }

inline Tensor residual_of_all(nn::Sequential& net) {
  std::vector<Tensor> x, y;
  for (int r = 0; r < world().size(); ++r) {
    x.push_back(own_batch(r).x);
    y.push_back(own_batch(r).y);
  }
  return residual(net, {torch::cat(x), torch::cat(y)}).total / torch::cat(x).size(0);
}

template <class Optimizer, class... Policies>
struct Run {
  explicit Run(torch::Dtype type, auto options, auto... settings)
      : net(mlp(type)), optimizer(net->parameters(), options), trainer(world(), net, optimizer, settings...) {
    ls::seed(world(), 2);
  }

  Tensor train(int steps) {
    const auto noisy = [](nn::Sequential& model, const Batch& b) {
      return torch::mse_loss(torch::dropout(model->forward(b.x), 0.2, true), b.y);
    };
    for (int i = 0; i < steps; ++i)
      trainer.step(ls::Window{batch_of(rank(), trainer.steps(), net->parameters()[0].scalar_type())}, noisy);
    return weights_of(net).clone();
  }

  Tensor offered() {
    Tensor weights;
    trainer.with_offered_weights([&] { weights = weights_of(net).clone(); });
    return weights;
  }

  nn::Sequential net;
  Optimizer optimizer;
  ls::Trainer<nn::Sequential, Policies...> trainer;
};

/// Looking at the offered weights changes nothing either.
template <class Optimizer, class... Policies>
void check_resume(torch::Dtype type, auto... arguments) {
  const SharedFolder folder;
  Run<Optimizer, Policies...> unbroken(type, arguments...);
  const Tensor start = unbroken.train(3);
  unbroken.trainer.save(folder.path);
  const Tensor end = unbroken.train(4);
  CHECK(distance(start, end) > 0);
  Run<Optimizer, Policies...> resumed(type, arguments...);
  resumed.trainer.load(folder.path);
  CHECK(same_on_all_ranks(resumed.offered()));
  CHECK(resumed.train(4).equal(end));
}

struct Offsets : Prodigy {
  using Prodigy::Prodigy;
  bool reads_all_parameters() const override { return reads_all; }
  void apply(const std::vector<ls::Update>& updates) override {
    for (const ls::Update& each : updates) each.weight.view(-1).copy_(each.offset + torch::arange(each.weight.numel()));
  }
  bool reads_all = false;
};

/// Heun's method for the first parameter. It keeps the first gradient while it asks for the second.
struct Heun : torch::optim::SGD, ls::ClosureStep {
  using SGD::SGD;
  Tensor step(LossClosure closure) override {
    const Tensor weight = param_groups()[0].params()[0];
    Tensor loss = closure();
    const Tensor first = weight.grad();
    weight.detach().sub_(first, 0.25);
    closure();
    weight.detach().add_(first - weight.grad(), 0.125);
    return loss;
  }
};

}  // namespace closures

TEST_CASE("a physics-informed network under Adam and then LBFGS equals one process") {
  using namespace closures;
  nn::Sequential net = mlp(), plain = mlp();
  const auto compare = [&]<class Optimizer>(std::type_identity<Optimizer>, auto options) {
    Optimizer optimizer(net->parameters(), options), plain_optimizer(plain->parameters(), options);
    ls::Trainer<nn::Sequential> trainer(world(), net, optimizer);
    const auto closure = [&] {
      plain_optimizer.zero_grad();
      Tensor loss = residual_of_all(plain);
      loss.backward();
      return loss;
    };
    for (int step = 0; step < 3; ++step) {
      const Tensor before = plain_optimizer.step(closure);
      CHECK(trainer.step(own_batch(rank()), residual).loss.item<double>() == near(before.item<double>(), 1e-9));
    }
    CHECK(distance(weights_of(net), weights_of(plain)) < 1e-9);
    const Tensor loss = trainer.evaluate(std::array{own_batch(rank())}, residual, {.gradients = true}).loss;
    CHECK(loss.item<double>() == near(residual_of_all(plain).item<double>(), 1e-9));
    CHECK_FALSE(loss.requires_grad());
  };
  compare(std::type_identity<torch::optim::Adam>{}, torch::optim::AdamOptions(0.01));
  compare(std::type_identity<torch::optim::LBFGS>{}, searching());
  CHECK(same_on_all_ranks(weights_of(net)));
}

TEST_CASE("LBFGS starts afresh when the model changes its type") {
  nn::Sequential net = mlp(torch::kFloat), plain = mlp();
  torch::optim::LBFGS optimizer(net->parameters(), closures::searching());
  ls::Trainer<nn::Sequential> trainer(world(), net, optimizer);
  trainer.step(batch_of(0, 0, torch::kFloat), mlp_loss);
  net->to(torch::kDouble);
  for (std::size_t i = 0; i < net->parameters().size(); ++i)
    plain->parameters()[i].detach().copy_(net->parameters()[i].detach());
  trainer.step(batch_of(0, 1), mlp_loss);
  torch::optim::LBFGS(plain->parameters(), closures::searching()).step([&] {
    plain->zero_grad();
    Tensor loss = mlp_loss(plain, batch_of(0, 1));
    loss.backward();
    return loss;
  });
  CHECK(distance(weights_of(net), weights_of(plain)) < 1e-8);
}

TEST_CASE("LBFGS gets the clipped gradient at each call, and resumes exactly under other policies") {
  using namespace closures;
  using torch::optim::LBFGS;
  Pair pair(3), plain(3);
  const auto options = torch::optim::LBFGSOptions(0.5).max_iter(5);
  LBFGS optimizer(pair->parameters(), options), plain_optimizer(plain->parameters(), options);
  const auto loss = [](Pair& p, int) { return p->w.square() + p->v.pow(4) / 20; };
  ls::Trainer<Pair, ls::ClipNorm>(world(), pair, optimizer, ls::ClipNorm{4}).step(0, loss);
  plain_optimizer.step([&] {
    plain_optimizer.zero_grad();
    loss(plain, 0).backward();
    nn::utils::clip_grad_norm_(plain->parameters(), 4);
    return loss(plain, 0);
  });
  CHECK(distance(weights_of(pair), weights_of(plain)) < 1e-9);

  check_resume<LBFGS, ls::Accumulate<2>, ls::SAM, ls::PowerSGD, ls::SkipNonFinite>(torch::kFloat64, searching(),
                                                                                   ls::PowerSGD{.warmup = 1});
  check_resume<LBFGS, ls::LocalSGD<2>, ls::Autocast<torch::kBFloat16>>(torch::kFloat32, searching());
}

TEST_CASE("a closure optimizer may keep the gradient of an earlier call") {
  Pair pair(1);
  closures::Heun optimizer(pair->parameters(), 1.0);
  ls::Trainer<Pair>(world(), pair, optimizer).step(0, [](Pair& p, int) { return p->w.square(); });
  CHECK(pair->w.item<double>() == near(0.625));
}

TEST_CASE("a closure optimizer under a local policy leaves frozen parameters alone") {
  Pair pair(1);
  const Tensor frozen = pair->register_parameter("frozen", torch::linspace(0.1, 0.9, 100, torch::kFloat64), false);
  const Tensor before = frozen.clone();
  torch::optim::LBFGS optimizer(pair->parameters(), torch::optim::LBFGSOptions(0.1).max_iter(2));
  const Tensor id = pair->register_parameter("id", torch::tensor(123456789), false);
  ls::Trainer<Pair, ls::LocalSGD<1>> trainer(world(), pair, optimizer);
  trainer.step(2.0 + rank(), [](Pair& p, double x) { return (p->w - x).square(); });
  CHECK(same_on_all_ranks(pair->w));
  CHECK(frozen.equal(before));
  CHECK(id.item<std::int64_t>() == 123456789);
}

TEST_CASE("rules that offer weights or sum over their shards compose and resume") {
  using namespace closures;
  const torch::optim::AdamWOptions options(0.05);
  for (const torch::Dtype type : {torch::kFloat64, torch::kBFloat16}) {
    Run<ScheduleFreeAdamW> whole(type, options);
    const Tensor trained = whole.train(5), offered = whole.offered();
    CHECK(distance(trained, offered) > 1e-3);
    Run<ScheduleFreeAdamW, ls::Sharded> sharded(type, options);
    sharded.train(5);
    CHECK(distance(sharded.offered(), offered) < (type == torch::kFloat64 ? 1e-12 : 1e-2));
    const auto weights_as_loss = [](nn::Sequential& net, int) { return weights_of(net).sum(); };
    CHECK(whole.trainer.evaluate(std::array{0}, weights_as_loss).loss.item<double>() ==
          near(offered.sum().item<double>(), 1e-6));
    CHECK_ERROR(whole.trainer.with_offered_weights([&] { whole.trainer.save("unused"); }), "save outside it");
    CHECK(weights_of(whole.net).equal(trained));
    check_resume<ScheduleFreeAdamW, ls::Sharded>(type, options);
  }
  check_resume<ScheduleFreeAdamW, ls::LocalSGD<2>>(torch::kFloat64, options);
  check_resume<Prodigy, ls::Sharded>(torch::kFloat64, torch::optim::AdamWOptions(100));

  Run<Offsets, ls::Sharded> counting(torch::kFloat64, options);
  counting.train(1);
  for (const Tensor& each : counting.net->parameters()) CHECK(flat({each}).equal(flat({torch::arange(each.numel())})));
  Offsets greedy(counting.net->parameters(), options);
  greedy.reads_all = true;
  if (world().size() > 1)
    CHECK_ERROR((ls::Trainer<nn::Sequential, ls::Sharded>(world(), counting.net, greedy)), "reads all parameters");
}
