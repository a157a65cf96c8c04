// Optimizers that are their own UpdateRule: Muon, and one of a user's. test_recipes.py compares Muon with PyTorch's.
#include <sstream>

#include "support.hpp"

namespace rules {

/// An elementwise rule with a count and a tensor for state, which it keeps outside `state()`.
class Lion : public torch::optim::Optimizer, public ls::UpdateRule {
 public:
  explicit Lion(std::vector<Tensor> parameters)
      : Optimizer(std::move(parameters), std::make_unique<torch::optim::SGDOptions>(0.01)) {}

  Tensor step(LossClosure) override { throw std::logic_error("the trainer calls apply()"); }
  bool is_elementwise() const override { return true; }

  void apply(const std::vector<ls::Update>& updates) override {
    for (const ls::Update& update : updates) {
      ls::Values& state = states[update.parameter.unsafeGetTensorImpl()];
      if (state.empty()) state = {{"average", torch::zeros_like(update.weight)}, {"count", 0}};
      state["count"] = state["count"].toInt() + 1;
      const Tensor average = state["average"].toTensor().lerp_(update.gradient, 1 - beta);
      update.weight.sub_(average.tanh(), rate(update.group) / static_cast<double>(state["count"].toInt()));
    }
  }

  void visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) override {
    visit("lr", rate(group));
    visit("beta", beta);
  }

  ls::Values state_of(const Tensor& parameter) const override {
    const auto found = states.find(parameter.unsafeGetTensorImpl());
    return found == states.end() ? ls::Values{} : found->second;
  }
  void set_state(const Tensor& parameter, const ls::Values& state) override {
    states[parameter.unsafeGetTensorImpl()] = state;
  }

  double beta = 0.9;
  std::map<const void*, ls::Values> states;

 private:
  double& rate(std::size_t group) {
    return static_cast<torch::optim::SGDOptions&>(param_groups()[group].options()).lr();
  }
};

inline std::vector<Tensor> with_dimensions(const nn::Sequential& net, std::int64_t dimensions) {
  std::vector<Tensor> found = net->parameters();
  std::erase_if(found, [&](const Tensor& weight) { return weight.dim() != dimensions; });
  return found;
}

/// Muon on the matrices and Lion on the rest. Every world trains on the same rows, however many ranks share them.
template <class... Policies>
struct Run {
  explicit Run(ls::World& on, torch::Dtype type = torch::kFloat64)
      : on(on), type(type), trainer(on, net, ls::optimizers(muon, lion), ls::Schedule{ls::linear(10)}) {}

  Tensor train_until(int steps) {
    while (trainer.steps() < steps) {
      const Batch all = batch_of(0, trainer.steps(), type, 11);
      const auto own = [&](const Tensor& rows) { return rows.slice(0, on.rank(), {}, on.size()); };
      trainer.step(Batch{own(all.x), own(all.y)}, [](nn::Sequential& n, const Batch& b) {
        return ls::LossSum{(n->forward(b.x) - b.y).square().sum(), b.x.size(0)};
      });
    }
    return weights_of(net);
  }

  ls::World& on;
  torch::Dtype type;
  nn::Sequential net = mlp(type);
  ls::Muon muon{with_dimensions(net, 2), ls::MuonOptions(0.02)};
  Lion lion{with_dimensions(net, 1)};
  ls::Trainer<nn::Sequential, ls::Schedule, Policies...> trainer;
};

}  // namespace rules

TEST_CASE("sharded rules equal one process, each matrix has one owner, and they resume at any size") {
  ls::World alone = ls::World::single();
  const Tensor expected = rules::Run<>(alone).train_until(5);
  const SharedFolder folder;
  rules::Run<ls::Sharded> unbroken(world()), resumed(world());
  unbroken.train_until(2);
  CHECK(world().sum(unbroken.muon.state().size()) == 2);
  CHECK(unbroken.muon.state().size() <= (world().size() > 1 ? 1 : 2));
  std::int64_t elements = 0;
  for (const auto& [parameter, state] : unbroken.lion.states) elements += state.at("average").toTensor().numel();
  CHECK(world().sum(elements) == 11);

  unbroken.trainer.save(folder.path / "all");
  resumed.trainer.load(folder.path / "all");
  CHECK(resumed.train_until(5).equal(unbroken.train_until(5)));
  CHECK(distance(unbroken.train_until(5), expected) < 1e-12);

  // Options that the run has changed are restored.
  unbroken.lion.beta = 0.5;
  unbroken.muon.param_groups()[0].set_options(ls::MuonOptions(1).adjust_lr_fn("match_rms_adamw").ns_steps(2).clone());
  unbroken.trainer.save(folder.path / "changed");
  resumed.trainer.load(folder.path / "changed");
  CHECK(resumed.train_until(6).equal(unbroken.train_until(6)));

  on_rank_0([&] {
    rules::Run<ls::Sharded> narrowed(alone);
    narrowed.trainer.load(folder.path / "all");
    narrowed.train_until(3);
    narrowed.trainer.save(folder.path / "one");
  });
  rules::Run<ls::Sharded> widened(world());
  widened.trainer.load(folder.path / "one");
  CHECK(distance(widened.train_until(5), expected) < 1e-12);
}

TEST_CASE("rules update 16-bit weights through sharded master copies") {
  const SharedFolder folder;
  using Run = rules::Run<ls::Sharded, ls::MasterWeights>;
  Run unbroken(world(), torch::kBFloat16), resumed(world(), torch::kBFloat16);
  const Tensor start = unbroken.train_until(0);
  unbroken.train_until(2);
  unbroken.trainer.save(folder.path);
  resumed.trainer.load(folder.path);
  CHECK(resumed.train_until(5).equal(unbroken.train_until(5)));
  for (const Tensor& matrix : rules::with_dimensions(resumed.net, 2)) {
    for (const auto& [name, value] : static_cast<ls::UpdateRule&>(resumed.muon).state_of(matrix))
      CHECK(value.toTensor().element_size() == 4);
  }
  const Tensor wide = rules::Run<>(world()).train_until(5);
  CHECK(distance(unbroken.train_until(5), wide) < distance(start, wide) / 4);
}

TEST_CASE("Muon steps and saves by itself, with the options of each group") {
  const auto run = [](bool interrupted) {
    nn::Sequential net = mlp();
    const std::vector<Tensor> matrices = rules::with_dimensions(net, 2);
    const Tensor still = matrices[1].clone();
    const std::vector<torch::optim::OptimizerParamGroup> groups{{{matrices[0]}},
                                                                {{matrices[1]}, ls::MuonOptions(0).clone()}};
    ls::Muon first(groups, ls::MuonOptions(0.02).nesterov(false)), second(groups);
    for (int step = 0; step < 4; ++step) {
      if (step == 2) {
        std::stringstream file;
        torch::save(first, file);
        torch::load(second, file);
      }
      ls::Muon& muon = interrupted && step >= 2 ? second : first;
      muon.zero_grad();
      mlp_loss(net, batch_of(0, step)).backward();
      muon.step();
    }
    CHECK(matrices[1].equal(still));
    return weights_of(net);
  };
  CHECK(run(true).equal(run(false)));
  CHECK_FALSE(run(false).equal(weights_of(mlp())));
}

TEST_CASE("Muon refuses what is no matrix, and bad options") {
  const std::vector<Tensor> matrix{torch::ones({2, 2})};
  CHECK_ERROR(ls::Muon(mlp()->parameters()), "holds Double[9]; give that to another optimizer");
  CHECK_ERROR(ls::Muon(matrix, ls::MuonOptions(-1)), "lr is -1");
  CHECK_ERROR(ls::Muon(matrix, ls::MuonOptions().ns_steps(100)), "from 0 to 99");
  CHECK_ERROR(ls::Muon(matrix, ls::MuonOptions().adjust_lr_fn("rms")), "adjust_lr_fn is 'rms'");
}
