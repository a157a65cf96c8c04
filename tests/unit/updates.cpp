// Several optimizers at once, parameter groups, and master weights.
#include <fstream>

#include "optimizers.hpp"
#include "support.hpp"

namespace updates {

/// Divides by the norm over all its parameters.
struct Normalised : torch::optim::SGD {
  using SGD::SGD;
  Tensor step(LossClosure closure) override {
    nn::utils::clip_grad_norm_(param_groups()[0].params(), 1);
    return SGD::step(closure);
  }
};

}  // namespace updates

TEST_CASE("several optimizers must together hold each trained parameter once") {
  Pair pair;
  torch::optim::SGD both(pair->parameters(), 1.0), first({pair->w}, 1.0), second({pair->v}, 1.0);
  torch::optim::SGD none(std::vector<Tensor>{}, 1.0);
  CHECK_ERROR(ls::Trainer<Pair>(world(), pair, ls::optimizers(both, second)), "parameter v ");
  CHECK_ERROR(ls::Trainer<Pair>(world(), pair, ls::optimizers(first, none)), "parameter v ");
  CHECK_ERROR(ls::Trainer<Pair>(world(), pair, ls::optimizers(first, second, first)), "parameter w ");
}

TEST_CASE("a 16-bit weight takes steps below its precision, unless master weights are turned off") {
  const auto trained = []<class... Policies>(torch::Dtype type, Policies... settings) {
    Pair pair(1, type);
    torch::optim::SGD optimizer(pair->parameters(), 0x1p-13);
    ls::Trainer<Pair, Policies...> trainer(world(), pair, optimizer, settings...);
    trainer.fit(std::vector(64, 1.0), linear_loss);
    CHECK((pair->w.scalar_type() == type));
    return pair->w.template item<double>();
  };
  for (const torch::Dtype type : {torch::kBFloat16, torch::kFloat16}) {
    CHECK(trained(type) == 1 - 0x1p-7);
    CHECK(trained(type, ls::Sharded{}) == 1 - 0x1p-7);
    CHECK(trained(type, ls::MasterWeights{.enabled = false}) == 1);
  }
}

TEST_CASE("a checkpoint without master weights loads, and its optimizer state is widened") {
  const auto check = []<class Optimizer>(std::type_identity<Optimizer>) {
    const SharedFolder folder;
    for (const bool masters : {false, true}) {
      Pair pair(1, torch::kBFloat16);
      Optimizer optimizer(pair->parameters(), 0.125);
      ls::Trainer<Pair, ls::MasterWeights> trainer(world(), pair, optimizer, ls::MasterWeights{masters});
      trainer.resume(folder.path);
      trainer.step(2.0, linear_loss);
      trainer.save(folder.path);
      const auto& state =
          static_cast<torch::optim::AdamParamState&>(*optimizer.state().at(pair->w.unsafeGetTensorImpl()));
      CHECK(state.step() == (masters ? 2 : 1));
      CHECK(state.exp_avg().element_size() == (masters ? 4 : 2));
      CHECK(pair->w.item<double>() == (masters ? 0.75 : 0.875));
    }
  };
  check(std::type_identity<torch::optim::Adam>{});
  check(std::type_identity<custom::Halving<torch::optim::Adam>>{});
}

TEST_CASE("RMSprop and Adagrad take the steps of their own step(), and their state is saved without an archive") {
  using namespace torch::optim;
  const auto check = []<class Optimizer>(std::type_identity<Optimizer>, const auto& options) {
    const SharedFolder folder;
    nn::Sequential serial = mlp();
    Optimizer serial_optimizer(serial->parameters(), options);
    for (int step = 0; step < 3; ++step) {
      nn::Sequential net = mlp();
      Optimizer optimizer(net->parameters(), options);
      ls::Trainer<nn::Sequential, ls::Sharded> trainer(world(), net, optimizer);
      trainer.resume(folder.path);
      trainer.step(batch_of(rank(), step), mlp_loss);
      trainer.save(folder.path);

      serial_optimizer.zero_grad();
      for (int r = 0; r < world().size(); ++r) (mlp_loss(serial, batch_of(r, step)) / world().size()).backward();
      serial_optimizer.step();
      CHECK(distance(weights_of(net), weights_of(serial)) < 1e-10);
    }
    for (const auto& file : std::filesystem::directory_iterator(folder.path)) {
      const std::string bytes(std::istreambuf_iterator<char>(std::ifstream(file.path()).rdbuf()), {});
      CHECK(bytes.find("optimizer/archive") == std::string::npos);
    }
  };
  check(std::type_identity<RMSprop>{}, RMSpropOptions(0.01));
  check(std::type_identity<RMSprop>{}, RMSpropOptions(0.01).momentum(0.5).centered(true).weight_decay(0.1));
  check(std::type_identity<Adagrad>{},
        AdagradOptions(0.1).lr_decay(0.5).weight_decay(0.1).initial_accumulator_value(1));
}

TEST_CASE("SAM refuses 16-bit weights, which would round its move away") {
  ls::World alone = ls::World::single();
  Pair pair(1, torch::kBFloat16);
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  ls::Trainer<Pair, ls::SAM> trainer(alone, pair, optimizer);
  CHECK_ERROR(trainer.step(1.0, linear_loss), "parameter w has 16 bits");
}

TEST_CASE("a loss that reaches no parameter is an error at any step, unless it counts nothing") {
  ls::World alone = ls::World::single();
  Probe<> probe(alone);
  const auto detached = [](Pair& p, int count) { return ls::LossSum{p->w.detach(), count}; };
  probe.trainer.step(1.0, linear_loss);
  CHECK(probe.trainer.step(0, detached).skipped);
  CHECK_ERROR(probe.trainer.step(1, detached), "step 3 depends on no parameter");
  CHECK_ERROR(probe.trainer.step(1, detached), "step 3 depends on no parameter");
  CHECK(probe.applied() == 1);
}

TEST_CASE("add_group keeps options that equal their defaults, and groups that LibTorch has made alike are an error") {
  using torch::optim::SGDOptions;
  const auto decay_of_second_group = [](bool with_add_group, double first_decay) {
    Pair pair(1);
    torch::optim::SGD optimizer({pair->w}, SGDOptions(1).weight_decay(first_decay));
    if (with_add_group) {
      ls::add_group(optimizer, {pair->v}, SGDOptions(1).weight_decay(0));
    } else {
      optimizer.add_param_group({{pair->v}, std::make_unique<SGDOptions>(SGDOptions(1).weight_decay(0))});
    }
    ls::Trainer<Pair>(world(), pair, optimizer).step(0.0, [](Pair& p, double x) { return (p->w + p->v) * x; });
    CHECK(pair->w.item<double>() == 1 - first_decay);
    return 1 - pair->v.item<double>();
  };
  CHECK(decay_of_second_group(true, 0.5) == 0);
  CHECK(decay_of_second_group(true, 0) == 0);
  double decay = 0;
  const std::string error = error_of([&] { decay = decay_of_second_group(false, 0.5); });
  CHECK(decay == 0);
  CHECK_MESSAGE((error == "no error" || error.find("add_group") != std::string::npos), error);

  torch::optim::SGD sgd(std::vector<Tensor>{}, 1.0);
  CHECK_ERROR(ls::add_group(sgd, {}, torch::optim::AdamOptions()), "another kind of optimizer");
}

TEST_CASE("a head's rate is kept or refused beside a group that differs, also after a warm-up has set the rates") {
  using torch::optim::AdamWOptions;
  nn::Sequential net = mlp();
  const std::vector<Tensor> all = net->parameters();
  torch::optim::AdamW optimizer({all[0], all[2]}, AdamWOptions(1e-5));
  optimizer.add_param_group({{all[1]}, std::make_unique<AdamWOptions>(AdamWOptions(1e-5).weight_decay(0))});
  optimizer.add_param_group({{all[3]}, std::make_unique<AdamWOptions>(1e-3)});
  const auto build = [&] { const ls::Trainer<nn::Sequential> trainer(world(), net, optimizer); };
  const bool kept = optimizer.param_groups()[2].options().get_lr() == 1e-3;
  CHECK_ERROR(build(), (kept ? "no error" : "add_group"));
  for (auto& group : optimizer.param_groups()) group.options().set_lr(group.options().get_lr() / 100);
  CHECK_ERROR(build(), (kept ? "no error" : "add_group"));
}

TEST_SUITE("two ranks") {
  TEST_CASE("an optimizer of the user's is not sharded unless it has declared what its update reads") {
    Pair pair;
    updates::Normalised optimizer(pair->parameters(), 0.1);
    using Sharded = ls::Trainer<Pair, ls::Sharded>;
    CHECK_ERROR(Sharded(world(), pair, optimizer), "PerParameterStep");
    ls::Trainer<Pair>(world(), pair, optimizer).step(3.0, [](Pair& p, double x) { return (p->w + p->v) * x; });
    CHECK(weights_of(pair).norm().item<double>() == near(0.1, 1e-6));
  }
}

TEST_CASE("the sparse gradient of a bf16 table counts every lookup of a frequent token") {
  using torch::nn::Embedding;
  Embedding table(torch::nn::EmbeddingOptions(2, 1).sparse(true)._weight(torch::zeros({2, 1}, torch::kBFloat16)));
  torch::optim::SGD optimizer(table->parameters(), 1.0);
  ls::Trainer<Embedding> trainer(world(), table, optimizer);
  trainer.step(torch::zeros({1024 * (std::int64_t{1} + rank())}, torch::kInt64),
               [](Embedding& embed, const Tensor& tokens) { return embed(tokens).to(torch::kFloat32).sum(); });
  CHECK(table->weight[0].item<double>() == -512 * (1 + world().size()));
  CHECK(table->weight[1].item<double>() == 0);
}

TEST_CASE("weights over one memory get both updates, or are refused if each would have a master copy") {
  const auto train = [](torch::Dtype type, bool masters) {
    ls::World alone = ls::World::single();
    Pair pair(0, type);
    pair->register_parameter("narrow", torch::zeros({}, torch::kBFloat16));
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::Trainer<Pair, ls::MasterWeights> trainer(alone, pair, optimizer, ls::MasterWeights{.enabled = masters});
    pair->v.set_data(pair->w);
    trainer.step(1.0, [](Pair& p, double x) { return (p->w + 2 * p->v) * x; });
    return pair->w.item<double>();
  };
  CHECK(train(torch::kFloat32, true) == -3);
  CHECK(train(torch::kBFloat16, false) == -3);
  CHECK_ERROR(train(torch::kBFloat16, true), "w and v are two tensors over one memory");
}

TEST_CASE("a weight that the user changes replaces its master copy, however it is changed") {
  const std::vector<void (*)(const Tensor&)> changes{
      [](const Tensor& w) { w.detach().fill_(2); }, [](const Tensor& w) { w.data().fill_(2); },
      [](const Tensor& w) { w.set_data(torch::full({}, 2, torch::kBFloat16)); }};
  for (const auto change : changes) {
    Pair pair(1, torch::kBFloat16);
    torch::optim::SGD optimizer(pair->parameters(), 0x1p-10);
    ls::Trainer<Pair> trainer(world(), pair, optimizer);
    const auto loss = [](Pair& p, double x) { return (p->w + p->v) * x; };
    trainer.step(1.5, loss);
    change(pair->w);
    trainer.step(1.5, loss);
    CHECK(pair->w.item<double>() == 2);
    CHECK(pair->v.item<double>() == 1 - 0x1p-8);  // The other copy has kept its low bits.
  }
}
