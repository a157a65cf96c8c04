// Unused, tied, thawing and oddly laid out parameters, nested backward, and frozen models.
#include "support.hpp"

namespace graph {

/// Recomputes its forward during backward, as activation checkpointing does.
struct Recompute : torch::autograd::Function<Recompute> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, std::int64_t weight) {
    context->saved_data["weight"] = weight;
    context->save_for_backward({x});
    return x * *reinterpret_cast<Tensor*>(weight);  // NOLINT(performance-no-int-to-ptr)
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::AutoGradMode grad_mode(true);
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    (x * *reinterpret_cast<Tensor*>(context->saved_data["weight"].toInt())).backward(gradients[0]);
    return {x.grad(), Tensor()};
  }
};

/// Each weight fills most of a bucket, so where reduction overlaps, `second` leaves during backward.
struct Large : nn::Module {
  Tensor first = register_parameter("first", torch::full({4'000'000}, 2.0));
  Tensor second = register_parameter("second", torch::full({4'000'000}, 3.0));
};

template <class... Policies>
void check_nested_backward() {
  auto large = std::make_shared<Large>();
  torch::optim::SGD optimizer(large->parameters(), 1.0);
  ls::Trainer<std::shared_ptr<Large>, Policies...> trainer(world(), large, optimizer);
  // Only rank 1 reaches `second` a second time: its loss is first * second^2.
  trainer.step(rank(), [](std::shared_ptr<Large>& m, int nested) {
    const Tensor inner =
        nested == 1 ? Recompute::apply(m->first * 1, reinterpret_cast<std::int64_t>(&m->second)) : m->first;
    return (inner * m->second).sum();
  });
  CHECK(large->first.eq(2 - (3 + 9) / 2.0).all().template item<bool>());
  CHECK(large->second.eq(3 - (2 + 12) / 2.0).all().template item<bool>());
}

struct Odd : nn::Module {
  explicit Odd(bool sparse)
      : table(register_module("table", nn::Embedding(nn::EmbeddingOptions(5, 3).sparse(sparse)))) {
    register_parameter("tied", strided);
  }
  nn::Embedding table;
  Tensor strided = register_parameter("strided", torch::randn({4, 3}).t());
  Tensor wide = register_parameter("wide", torch::randn({4}, torch::kFloat64));
  Tensor narrow = register_parameter("narrow", torch::randn({4}, torch::kBFloat16));
  Tensor positions = register_buffer("positions", torch::arange(3).expand({2, 3}));

  Tensor loss(int row) { return (table(torch::tensor({row, 4})).mm(strided) * wide + narrow).square().mean(); }
};

template <class... Policies>
void check_odd_layouts() {
  torch::manual_seed(2);
  auto odd = std::make_shared<Odd>(true);
  torch::manual_seed(2);
  auto plain = std::make_shared<Odd>(false);
  const auto options = torch::optim::SGDOptions(0.05).momentum(0.5);
  torch::optim::SGD optimizer(odd->parameters(), options), plain_optimizer(ls::parameters(plain), options);
  ls::Trainer<std::shared_ptr<Odd>, Policies...> trainer(world(), odd, optimizer);
  for (int step = 0; step < 3; ++step) {
    trainer.step((rank() + step) % 4, [](auto& m, int row) { return m->loss(row); });
    plain_optimizer.zero_grad();
    for (int r = 0; r < world().size(); ++r) (plain->loss((r + step) % 4) / world().size()).backward();
    plain_optimizer.step();
  }
  CHECK(distance(weights_of(odd), weights_of(plain)) < 0.02);  // What bfloat16 allows.
  CHECK(distance(odd->strided, plain->strided) < 2e-3);
  CHECK_FALSE(odd->strided.is_contiguous());
  trainer.verify();
}

}  // namespace graph

TEST_SUITE("two ranks") {
  TEST_CASE("a weight that nobody uses does not decay, and one that a rank uses gets half its gradient") {
    Pair pair(1);
    torch::optim::SGD optimizer(pair->parameters(), torch::optim::SGDOptions(1).weight_decay(0.25));
    ls::Trainer<Pair> trainer(world(), pair, optimizer);
    trainer.step(1.0, linear_loss);
    CHECK(pair->v.item<double>() == 1);
    CHECK_FALSE(pair->v.grad().defined());
    trainer.step(rank(), [](Pair& p, int r) { return r == 0 ? p->w * 0 : p->v * 6; });
    CHECK(pair->v.item<double>() == 1 - 3 - 0.25);
  }

  TEST_CASE("a layer that thaws stays identical, even if the optimizer learns of it only then") {
    Pair pair;
    pair->v.requires_grad_(false);
    torch::optim::SGD optimizer({pair->w}, 1.0);
    ls::Trainer<Pair> trainer(world(), pair, optimizer);
    for (int step = 0; step < 4; ++step) {
      if (step == 2) optimizer.add_param_group({{pair->v.requires_grad_(true)}});
      trainer.step(by_rank(1.0, 3.0), [](Pair& p, double x) { return (p->w + p->v) * x; });
      CHECK(pair->v.item<double>() == -2 * std::max(0, step - 1));
    }
  }

  TEST_CASE("nested backward is exact") {
    graph::check_nested_backward<>();
    graph::check_nested_backward<ls::Sharded>();
    graph::check_nested_backward<ls::SyncEveryBatch>();
  }

  TEST_CASE("a gradient penalty and a backward inside the loss are exact") {
    Probe<> probe;
    probe.pair->w.detach().fill_(1);
    probe.trainer.step(by_rank(1.0, 3.0), [](Pair& p, double x) {
      (p->v * x).backward();
      return torch::autograd::grad({x * p->w.pow(2)}, {p->w}, {}, true, /*create_graph=*/true)[0].pow(2);
    });
    CHECK(probe.pair->w.item<double>() == 1 - (8 + 72) / 2);
    CHECK(probe.pair->v.item<double>() == -2);
  }

  TEST_CASE("two trainers share models, and each leaves its frozen one as found") {
    Pair a(2), b(3);
    torch::optim::SGD a_optimizer(a->parameters(), 1.0), b_optimizer(b->parameters(), 1.0);
    ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> a_trainer(world(), {a, b}, a_optimizer);
    ls::Trainer<ls::Wrapped<ls::Frozen<Pair>, Pair>> b_trainer(world(), {a, b}, b_optimizer);
    const auto loss = [](Pair& p, Pair& q, double x) { return p->w * q->w * x; };
    a_trainer.step(by_rank(0.5, 1.5), loss);
    CHECK_FALSE(b->w.grad().defined());
    CHECK(b->w.requires_grad());
    b_trainer.step(by_rank(0.5, 1.5), loss);
    CHECK(a->w.item<double>() == -1);
    CHECK(b->w.item<double>() == 4);
    CHECK(a->w.grad().item<double>() == 3);
  }
}

TEST_CASE("sparse gradients, mixed types, strided and tied weights train as in one process") {
  graph::check_odd_layouts<>();
  graph::check_odd_layouts<ls::Sharded>();
}

TEST_CASE("optimizer state follows a change of type, for any optimizer") {
  const auto check = [](const auto& make) {
    nn::Sequential net = mlp(torch::kFloat32), plain = mlp(torch::kFloat64);
    auto optimizer = make(net);
    auto plain_optimizer = make(plain);
    ls::Trainer<nn::Sequential, ls::Sharded> trainer(world(), net, optimizer);
    for (int step = 0; step < 4; ++step) {
      if (step == 2) net->to(torch::kFloat64);
      trainer.step(batch_of(0, step, step < 2 ? torch::kFloat32 : torch::kFloat64), mlp_loss);
      plain_optimizer.zero_grad();
      mlp_loss(plain, batch_of(0, step)).backward();
      plain_optimizer.step();
    }
    CHECK(distance(weights_of(net), weights_of(plain)) < 1e-5);
  };
  check([](nn::Sequential& net) { return torch::optim::Adam(net->parameters(), 0.01); });
  check([](nn::Sequential& net) { return torch::optim::RMSprop(net->parameters(), 0.01); });
}

TEST_CASE("a trainer that has ended leaves no hook behind") {
  Pair pair;
  const Tensor graph = pair->w * 5;  // Keeps the accumulator, which the hook was on, alive.
  {
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::Trainer<Pair, ls::Accumulate<2>> trainer(world(), pair, optimizer);  // One rank with one batch needs no hook.
    trainer.step(ls::Window{0.0}, linear_loss);
    CHECK(torch::autograd::impl::grad_accumulator(pair->w)->post_hooks().size() == 1);
  }
  CHECK(torch::autograd::impl::grad_accumulator(pair->w)->post_hooks().empty());
  graph.backward();
  CHECK(pair->w.grad().item<double>() == 5);
}

TEST_CASE("a layer that is replaced behind the trainer's back is named") {
  ls::World alone = ls::World::single();
  nn::Linear head(4, 2);
  const auto net = std::make_shared<nn::Module>();
  net->register_module("head", head);
  torch::optim::SGD optimizer(net->parameters(), 1.0);
  ls::Trainer<std::shared_ptr<nn::Module>> trainer(alone, net, optimizer);
  const auto loss = [&](auto&, const Tensor& x) { return head(x).sum(); };
  trainer.step(ls::Window<Tensor>(torch::ones(4)), loss);
  head = net->replace_module("head", nn::Linear(4, 2));
  CHECK_ERROR(trainer.step(torch::ones(4), loss), "parameter head.weight was registered after the trainer was built");
}

TEST_CASE("the statistics of a frozen model in training mode stay equal, as do those moved between steps") {
  Pair pair(1);
  nn::Sequential critic = mlp(torch::kFloat64, /*batch_norm=*/true);
  torch::optim::SGD optimizer(pair->parameters(), 1.0), critic_optimizer(critic->parameters(), 1.0);
  ls::Trainer<ls::Wrapped<Pair, ls::Frozen<nn::Sequential>>> trainer(world(), {pair, critic}, optimizer);
  ls::Trainer<nn::Sequential> judge(world(), critic, critic_optimizer);
  trainer.step(batch_of(rank(), 0), [](Pair& p, nn::Sequential& c, const Batch& b) { return p->w * mlp_loss(c, b); });
  CHECK(same_on_all_ranks(flat(critic->buffers())));
  mlp_loss(critic, batch_of(rank(), 1));
  judge.synchronize();
  CHECK(same_on_all_ranks(flat(critic->buffers())));
}
