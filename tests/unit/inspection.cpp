// Looking at a run gives the true figure, and does not change the run.
#include "bare_runner.hpp"

namespace inspection {

struct Doubled {
  static constexpr ls::Declaration declaration{
      .name = "Doubled", .traits = ls::Trait::offers_weights, .hooks = {.save = true, .load = true}};

  static ls::Values save(const ls::Step& step) {
    ls::Values values;
    for (const auto& [name, weight] : step.parameters()) values[name] = 2 * weight;
    return values;
  }
  static void load(const ls::Step&, const ls::Values&) {}
};

/// It counts its calls in eval mode too.
struct Tally : nn::Module {
  Tensor forward(const Tensor& x) {
    calls.add_(x.detach().abs().mean());
    return x + 0.01 * (calls.clone() + torch::rand_like(x));
  }
  Tensor calls = register_buffer("calls", torch::zeros({}));
};

template <class... Policies>
struct Run {
  explicit Run(torch::Dtype type, auto... settings)
      : type(type), trainer(world(), net, optimizer, ls::Ema{.decay = 0.5}, settings...) {
    ls::seed(world(), 3);
  }

  nn::Sequential make_net() const {
    nn::Sequential made = mlp(type, /*batch_norm=*/true);
    made->push_back(std::make_shared<Tally>());
    made->to(type);
    return made;
  }

  void step() { trainer.step(batch_of(rank(), trainer.steps(), type), mlp_loss); }

  Tensor evaluate() { return trainer.evaluate(std::vector{batch_of(rank(), 99, type)}, mlp_loss).loss; }

  /// The loss of the weights, and that of their averages.
  Tensor figures() {
    const Tensor plain = evaluate();
    const auto guard = trainer.template policy<ls::Ema>().swap_in();
    return flat({plain, evaluate()});
  }

  Tensor state() {
    const Tensor trained = flat({weights_of(net), flat(net->buffers())});
    const auto guard = trainer.template policy<ls::Ema>().swap_in();
    return flat({trained, weights_of(net)});
  }

  torch::Dtype type;
  nn::Sequential net = make_net();
  torch::optim::AdamW optimizer{net->parameters(), 0.01};
  ls::Trainer<nn::Sequential, ls::Ema, Policies...> trainer;
};

template <class... Policies>
void check_evaluation(torch::Dtype type, auto... settings) {
  Run<Policies...> unseen(type, settings...);
  for (int step = 0; step < 9; ++step) unseen.step();

  Run<Policies...> synchronized(type, settings...);
  for (int step = 0; step < 6; ++step) synchronized.step();
  synchronized.trainer.synchronize();
  const Tensor wanted = synchronized.figures();

  Run<Policies...> seen(type, settings...);
  for (int step = 1; step <= 9; ++step) {
    seen.step();
    const Tensor figures = seen.figures();
    if (step == 6) CHECK(figures.equal(wanted));
  }
  CHECK(seen.trainer.in_sync() == unseen.trainer.in_sync());
  CHECK(seen.state().equal(unseen.state()));
}

struct Labelled {
  Tensor x;
  std::string source;
  Tensor scale;
};

struct Views {
  Tensor x[2];
};

/// Its fields cannot be counted, so it has no rows.
struct Placed {
  Tensor x;
  torch::Device device = torch::kCPU;
};

}  // namespace inspection

TEST_CASE("evaluate gives the figure of a synchronized run, and leaves no trace") {
  using inspection::check_evaluation;
  check_evaluation<>(torch::kFloat64);
  check_evaluation<ls::DiLoCo<4>>(torch::kBFloat16);
  check_evaluation<ls::StreamingDiLoCo<4>>(torch::kFloat64);
}

TEST_CASE("evaluate puts a Frozen model in eval mode, and back") {
  Pair student, teacher;
  torch::optim::SGD optimizer(student->parameters(), 1.0);
  ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> trainer(world(), {student, teacher}, optimizer);
  const auto in_training = [](Pair&, Pair& frozen, int) { return torch::full({}, frozen->is_training() ? 1.0 : 0.0); };
  CHECK(trainer.evaluate(std::vector{0}, in_training).loss.item<double>() == 0);
  CHECK(teacher->is_training());
}

TEST_CASE("evaluate weighs bare means by rows if the tensors of every batch agree on those, and else by batches") {
  Probe<> probe;
  const auto mean_of = [&](const auto& batches, auto values) {
    const ls::StepResult result = probe.trainer.evaluate(batches, [&](Pair&, const auto& batch) {
      const Tensor x = values(batch);
      return ls::LossSum{.total = x.mean(), .metrics = {{"bare", x.mean()}, {"counted", x.sum(), x.numel()}}};
    });
    CHECK(result.metrics.at("bare").item<double>() == near(result.loss.item<double>()));
    CHECK(result.metrics.at("counted").item<double>() == near(1));
    return result.loss.item<double>();
  };
  const Tensor full = torch::zeros({3}), last = torch::full({1}, 4.0), none = torch::zeros({0}),
               scalar = torch::ones({});
  const auto x = [](const auto& batch) { return batch.x; };
  const auto first = [](const auto& batch) { return batch.at(0); };
  CHECK(mean_of(std::vector{full, last, none}, [](const Tensor& batch) { return batch; }) == 1);
  CHECK(mean_of(std::vector<inspection::Labelled>{{full, "a", scalar}, {last, "b", {}}}, x) == 1);
  CHECK(mean_of(std::vector<std::map<int, Tensor>>{{{0, full}, {1, full}}, {{0, last}}}, first) == 1);
  CHECK(mean_of(std::vector<inspection::Views>{{{full, full}}, {{last, last}}}, [](auto& each) { return each.x[0]; }) ==
        1);
  struct Derived : inspection::Placed {
    auto tensors() { return std::tie(x); }
  };
  CHECK(mean_of(std::vector<Derived>{{{full}}, {{last}}}, x) == 1);
  CHECK(mean_of(std::vector<inspection::Placed>{{full}, {last}}, x) == 2);
  CHECK(mean_of(std::vector<ls::Tensors>{{full, full}, {last, rank() == 0 ? full : last}}, first) == 2);

  const auto one_token = [](Pair&, const Tensor& batch) { return ls::LossSum{batch[0], 1}; };
  CHECK(probe.trainer.evaluate(std::vector{full, last}, one_token).loss.item<double>() == 2);
}

TEST_CASE("the weights of a checkpoint from the middle of a round are the mean of the ranks'") {
  const SharedFolder folder;
  Probe<ls::LocalSGD<4>, ls::Ema> probe(world(), ls::Ema{.decay = 0.5});
  probe.trainer.step(2.0 * (1 + rank()), linear_loss);
  probe.trainer.save(folder.path);
  Pair imported;
  ls::import_weights(imported, folder.path);
  CHECK(-imported->w.item<double>() == near(1 + world().size()));
  ls::import_weights(imported, folder.path, {.ema = true});
  CHECK(-2 * imported->w.item<double>() == near(1 + world().size()));
}

TEST_CASE("an import with `ema` takes the weights that a user's policy offers, whatever the order of the policies") {
  const SharedFolder folder;
  int saves = 0;
  const auto imported_from = [&](auto&& probe) {
    const std::filesystem::path checkpoint = folder.path / std::to_string(++saves);
    probe.trainer.step(2.0, linear_loss);
    probe.trainer.save(checkpoint);
    Pair imported;
    ls::import_weights(imported, checkpoint, {.ema = true});
    return imported->w.item<double>();
  };
  using inspection::Doubled;
  CHECK(imported_from(Probe<Doubled>(world())) == -4);
  CHECK(imported_from(Probe<ls::Ema, Doubled>(world(), ls::Ema{.decay = 0.5})) == -4);
  CHECK(imported_from(Probe<Doubled, ls::Ema>(world(), ls::Ema{.decay = 0.5})) == -4);
  CHECK_ERROR(imported_from(Probe<>(world())), "no averages");
}

TEST_CASE("synchronized weights nest, refuse a step, and are taken back after an exception") {
  BareRunner<ls::DiLoCo<4>> run;
  run.step();
  run.pair->w.detach().add_(rank());
  const Tensor own = weights_of(run.pair);
  const auto look_and_step = [&] {
    const Tensor synchronized = weights_of(run.pair);
    CHECK((run.runner.in_sync() && same_on_all_ranks(synchronized) && !synchronized.equal(own)));
    run.runner.with_synchronized_weights([&] { CHECK(weights_of(run.pair).equal(synchronized)); });
    run.step();
  };
  CHECK_ERROR(run.runner.with_synchronized_weights(look_and_step), "inside an evaluation");
  CHECK(weights_of(run.pair).equal(own));
  CHECK_FALSE(run.runner.in_sync());
}

TEST_CASE("the rate of a step is the one that its update used") {
  BareRunner<ls::Schedule> run(ls::Schedule{ls::step_decay(1, 0.5)});
  run.step();
  run.step();
  CHECK(run.runner.learning_rate().value_or(0) == 0.05);
}
