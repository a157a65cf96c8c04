// Models that change shape. The drawn lives edit rows under every policy too.
#include "../../examples/splatting/splats.hpp"
#include "optimizers.hpp"
#include "output.hpp"

namespace row_edits {

inline Tensor wavy(at::IntArrayRef sizes, double phase) {
  return 0.5 +
         0.4 * torch::sin(torch::arange(c10::multiply_integers(sizes), torch::kFloat64).square() + phase).view(sizes);
}

inline std::vector<Tensor> splats_at(std::int64_t count, double phase) {
  std::vector<Tensor> rows = SplatsImpl::at(wavy({count, 2}, phase), wavy({count, 3}, phase + 1));
  rows[1] += 2 * wavy({count, 2}, phase + 2);
  return rows;
}

inline Tensor points_of(int rank, std::int64_t step) { return wavy({6, 2}, rank + 0.1 * static_cast<double>(step)); }
inline Tensor loss(Splats& splats, const Tensor& points) {
  return (splats(points) - points.sum(1, true)).square().mean();
}

/// After every third step the faintest splat goes, the strongest is doubled, and two are added.
inline Tensor rows_to_keep(const Splats& splats) {
  const Tensor order = splats->masses().argsort();
  return torch::cat({order.slice(0, 1), order.slice(0, -1)});
}

inline std::pair<Tensor, Tensor> plain_weights_and_averages(int steps) {
  Splats splats(splats_at(4, 0));
  std::vector<std::array<Tensor, 3>> kept;  // Adam's two moments, and the average.
  for (const Tensor& each : splats->parameters())
    kept.push_back({torch::zeros_like(each), torch::zeros_like(each), each.detach().clone()});
  for (int step = 1; step <= steps; ++step) {
    Tensor total = torch::zeros({}, torch::kFloat64);
    for (int r = 0; r < world().size(); ++r) total = total + loss(splats, points_of(r, step - 1)) / world().size();
    const std::vector<Tensor> gradients = torch::autograd::grad({total}, splats->parameters());
    std::vector<Tensor> next;
    for (std::size_t i = 0; i < kept.size(); ++i) {
      auto& [mean, variance, average] = kept[i];
      mean = 0.9 * mean + 0.1 * gradients[i];
      variance = 0.999 * variance + 0.001 * gradients[i].square();
      const Tensor spread = (variance / (1 - std::pow(0.999, step))).sqrt() + 1e-8;
      next.push_back(splats->parameters()[i].detach() - 0.02 * mean / (1 - std::pow(0.9, step)) / spread);
      average = 0.8 * average + 0.2 * next[i];
    }
    splats = Splats(next);
    if (step % 3 != 0) continue;
    const Tensor keep = rows_to_keep(splats);
    for (std::size_t i = 0; i < kept.size(); ++i) {
      const Tensor added = splats_at(2, step)[i];
      next[i] = torch::cat({next[i].detach().index({keep}), added});
      for (int k = 0; k < 3; ++k) kept[i][k] = torch::cat({kept[i][k].index({keep}), k == 2 ? added : 0 * added});
    }
    splats = Splats(next);
  }
  return {weights_of(splats), flat({kept[0][2], kept[1][2], kept[2][2], kept[3][2]})};
}

struct Run {
  void fit(std::int64_t steps, const std::string& folder) {
    const auto edit = [&](ls::FitStep& step) {
      if (step.steps() % 3 != 0) return;
      const Tensor keep = rank() == 0 ? rows_to_keep(splats) : Tensor();
      for (int i = 0; i < 4; ++i)
        trainer.edit_rows(splats->parameters()[i], keep, splats_at(2, static_cast<double>(step.steps() + rank()))[i]);
    };
    trainer.fit([&] { return points_of(rank(), trainer.steps()); }, loss,
                {.checkpoint = folder, .progress = false, .steps = steps, .on_step = edit});
  }

  Splats splats{splats_at(4, 0)};
  torch::optim::Adam adam{splats->parameters(), 0.02};
  ls::Trainer<Splats, ls::Sharded, ls::Ema> trainer{world(), splats, adam, ls::Ema{.decay = 0.8}};
};

/// Keeps a copy of the weights, and a sum of them.
struct Keeper {
  static constexpr ls::Hooks hooks{.after_step = true, .save = true, .load = true};
  void after_step(const ls::Step& step) {
    if (copies.empty()) copies.set(step.parameters(), ls::wide_copies(step.parameters()));
    at::_foreach_add_(sums.of(step.parameters()), ls::tensors_of(step.parameters()));
  }
  ls::Values save(const ls::Step&) const {
    ls::Values values;
    copies.save(values, "slow/");
    sums.save(values, "sum/");
    return values;
  }
  void load(const ls::Step&, const ls::Values& values) {
    copies.load(values, "slow/");
    sums.load(values, "sum/");
  }
  ls::ParameterState copies, sums;
};

inline nn::Embedding table(std::int64_t rows, std::int64_t columns = 1) {
  return nn::Embedding::from_pretrained(torch::ones({rows, columns}),
                                        nn::EmbeddingFromPretrainedOptions().freeze(false));
}
inline Tensor sum_loss(nn::Embedding& net, int) { return net->weight.sum(); }

}  // namespace row_edits

TEST_CASE("Gaussian splatting under Sharded and Ema equals a plain loop, and a grown model resumes exactly") {
  using namespace row_edits;
  const auto [weights, averages] = plain_weights_and_averages(11);
  const SharedFolder folder;
  Run unbroken, resumed;
  unbroken.fit(11, "");
  CHECK(distance(weights_of(unbroken.splats), weights) < 1e-9);
  Run().fit(7, folder.path);
  resumed.fit(11, folder.path);
  CHECK(weights_of(resumed.splats).equal(weights_of(unbroken.splats)));
  const auto guard = resumed.trainer.policy<ls::Ema>().swap_in();
  CHECK(distance(weights_of(resumed.splats), averages) < 1e-9);
}

TEST_CASE("a user's policy follows an edit, down to no rows and beside a graph that is still alive") {
  using namespace row_edits;
  const SharedFolder folder;
  nn::Embedding net = table(2);
  torch::optim::AdamW adamw(net->parameters(), 0);
  ls::Trainer<nn::Embedding, Keeper, ls::Sharded> trainer(world(), net, adamw);
  trainer.step(0, sum_loss);
  trainer.save(folder.path);
  const Tensor alive = net->weight.sum();
  trainer.edit_rows(net->weight, torch::tensor({false, true}), torch::full({2, 1}, 5));
  trainer.step(0, sum_loss);
  Keeper& keeper = trainer.policy<Keeper>();
  CHECK(flat(keeper.copies.of({{"weight", net->weight}})).equal(flat({torch::tensor({1, 5, 5})})));
  CHECK(flat(keeper.sums.of({{"weight", net->weight}})).equal(flat({torch::tensor({2, 5, 5})})));

  trainer.edit_rows(net->weight, torch::empty({0}));
  trainer.step(0, sum_loss);
  CHECK(net->weight.size(0) == 0);
  trainer.load(folder.path);
  CHECK(trainer.step(0, sum_loss).loss.item<double>() == 2);
}

TEST_CASE("a bad edit, or a checkpoint of another model, is named and changes nothing") {
  using namespace row_edits;
  const SharedFolder folder;
  nn::Embedding net = table(2);
  custom::Delegating<torch::optim::Adam> adam(net->parameters(), torch::optim::AdamOptions(0.1));
  ls::Trainer<nn::Embedding> trainer(world(), net, adam);
  CHECK_ERROR(trainer.edit_rows(net->weight, torch::tensor({0, 2})), "weight, which is Float[2, 1]: it has no row 2");
  CHECK_ERROR(trainer.edit_rows(net->weight, torch::tensor({true})), "the mask has 1 elements");
  CHECK_ERROR(trainer.edit_rows(net->weight, torch::tensor({0, 1}, torch::kByte)), "keep is uint8");
  CHECK_ERROR(trainer.edit_rows(net->weight, torch::tensor({0.5})), "keep must be a list");
  CHECK_ERROR(trainer.edit_rows(net->weight, torch::tensor({0}), torch::ones({1, 2})), "to append are Float[1, 2]");
  CHECK_ERROR(trainer.edit_rows(torch::ones({2, 1}), torch::tensor({0})), "needs a parameter of a model");
  trainer.edit_rows(net->weight, torch::tensor({0, 0, 1}));
  trainer.step(0, sum_loss);
  CHECK_ERROR(trainer.edit_rows(net->weight, torch::tensor({0})), "keeps that outside its state()");
  trainer.save(folder.path);
  CHECK(net->weight.size(0) == 3);

  for (const std::int64_t columns : {1, 2}) {
    nn::Embedding other = table(2, columns);
    torch::optim::SGD sgd(other->parameters(), 1);
    ls::Trainer<nn::Embedding> refusing(world(), other, sgd);
    CHECK_ERROR(refusing.load(folder.path), (columns == 1 ? "it is for the optimizer" : "it is for another model"));
    CHECK(refusing.step(0, sum_loss).loss.item<double>() == 2 * columns);
  }
}
