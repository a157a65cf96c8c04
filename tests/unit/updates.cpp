// Several optimizers at once, and master weights.
#include "warnings.hpp"

TEST_CASE("several optimizers must together hold each trained parameter once") {
  Pair pair;
  torch::optim::SGD both(pair->parameters(), 1.0), first({pair->w}, 1.0), second({pair->v}, 1.0);
  torch::optim::SGD none(std::vector<Tensor>{}, 1.0);
  CHECK_ERROR(ls::Trainer<Pair>(world(), pair, ls::optimizers(both, second)), "parameter v ");
  CHECK_ERROR(ls::Trainer<Pair>(world(), pair, ls::optimizers(first, none)), "parameter v ");
  CHECK_ERROR(ls::Trainer<Pair>(world(), pair, ls::optimizers(first, second, first)), "parameter w ");
}

TEST_CASE("with MasterWeights a bf16 weight takes steps below its precision, and without there is one warning") {
  const auto trained = []<class... Policies>(Policies...) {
    Pair pair(1, torch::kBFloat16);
    torch::optim::AdamW optimizer(pair->parameters(), torch::optim::AdamWOptions(1e-3).weight_decay(0));
    ls::Trainer<Pair, Policies...> trainer(world(), pair, optimizer);
    trainer.fit(std::vector(100, 1.0 + rank()), linear_loss);
    CHECK((pair->w.scalar_type() == torch::kBFloat16));
    return pair->w.template item<double>();
  };
  const auto expected = static_cast<double>(c10::BFloat16(0.9F));
  warnings::check_silent([&] { CHECK(trained(ls::MasterWeights{}) == expected); });
  warnings::check_silent([&] { CHECK(trained(ls::MasterWeights{}, ls::Sharded{}) == expected); });
  warnings::check_warns("MasterWeights", [&] { CHECK(trained() == 1); });
}

TEST_CASE("the sparse gradient of a bf16 table counts every lookup of a frequent token") {
  using torch::nn::Embedding;
  Embedding table(torch::nn::EmbeddingOptions(2, 1).sparse(true)._weight(torch::zeros({2, 1}, torch::kBFloat16)));
  torch::optim::SGD optimizer(table->parameters(), 1.0);
  ls::Trainer<Embedding, ls::MasterWeights> trainer(world(), table, optimizer);
  trainer.step(torch::zeros({1024 * (std::int64_t{1} + rank())}, torch::kInt64),
               [](Embedding& embed, const Tensor& tokens) { return embed(tokens).to(torch::kFloat32).sum(); });
  CHECK(table->weight[0].item<double>() == -512 * (1 + world().size()));
  CHECK(table->weight[1].item<double>() == 0);
}

TEST_CASE("a weight that the user changes replaces its master copy, however it is changed") {
  const std::vector<void (*)(const Tensor&)> changes{
      [](const Tensor& w) { w.detach().fill_(2); }, [](const Tensor& w) { w.data().fill_(2); },
      [](const Tensor& w) { w.set_data(torch::full({}, 2, torch::kBFloat16)); }};
  for (const auto change : changes) {
    Pair pair(1, torch::kBFloat16);
    torch::optim::SGD optimizer(pair->parameters(), 0x1p-10);
    ls::Trainer<Pair, ls::MasterWeights> trainer(world(), pair, optimizer);
    const auto loss = [](Pair& p, double x) { return (p->w + p->v) * x; };
    trainer.step(1.5, loss);
    change(pair->w);
    trainer.step(1.5, loss);
    CHECK(pair->w.item<double>() == 2);
    CHECK(pair->v.item<double>() == 1 - 0x1p-8);  // The other copy has kept its low bits.
  }
}
