// Whatever shapes the update is equal on the ranks that share a gradient, or it is an error.
#include "late_backend.hpp"
#include "optimizers.hpp"
#include "warnings.hpp"

namespace replicas {

namespace optim = torch::optim;
using Optimizer = std::unique_ptr<optim::Optimizer>;
using Plain = ls::Trainer<nn::Sequential>;

/// Makes an optimizer with state. Its second argument is some option other than the rate.
using Maker = Optimizer (*)(const nn::Sequential&, double);

template <class Kind>
Optimizer owned(const nn::Sequential& net, const auto& options) {
  return Optimizer(new Kind(net->parameters(), options));
}

Optimizer rmsprop(const nn::Sequential& net, double alpha) {
  return owned<optim::RMSprop>(net, optim::RMSpropOptions(0.01).alpha(alpha));
}

Optimizer adamw(const nn::Sequential& net, double beta) {
  return owned<optim::AdamW>(net, optim::AdamWOptions(0.01).betas({0.9, beta}));
}

Optimizer delegating(const nn::Sequential& net, double beta) {
  return owned<custom::Delegating<optim::Adam>>(net, optim::AdamOptions(0.01).betas({0.9, beta}));
}

const std::vector<Maker> makers{
    adamw,
    rmsprop,
    delegating,
    [](const nn::Sequential& net, double x) { return owned<optim::SGD>(net, optim::SGDOptions(0.1).momentum(x)); },
    [](const nn::Sequential& net, double x) {
      return owned<optim::Adagrad>(net, optim::AdagradOptions(0.1).lr_decay(x));
    },
    [](const nn::Sequential& net, double x) {
      return owned<custom::Halving<optim::Adam>>(net, optim::AdamOptions(0.01).weight_decay(x));
    }};

void train(auto& trainer, int steps) {
  for (int step = 0; step < steps; ++step) trainer.step(batch_of(rank(), step), mlp_loss);
}

void step_by_hand(nn::Sequential& net, optim::Optimizer& optimizer, const Batch& batch) {
  optimizer.zero_grad();
  mlp_loss(net, batch).backward();
  optimizer.step();
}

struct Counter : nn::Module {
  Tensor calls = register_buffer("calls", torch::zeros({}));
};

}  // namespace replicas

TEST_SUITE("two ranks") {
  TEST_CASE("a plain trainer after a local one takes rank 0's optimizer state") {
    using namespace replicas;
    for (const Maker& make : makers) {
      INFO("optimizer ", &make - makers.data());
      nn::Sequential net = mlp();
      const Optimizer optimizer = make(net, 0.5);
      {
        ls::Trainer<nn::Sequential, ls::LocalSGD<4>> local(world(), net, *optimizer);
        train(local, 3);
        local.synchronize();
      }
      Plain plain(world(), net, *optimizer);
      train(plain, 3);
      CHECK(same_on_all_ranks(weights_of(net)));
    }
  }

  TEST_CASE("optimizer state that only one rank has is copied if that is rank 0, and dropped if not") {
    using namespace replicas;
    for (const Maker& make : makers) {
      INFO("optimizer ", &make - makers.data());
      for (const int stepper : {0, 1}) {
        nn::Sequential net = mlp(), serial = mlp();
        const Optimizer optimizer = make(net, 0.5), serial_optimizer = make(serial, 0.5);
        if (rank() == stepper) step_by_hand(net, *optimizer, batch_of(0, 0));
        if (stepper == 0) step_by_hand(serial, *serial_optimizer, batch_of(0, 0));
        Plain(world(), net, *optimizer).step(batch_of(0, 1), mlp_loss);
        step_by_hand(serial, *serial_optimizer, batch_of(0, 1));
        CHECK(distance(weights_of(net), weights_of(serial)) < 1e-12);
      }
    }
  }

  TEST_CASE("state that an optimizer's own load cannot drop is an error") {
    using namespace replicas;
    nn::Sequential net = mlp();
    custom::Delegating<optim::Adam> optimizer(net->parameters(), optim::AdamOptions(0.01));
    optimizer.forgets_before_loading = false;
    if (rank() == 1) step_by_hand(net, optimizer, batch_of(0, 0));
    CHECK_ERROR(Plain(world(), net, optimizer), "state");
  }

  TEST_CASE("any option of any optimizer that differs between ranks is an error") {
    using namespace replicas;
    for (const Maker& make : makers) {
      INFO("optimizer ", &make - makers.data());
      nn::Sequential net = mlp();
      const Optimizer optimizer = make(net, by_rank(0.5, 0.6));
      CHECK_ERROR(Plain(world(), net, *optimizer), "differ");
    }
  }

  TEST_CASE("an option that changes on one rank is an error at the next step") {
    using namespace replicas;
    for (const Maker& make : makers) {
      INFO("optimizer ", &make - makers.data());
      if (make == delegating) continue;  // Its own options have no effect.
      late::World on;
      nn::Sequential net = mlp();
      const Optimizer optimizer = make(net, 0.5);
      Plain trainer(on.world, net, *optimizer);
      train(trainer, 2);
      optimizer->param_groups()[0].set_options(make(net, by_rank(0.5, 0.6))->param_groups()[0].options().clone());
      CHECK_ERROR(train(trainer, 1), "ranks disagree");
    }
  }

  TEST_CASE("optimizer state that is loaded or cleared between steps must be so on all ranks") {
    using namespace replicas;
    for (const Maker make : {adamw, rmsprop}) {
      for (const bool clears : {false, true}) {
        late::World on;
        nn::Sequential net = mlp();
        const Optimizer optimizer = make(net, 0.5);
        Plain trainer(on.world, net, *optimizer);
        train(trainer, 1);
        std::stringstream saved;
        torch::save(*optimizer, saved);
        const auto go_back = [&] {
          saved.seekg(0);
          if (clears) return optimizer->state().clear();
          torch::load(*optimizer, saved);
        };
        train(trainer, 1);
        go_back();
        train(trainer, 2);
        CHECK(same_on_all_ranks(weights_of(net)));
        if (rank() == 1) go_back();
        CHECK_ERROR(train(trainer, 1), "differs between ranks");
      }
    }
  }

  TEST_CASE("sharded optimizer state serves another sharded trainer, and is refused by an unsharded one") {
    using namespace replicas;
    using Sharded = ls::Trainer<nn::Sequential, ls::Sharded>;
    for (const Maker& make : makers) {
      INFO("optimizer ", &make - makers.data());
      nn::Sequential net = mlp(), serial = mlp();
      const Optimizer optimizer = make(net, 0.5), serial_optimizer = make(serial, 0.5);
      for (int step = 0; step < 2; ++step) {
        warnings::check_silent([&] { Sharded(world(), net, *optimizer).step(batch_of(0, step), mlp_loss); });
        step_by_hand(serial, *serial_optimizer, batch_of(0, step));
      }
      CHECK(distance(weights_of(net), weights_of(serial)) < 1e-12);
      CHECK_ERROR(Plain(world(), net, *optimizer), "shard");
    }
  }

  TEST_CASE("Ema's averages are equal whenever the weights are") {
    Probe<ls::LocalSGD<2>, ls::Ema> probe(world(), ls::Ema{.decay = 0.5});
    const auto average = [&] {
      const auto guard = probe.trainer.policy<ls::Ema>().swap_in();
      return probe.applied();
    };
    probe.trainer.step(by_rank(2.0, 6.0), linear_loss);
    CHECK(average() == by_rank(1, 3));
    probe.trainer.synchronize();
    CHECK(average() == 2);
    // Rank 1 skips the step that ends the round, and so keeps its average until the mean is taken.
    probe.trainer.step(by_rank(ls::Window{8.0}, ls::Window<double>{}), linear_loss);
    CHECK(probe.applied() == 8);
    CHECK(average() == (5 + 2) / 2.0);
  }

  TEST_CASE("verify names a Frozen model's weight that differs") {
    Pair student, teacher;
    torch::optim::SGD optimizer(student->parameters(), 1.0);
    ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> trainer(world(), {student, teacher}, optimizer);
    trainer.verify();
    teacher->v.detach().fill_(rank());
    CHECK_ERROR(trainer.verify(), "1.v");
  }

  TEST_CASE("ranks that draw the same random numbers are warned once") {
    const auto train = [](double dropout, const std::function<void()>& seed) {
      late::World on;
      nn::Sequential net = mlp();
      if (dropout > 0) net->push_back(nn::Dropout(dropout));
      torch::optim::SGD optimizer(net->parameters(), 0.1);
      replicas::Plain trainer(on.world, net, optimizer);
      seed();
      replicas::train(trainer, 5);
    };
    warnings::check_warns("::seed", [&] { train(0.5, [] { torch::manual_seed(0); }); });
    warnings::check_silent([&] { train(0.5, [] { ls::seed(world(), 0); }); });
    warnings::check_silent([&] { train(0, [] { torch::manual_seed(0); }); });
  }
}

TEST_CASE("seed gives every rank and every number a stream of its own, repeatably") {
  std::vector<double> firsts;
  for (const int number : {0, 1, 2}) {
    ls::seed(world(), number);
    const Tensor drawn = torch::rand({4}, torch::kFloat64);
    ls::seed(world(), number);
    CHECK(torch::rand({4}, torch::kFloat64).equal(drawn));
    for (const double first : world().gather(drawn[0].item<double>())) firsts.push_back(first);
  }
  std::sort(firsts.begin(), firsts.end());
  CHECK(std::adjacent_find(firsts.begin(), firsts.end()) == firsts.end());
}

TEST_CASE("whatever is registered after the trainer was built is named by save, by verify and by a later step") {
  const SharedFolder folder;
  const auto check = [&](const std::string& name, const std::function<void(Pair&)>& add) {
    Probe<> probe;
    probe.trainer.step(1.0, linear_loss);
    add(probe.pair);
    CHECK_ERROR(probe.trainer.save(folder.path), name + " was registered after the trainer was built");
    CHECK_ERROR(probe.trainer.verify(), name + " was registered after the trainer was built");

    ls::World alone = ls::World::single();
    Probe<> stepping(alone);
    stepping.trainer.fit(std::vector(2, 1.0), linear_loss);
    add(stepping.pair);
    CHECK_ERROR(stepping.trainer.fit(std::vector(2, 1.0), linear_loss), name + " was registered after");
  };
  check("late.weight", [](Pair& pair) { pair->register_module("late", nn::Linear(1, 1)); });
  check("late.calls", [](Pair& pair) { pair->register_module("late", std::make_shared<replicas::Counter>()); });
}
