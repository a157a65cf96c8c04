// Policies that users write: the two examples against plain loops, and what any policy gets from the trainer.
#include <range/v3/view/filter.hpp>

#include "../../examples/policies/gossip.hpp"
#include "../../examples/policies/top_k.hpp"
#include "late_backend.hpp"

namespace extend {

constexpr int steps = 7;
constexpr double rate = 0.1;
constexpr double max_norm = 2;
constexpr int vetoed_step = 5;

/// The last rank idles at step 2, rank 0 has a NaN at step 3, and the ranks' counts always differ.
std::vector<Tensor> window_of(int rank, int step) {
  if (step == 2 && rank == world().size() - 1) return {};
  const Tensor x = 3 * batch_of(rank, step, torch::kFloat64, 1 + (rank + step) % 3).x;
  return {step == 3 && rank == 0 ? x * NAN : x};
}

Tensor total_of(const Tensor& weight, const Tensor& x) { return (x.mm(weight.t()) - 1).square().sum(); }

struct Term {
  Tensor gradient = torch::zeros({3, 4}, torch::kFloat64);
  double count = 0;
};

Term term_of(const Tensor& weight, int rank, int step) {
  Term term;
  for (const Tensor& x : window_of(rank, step)) {
    const Tensor leaf = weight.clone().requires_grad_();
    term = {torch::autograd::grad({total_of(leaf, x)}, {leaf})[0], static_cast<double>(x.size(0))};
  }
  return term;
}

Tensor clipped(const Tensor& gradient) {
  return gradient * std::min(1.0, max_norm / (gradient.norm().item<double>() + 1e-6));
}
bool is_finite(const Tensor& tensor) { return tensor.isfinite().all().item<bool>(); }
Tensor first_weight() { return torch::arange(12, torch::kFloat64).view({3, 4}).cos(); }

struct VetoOnce {
  static constexpr ls::Hooks hooks{.before_update = true};
  static bool before_update(const ls::Step& step) { return step.number() != vetoed_step; }
};

/// This rank's weight after the steps from `first` to `last`, in a trainer that resumes from and saves to `folder`.
template <class Policy>
Tensor train(Policy policy, const std::filesystem::path& folder, int last, bool synchronize = false) {
  nn::Linear net(nn::LinearOptions(4, 3).bias(false));
  net->weight.set_data(first_weight());
  torch::optim::SGD optimizer(net->parameters(), rate);
  ls::Trainer<nn::Linear, Policy, ls::ClipNorm, ls::SkipNonFinite, VetoOnce> trainer(world(), net, optimizer, policy,
                                                                                     ls::ClipNorm{max_norm});
  trainer.resume(folder);
  while (trainer.steps() < last) {
    trainer.step(ls::Window<Tensor>(window_of(rank(), static_cast<int>(trainer.steps()) + 1)),
                 [](nn::Linear& model, const Tensor& x) { return ls::LossSum{total_of(model->weight, x), x.size(0)}; });
  }
  trainer.save(folder);
  if (synchronize) trainer.synchronize();
  return net->weight.detach();
}

/// Unbroken it gives `expected`, and restarted after every step the same bits.
template <class Policy>
void check_against(const Tensor& expected, Policy policy) {
  const SharedFolder folder;
  const Tensor unbroken = train(policy, folder.path / "unbroken", steps);
  CHECK(distance(unbroken, expected) < 1e-12);
  for (int last = 1; last < steps; ++last) train(policy, folder.path / "restarted", last);
  CHECK(train(policy, folder.path / "restarted", steps).equal(unbroken));
}

/// Its ranks step apart for two steps, and then share the third's gradient.
struct EveryThirdIsGlobal {
  static constexpr ls::Declaration declaration{.slot = ls::Slot::sync};
  static std::int64_t sharing(std::int64_t step) { return step % 3 == 0 ? ls::global_step : 1; }
  static std::int64_t next_meeting(std::int64_t) { return INT64_MAX; }
  static bool average(const ls::Step&) { return false; }
  static void synchronize(const ls::Step& step) { ls::Round().average(step, step.all_ranks()); }
};

/// Each of these three lets the ranks' weights part, as drawing from the default generator would.
struct NoisyCodec {
  static constexpr ls::Declaration declaration{.slot = ls::Slot::wire};
  static void reduce(const ls::Step&, const ls::NamedTensors& gradients) { gradients[0].tensor.fill_(rank()); }
  static void conclude(bool) {}
};

struct NoisyOptimizer : torch::optim::SGD {
  using SGD::SGD;
  Tensor step(LossClosure) override { return param_groups()[0].params()[0].add_(rank()); }
};

struct NoisyRule : torch::optim::SGD, ls::UpdateRule {
  using SGD::SGD;
  bool is_elementwise() const override { return true; }
  void apply(const std::vector<ls::Update>& updates) override { updates[0].weight.add_(rank()); }
  void visit_options(std::size_t, c10::function_ref<void(const char*, double&)>) override {}
  ls::Values state_of(const Tensor&) const override { return {}; }
  void set_state(const Tensor&, const ls::Values&) override {}
};

template <class Optimizer, class... Policies>
std::string error_of_two_steps() {
  late::World on;
  Pair pair;
  Optimizer optimizer(pair->parameters(), torch::optim::SGDOptions(1));
  ls::Trainer<Pair, Policies...> trainer(on.world, pair, optimizer);
  return error_of([&] { trainer.fit(std::vector(2, 1.0), linear_loss); });
}

struct SkipsUnasked {
  static constexpr ls::Declaration declaration{.ops = {{.op = "meddle", .stage = ls::Stage::skip}}};
  static void run(ls::At<ls::Stage::skip>, const ls::Step& step) { step.skip(); }
};

}  // namespace extend

TEST_CASE("top-k with error feedback matches a plain loop, and resumes at every step") {
  using namespace extend;
  Tensor weight = first_weight();
  std::vector<Tensor> residuals(world().size(), torch::zeros({12}, torch::kFloat64));
  for (int step = 1; step <= steps; ++step) {
    double count = 0;
    for (int r = 0; r < world().size(); ++r) count += term_of(weight, r, step).count;
    if (count == 0 || step == 3 || step == vetoed_step) continue;
    Tensor sum = torch::zeros({12}, torch::kFloat64);
    for (int r = 0; r < world().size(); ++r) {
      const Tensor all = residuals[r] + term_of(weight, r, step).gradient.view(-1) / count;
      const Tensor sent = all * (all.abs() >= std::get<0>(all.abs().sort())[9]);
      residuals[r] = all - sent;
      sum += sent;
    }
    weight = weight - rate * clipped(sum.view({3, 4}));
  }
  check_against(weight, TopK{.density = 0.25});
}

TEST_CASE("gossip matches a plain loop, and resumes at every step") {
  using namespace extend;
  const int ranks = world().size();
  std::vector<Tensor> weights(ranks, first_weight());
  for (int step = 1; step <= steps; ++step) {
    for (int r = 0; r < ranks; ++r) {
      const Term term = term_of(weights[r], r, step);
      if (term.count > 0 && is_finite(term.gradient) && step != vetoed_step)
        weights[r] = weights[r] - rate * clipped(term.gradient / term.count);
    }
    const std::vector<Tensor> before = weights;
    int sitting_out = 0;
    for (int r = 0; r < ranks; ++r) {
      const int peer = Gossip::peer_of(r, ranks, step);
      REQUIRE(Gossip::peer_of(peer, ranks, step) == r);
      sitting_out += peer == r ? 1 : 0;
      weights[r] = (before[r] + before[peer]) / 2;
    }
    CHECK(sitting_out == ranks % 2);
  }
  check_against(weights[rank()], Gossip{});

  const SharedFolder folder;
  const Tensor synchronized = train(Gossip{}, folder.path, steps, /*synchronize=*/true);
  CHECK(distance(synchronized, torch::stack(weights).mean(0)) < 1e-12);
  CHECK(same_on_all_ranks(synchronized));
}

TEST_CASE("ranks that an Averager joins again first become equal, optimizer state included") {
  Pair pair;
  torch::optim::AdamW optimizer(pair->parameters(), 0.1);
  ls::Trainer<Pair, extend::EveryThirdIsGlobal> trainer(world(), pair, optimizer);
  for (int step = 1; step <= 6; ++step) {
    trainer.step(std::cos(step * (rank() + 1.0)), linear_loss);
    CHECK(trainer.in_sync() == (step % 3 == 0));
    if (trainer.in_sync()) CHECK(same_on_all_ranks(pair->w));
  }
}

TEST_CASE("a run resumes at the step before its Averager joins the ranks again") {
  const SharedFolder folder;
  const extend::EveryThirdIsGlobal policy;
  extend::check_against(extend::train(policy, folder.path, extend::steps), policy);
}

TEST_CASE("data of unknown length ends under an Averager that plans no meeting") {
  Probe<extend::EveryThirdIsGlobal> probe;
  const std::vector<double> numbers(4 + (rank() == 0 ? 1 : 0), 1.0);
  for (auto&& window : probe.trainer.windows(numbers | ranges::views::filter([](double) { return true; }))) {
    probe.trainer.step(window, linear_loss);
    if (probe.trainer.steps() > 20) break;
  }
  CHECK(probe.trainer.steps() == 5);
}

TEST_CASE("ranks that split up may have residuals for different parameters") {
  Probe<extend::EveryThirdIsGlobal, TopK> probe(world(), TopK{.density = 1});
  probe.trainer.step(1.0, [](Pair& p, double x) { return (rank() == 0 ? p->w + p->v : p->w) * x; });
  probe.trainer.fit(std::vector(5, 1.0), linear_loss);
  CHECK(probe.applied() == near(6));
  CHECK(probe.pair->v.item<double>() == near(-1.0 / world().size()));
}

TEST_SUITE("two ranks") {
  TEST_CASE("a codec, an optimizer or an update rule that lets the weights part is an error") {
    using namespace extend;
    for (const std::string& error : {error_of_two_steps<torch::optim::SGD, NoisyCodec>(),
                                     error_of_two_steps<NoisyOptimizer>(), error_of_two_steps<NoisyRule>()})
      CHECK_MESSAGE(error.find("the replicas differ after step 1") != std::string::npos, error);
  }
}

TEST_CASE("a user's fields are checked and printed, and their run state survives new settings") {
  CHECK_ERROR(Probe<TopK>(world(), TopK{.density = 2}), "TopK's density is 2, but must be from 0 to 1");
  Probe<TopK> probe(world(), TopK{.density = 0.5});
  const std::string text = probe.trainer.describe();
  CHECK(text.starts_with("Trainer<TopK{.density = 0.5}>"));
  CHECK(text.find("guards:      gradient mode on") != std::string::npos);
  CHECK(text.find("reduces:     after the last pass") != std::string::npos);
  CHECK(text.find("collectives: an all-reduce of the counts, then those of TopK") != std::string::npos);

  probe.trainer.step(1.0, linear_loss);
  probe.trainer.policy<TopK>() = TopK{.density = 1};
  CHECK(probe.trainer.policy<TopK>().feedback.save().size() == 1);
  probe.trainer.policy<TopK>().feedback = {};
  CHECK(probe.trainer.policy<TopK>().feedback.save().empty());
}

TEST_CASE("only an op that says so may skip") {
  ls::World alone = ls::World::single();
  CHECK_ERROR(Probe<extend::SkipsUnasked>(alone).trainer.step(1.0, linear_loss), "declares .may_skip = true");
}

TEST_CASE("bad settings of the communication policies throw on all ranks at construction") {
  using Streaming = ls::StreamingDiLoCo<4>;
  const std::int64_t ranks = world().size();
  const auto levels = [](std::vector<ls::HierarchicalSGD::Level> all) {
    const Probe<ls::HierarchicalSGD> probe(world(), ls::HierarchicalSGD{std::move(all)});
  };
  CHECK_ERROR(levels({}), "HierarchicalSGD has no levels");
  CHECK_ERROR(levels({{2, 7}, {4, ranks}}), "group_size is 7, which does not divide");
  CHECK_ERROR(levels({{4, 1}, {2, ranks}}), "period is 2, but must be above that of the level before");
  CHECK_ERROR(Probe<Streaming>(world(), Streaming{.delay = 2}), "delay is 2, but must be below period / fragments");
  CHECK_ERROR(Probe<Streaming>(world(), Streaming{.fragments = 0}), "fragments is 0");
  CHECK_ERROR(Probe<ls::PowerSGD>(world(), ls::PowerSGD{.rank = 0}), "PowerSGD's rank is 0");
  CHECK_ERROR(Probe<ls::PowerSGD>(world(), ls::PowerSGD{.rank = 4}), "PowerSGD's warmup");
  CHECK_ERROR(Probe<ls::HybridSharded>(world(), ls::HybridSharded{7}), "group_size is 7, which does not divide");
  if (ranks == 1) return;
  CHECK_ERROR(levels({{2, 1}}), "must be the world's size in the last level");
  CHECK_ERROR((Probe<ls::HybridSharded, ls::PostLocalSGD<2, 3>>(world(), ls::HybridSharded{ranks})),
              "must divide that of the sync policy");
  CHECK_ERROR(Probe<TopK>(world(), TopK{.density = rank() == 0 ? 0.5 : 1}),
              "rank 1 has the policies <TopK{.density = 1}>");
}
