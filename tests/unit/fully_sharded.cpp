// Sharded weights. The drawn lives compare them with the plain loop too.
#include <malloc.h>

#include "../../examples/benchmarks/process_status.hpp"
#include "../../examples/optimizers/schedule_free.hpp"
#include "allocations.hpp"
#include "support.hpp"

namespace fully_sharded {

inline constexpr ls::FullySharded each_alone{.unit_bytes = 1, .min_bytes = 0};

struct ExpertsImpl : nn::Module {
  explicit ExpertsImpl(std::int64_t width = 5, torch::Dtype type = torch::kFloat64) {
    torch::manual_seed(1);
    for (int i = 0; i < 12; ++i) layers.push_back(register_module(std::to_string(i), nn::Linear(width, width)));
    to(type);
  }

  std::vector<nn::Linear> layers;
};
TORCH_MODULE(Experts);

/// The layers that a batch goes through.
using Route = std::vector<int>;

inline Tensor loss(Experts& net, const Route& route) {
  const Tensor& like = net->layers[0]->weight;
  Tensor x = torch::arange(like.size(0), like.options()).sin().unsqueeze(0);
  for (const int layer : route) x = net->layers[layer](x).tanh();
  return x.square().mean();
}

/// Ranks go through other layers, in other orders and some twice, and now and then one has no batch.
inline ls::Window<Route> window_of(std::int64_t step) {
  ls::Window<Route> window;
  for (std::int64_t batch = (step + rank()) % 3; batch > 0; --batch) {
    Route route;
    for (std::int64_t i = 0; i < 3 + batch + rank(); ++i)
      route.push_back(static_cast<int>((step + i * i * (rank() + batch)) % 11));
    window.push_back(route);
  }
  return window;
}

template <class Optimizer, class... Policies>
struct Run {
  explicit Run(ls::World& on, auto... settings) : trainer(on, net, optimizer, settings...) {}

  Run& train(int steps) {
    for (int i = 0; i < steps; ++i) trainer.step(window_of(trainer.steps()), loss);
    return *this;
  }

  Tensor weights() {
    Tensor all;
    trainer.with_offered_weights([&] { all = weights_of(net); });
    return all;
  }

  /// Every rank has the same batch, so their number does not matter.
  Tensor step_alike() {
    trainer.step(ls::Window<Route>{Route{0, 1}}, loss);
    return weights();
  }

  Tensor averages() {
    const auto guard = trainer.template policy<ls::Ema>().swap_in();
    return weights();
  }

  Experts net;
  Optimizer optimizer{net->parameters(), torch::optim::AdamWOptions(0.05)};
  ls::Trainer<Experts, ls::Accumulate<2>, Policies...> trainer;
};

/// The trait alone says whether weights are sharded.
struct WithoutNumbers {
  static constexpr ls::Declaration declaration{.slot = ls::Slot::state, .traits = ls::Trait::shards_weights};
};

/// Pulls each weight towards a running mean, which it saves under a prefix.
struct Anchor {
  ls::RunState<ls::ParameterState> means = {};
  static constexpr ls::Declaration declaration{
      .name = "Anchor", .traits = ls::Trait::keeps_pieces, .hooks = {.after_step = true, .save = true, .load = true}};

  void fields(ls::Fields&) {}
  void after_step(const ls::Step& step) {
    const ls::NamedTensors own = step.local_parameters();
    const ls::Tensors kept = means.of(own);
    for (std::size_t i = 0; i < own.size(); ++i) own[i].tensor.lerp_(kept[i].lerp_(own[i].tensor, 0.5), 0.5);
  }
  ls::Values save(const ls::Step&) const {
    ls::Values values;
    means.save(values, "means/");
    return values;
  }
  void load(const ls::Step&, const ls::Values& values) { means.load(values, "means/"); }
};

/// Adds a running mean of this rank's part of the gradient to that.
struct Momentum {
  ls::RunState<ls::ParameterState> means = {};
  static constexpr ls::Declaration declaration{.name = "Momentum",
                                               .hooks = {.before_update = true, .save = true, .load = true}};

  void fields(ls::Fields&) {}
  void before_update(const ls::Step& step) {
    const ls::NamedTensors own = step.gradients();
    const ls::Tensors kept = means.of(own);
    for (std::size_t i = 0; i < own.size(); ++i) own[i].tensor.add_(kept[i].lerp_(own[i].tensor, 0.5), 2);
  }
  ls::Values save(const ls::Step&) const {
    ls::Values values;
    means.save(values, "");
    return values;
  }
  void load(const ls::Step&, const ls::Values& values) { means.load(values, ""); }
};

using torch::optim::AdamW;
inline ls::Ema ema() { return {.decay = 0.7}; }

}  // namespace fully_sharded

TEST_CASE("ranks that use different sharded weights, or none, train and evaluate as without sharding") {
  using namespace fully_sharded;
  Run<AdamW> plain(world());
  const Tensor expected = plain.train(7).weights();
  const double evaluated = plain.trainer.evaluate(window_of(1), loss).loss.item<double>();
  const std::int64_t pairs = world().size() % 2 == 0 ? 2 : 1;
  for (const ls::FullySharded settings : {each_alone, {.unit_bytes = 500, .min_bytes = 100}, {1, 0, pairs}, {}}) {
    Run<AdamW, ls::FullySharded> sharded(world(), settings);
    CHECK(distance(sharded.train(7).weights(), expected) < 1e-12);
    CHECK(sharded.trainer.evaluate(window_of(1), loss).loss.item<double>() == near(evaluated));
  }
  Run<AdamW, WithoutNumbers> users(world());
  CHECK(distance(users.train(7).weights(), expected) < 1e-12);
  CHECK_ERROR(users.net->layers[0]->bias.sum(), "unshard");
  CHECK(distance(Run<ScheduleFreeAdamW, ls::FullySharded>(world(), each_alone).train(7).weights(),
                 Run<ScheduleFreeAdamW>(world()).train(7).weights()) < 1e-12);
}

TEST_CASE("a sharded weight outside a pass is an error that names unshard, which keeps changes") {
  using namespace fully_sharded;
  const SharedFolder folder;
  std::optional<Run<AdamW, ls::FullySharded>> run(std::in_place, world(), each_alone);
  const Tensor weight = run->net->layers[11]->weight;
  run->train(1);
  const auto touch_in_every_way = [&] {
    CHECK_ERROR(weight.sum(), "unshard");
    CHECK_ERROR(weight[0][0].item<double>(), "unshard");
    CHECK_ERROR(weight.detach().mul_(2), "unshard");
    CHECK_ERROR(weight.const_data_ptr(), "unshard");
    CHECK_ERROR(std::ostringstream() << weight, "unshard");
    CHECK_ERROR(torch::save(weight, folder.path / "weight.pt"), "unshard");
  };
  CHECK(traffic_of(touch_in_every_way).collectives == 0);
  CHECK_ERROR(ls::export_weights(run->net, folder.path / "weights.pt"), "unshard");
  torch::optim::SGD sgd(run->net->parameters(), 1);
  CHECK_ERROR((ls::Trainer<Experts>(world(), run->net, sgd)), "sharded by another trainer");

  run->trainer.unshard();
  weight.detach().fill_(3);
  run->train(2).trainer.unshard();
  CHECK(weight.eq(3).all().item<bool>());
  run->train(1);
  run.reset();
  touch_in_every_way();

  ls::World alone = ls::World::single();
  Run<AdamW, ls::FullySharded> writing(alone, each_alone);
  const auto clamp = [](Experts& net, const Route&) { return net->layers[0]->weight.detach().clamp_(0).sum(); };
  CHECK_ERROR(writing.trainer.step(ls::Window{Route()}, clamp), "0.weight is sharded, and cannot be changed here");
}

TEST_CASE("a 16-bit copy of a sharded weight keeps its values") {
  using namespace fully_sharded;
  Run<AdamW, ls::FullySharded> run(world(), each_alone);
  const Experts start;
  const bool copies = rank() == world().size() - 1;
  Tensor from_access, from_loss;
  run.trainer.with_offered_weights([&] {
    if (copies) from_access = run.net->layers[0]->weight.detach().to(torch::kBFloat16);
    weights_of(run.net);
  });
  run.trainer.step(ls::Window{Route{0, 1, 2, 3}}, [&](Experts& net, const Route& route) {
    if (copies) from_loss = net->layers[3]->weight.detach().to(torch::kBFloat16);
    return loss(net, route);
  });
  const auto check_copies = [&] {
    if (!copies) return;
    CHECK(from_access.equal(start->layers[0]->weight.to(torch::kBFloat16)));
    CHECK(from_loss.equal(start->layers[3]->weight.to(torch::kBFloat16)));
  };
  run.train(2).trainer.with_offered_weights(check_copies);
  run.trainer.unshard();
  check_copies();
}

TEST_CASE("set_data on a sharded weight is an error that changes nothing") {
  using namespace fully_sharded;
  Run<AdamW, ls::FullySharded> run(world(), each_alone);
  const Tensor weight = run.train(1).net->layers[0]->weight, zeros = torch::zeros({5, 5}, torch::kFloat64);
  CHECK_ERROR(weight.set_data(zeros), "0.weight is sharded, and set_data()");
  CHECK(distance(run.train(1).weights(), Run<AdamW>(world()).train(2).weights()) < 1e-12);
  run.trainer.unshard();
  CHECK_NOTHROW(weight.set_data(zeros));
}

TEST_CASE("sharded weights are not swapped while other ranks may be reading them") {
  using namespace fully_sharded;
  Run<AdamW, ls::FullySharded, ls::Ema> run(world(), each_alone, ls::Ema{0.5});
  const Tensor before = run.train(2).weights();
  CHECK_ERROR(run.trainer.with_offered_weights([&] { run.averages(); }), "not inside");
  CHECK(run.weights().equal(before));
}

TEST_CASE("checkpoints move between sharded weights, a sharded optimizer and neither, and between sizes") {
  using namespace fully_sharded;
  const SharedFolder folder;
  using Fully = Run<AdamW, ls::FullySharded, ls::Ema>;
  Fully first(world(), each_alone, ema());
  first.train(3).trainer.save(folder.path / "fully", {}, {.background = true});
  const Tensor saved = first.weights(), saved_averages = first.averages();
  first.train(3).trainer.wait_for_save();

  Fully resumed(world(), each_alone, ema());
  resumed.trainer.load(folder.path / "fully");
  CHECK(resumed.train(3).weights().equal(first.weights()));
  CHECK(resumed.averages().equal(first.averages()));

  Run<AdamW, ls::Sharded, ls::Ema> partly(world(), ema());
  partly.trainer.load(folder.path / "fully");
  partly.train(1).trainer.save(folder.path / "partly");
  resumed.trainer.load(folder.path / "partly");
  CHECK(distance(resumed.train(2).averages(), first.averages()) < 1e-12);

  ls::World alone = ls::World::single();
  Run<AdamW, ls::Ema> plain(alone, ema());
  plain.trainer.load(folder.path / "fully");
  CHECK(plain.weights().equal(saved));
  on_rank_0([&] { plain.trainer.save(folder.path / "plain"); });
  resumed.trainer.load(folder.path / "plain");
  CHECK(distance(resumed.train(3).weights(), first.weights()) < 1e-12);

  const Experts opened;
  ls::import_weights(opened, folder.path / "fully", {.ema = true});
  CHECK(weights_of(opened).equal(saved_averages));
  Experts wider(6);
  AdamW adamw(wider->parameters());
  CHECK_ERROR((ls::Trainer<Experts, ls::FullySharded>(world(), wider, adamw, each_alone).load(folder.path / "fully")),
              "it is for another model: it has 0.weight as Double[5, 5], not Double[6, 6]");
}

TEST_CASE("a policy's pieces under a prefix resume on another number of ranks") {
  using namespace fully_sharded;
  const SharedFolder folder;
  using Anchored = Run<AdamW, ls::FullySharded, Anchor>;
  ls::World alone = ls::World::single();
  Anchored all(world(), each_alone), one(alone, each_alone);
  all.step_alike();
  all.trainer.save(folder.path / "all");
  one.trainer.load(folder.path / "all");
  on_rank_0([&] { one.trainer.save(folder.path / "one"); });
  const Tensor unbroken = all.step_alike();
  CHECK(distance(one.step_alike(), unbroken) < 1e-12);
  all.trainer.load(folder.path / "one");
  CHECK(distance(all.step_alike(), unbroken) < 1e-12);
}

TEST_CASE("a policy's state for its shard of the gradient resumes in its place when groups are joined") {
  using namespace fully_sharded;
  const SharedFolder folder;
  const std::int64_t pairs = world().size() % 2 == 0 ? 2 : 1;
  const ls::HybridSharded sharding{.group_size = pairs};
  Run<AdamW, ls::HybridSharded, ls::LocalSGD<1>, Momentum> apart(world(), sharding,
                                                                 ls::LocalSGD<1>{.group_size = pairs});
  apart.step_alike();
  apart.trainer.save(folder.path);
  Run<AdamW, ls::HybridSharded, Momentum> joined(world(), sharding);
  joined.trainer.load(folder.path);
  CHECK(distance(joined.step_alike(), apart.step_alike()) < 1e-9);
}

TEST_CASE("importing inside build_paged gives the file's weights") {
  using namespace fully_sharded;
  const SharedFolder folder;
  const Experts saved(300, torch::kFloat32);
  for (const Tensor& weight : saved->parameters()) weight.detach().add_(1);
  on_rank_0([&] { ls::export_weights(saved, folder.path / "start.pt"); });
  const Experts paged = ls::build_paged([&] {
    Experts net(300, torch::kFloat32);
    ls::import_weights(net, folder.path / "start.pt");
    return net;
  });
  CHECK(weights_of(paged).equal(weights_of(saved)));
}

TEST_CASE("training goes on after a swap_in that has failed on one rank") {
  using namespace fully_sharded;
  const ls::FullySharded whole_biases{.unit_bytes = 1, .min_bytes = 100};
  Run<AdamW, ls::FullySharded, ls::Ema> run(world(), whole_biases, ls::Ema{.decay = 0.5});
  run.train(2);
  if (rank() == 0) {
    const Tensor bias = run.net->layers[0]->bias, before = bias.detach();
    bias.set_data(before.narrow(0, 0, 1));
    CHECK_ERROR(run.averages(), "a policy's state for it is");
    bias.set_data(before);
  }
  CHECK(same_on_all_ranks(run.train(2).averages()));
}

TEST_CASE("frozen sharded weights may be left out of a checkpoint") {
  using namespace fully_sharded;
  const SharedFolder folder;
  const auto train = [&](std::int64_t steps, const std::string& checkpoint, double frozen_value) {
    Experts net;
    net->layers[1]->weight.requires_grad_(false).fill_(frozen_value);
    AdamW adamw(net->parameters(), 0.05);
    ls::Trainer<Experts, ls::FullySharded> trainer(world(), net, adamw, each_alone);
    trainer.fit([] { return Route{0, 1, 2 + rank()}; }, loss,
                {.checkpoint = checkpoint, .progress = false, .steps = steps, .save = {.omit_frozen = true}});
    trainer.unshard();
    return weights_of(net);
  };
  train(2, folder.path, 0.1);
  CHECK_ERROR(train(4, folder.path, 0.2), "leaves out the frozen parameter 1.weight");
  CHECK(train(4, folder.path, 0.1).equal(train(4, "", 0.1)));
}

TEST_CASE("weights that have been paged out or sharded leave the resident memory, and not only the heap") {
  using namespace fully_sharded;
  constexpr std::int64_t width = 1024, layer = 4 * width * width;
  const auto resident_layers = [] { return static_cast<double>(bench::status_bytes("VmRSS")) / layer; };
  ::malloc_trim(0);
  const double before = resident_layers();
  Experts net = ls::build_paged([&] { return Experts(width, torch::kFloat32); });
  CHECK(resident_layers() - before < 5);
  AdamW adamw(net->parameters());

  const ls::Trainer<Experts, ls::FullySharded> trainer(world(), net, adamw, ls::FullySharded{.unit_bytes = layer});
  CHECK(resident_layers() - before < 12.0 / world().size() + 7);
}

TEST_CASE("no rank holds the whole model, from its construction to its export") {
  using namespace fully_sharded;
  constexpr std::int64_t width = 512, unit = 4 * width * width;
  const SharedFolder folder;
  const Route route{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const auto train = [&](auto& trainer) {
    for (int step = 0; step < 3; ++step) trainer.step(route, loss);
  };
  Tensor first_row, trained_row;
  {
    Experts net(width, torch::kFloat32);
    first_row = net->layers[3]->weight[7].detach().clone();
    net->layers[3]->weight.detach().mul_(2);
    on_rank_0([&] { ls::export_weights(net, folder.path / "start.safetensors"); });
    AdamW adamw(net->parameters());
    ls::Trainer<Experts, ls::Autocast<torch::kBFloat16>> trainer(world(), net, adamw);
    train(trainer);
    trained_row = net->layers[3]->weight[7].detach().clone();
  }

  const allocations::Meter memory;
  const auto peak_in_units = [&] {
    const double peak = static_cast<double>(memory.peak()) / unit;
    allocations::Meter::restart();
    return peak;
  };
  const double share = 12.0 / world().size();
  Experts net = ls::build_paged([&] { return Experts(width, torch::kFloat32); });
  CHECK(net->layers[3]->weight[7].equal(first_row));
  CHECK(peak_in_units() < 3.5);
  AdamW adamw(net->parameters());
  ls::Trainer<Experts, ls::FullySharded, ls::Autocast<torch::kBFloat16>> trainer(world(), net, adamw,
                                                                                 ls::FullySharded{.unit_bytes = unit});
  ls::import_weights(net, folder.path / "start.safetensors");
  CHECK(peak_in_units() < share + 4);
  train(trainer);
  trainer.save(folder.path / "run");
  trainer.with_offered_weights([&] {
    if (rank() == 0) ls::export_weights(net, folder.path / "end.safetensors");
  });
  // Over Gloo, weights and gradients also travel while others are in use, and its threads may let go of them late.
  CHECK(peak_in_units() < 4 * share + (world().backend() == "shm" ? 4 : 10));

  const Experts exported(width, torch::kFloat32);
  world().barrier();
  ls::import_weights(exported, folder.path / "end.safetensors");
  CHECK(distance(exported->layers[3]->weight[7], trained_row) < 1e-5);
}
