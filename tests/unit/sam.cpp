// SAM and GlobalSAM.
#include "support.hpp"

namespace sam {
constexpr auto bowl = [](Pair& pair, double a) { return a * pair->w.square() / 2; };
}  // namespace sam

TEST_CASE("SAM perturbs once for the whole window") {
  ls::World alone = ls::World::single();
  Probe<ls::SAM, ls::Accumulate<2>> probe(alone, ls::SAM{.rho = 0.1});
  probe.pair->w.detach().fill_(1);
  CHECK(probe.trainer.step(ls::Window{1.0, 3.0}, sam::bowl).loss.item<double>() == 1);
  CHECK(probe.pair->w.item<double>() == near(1 - 2.2, 1e-9));
}

TEST_CASE("statistics move once a batch, and both sweeps draw the same numbers") {
  nn::Sequential net = mlp(torch::kFloat64, /*batch_norm=*/true), plain = mlp(torch::kFloat64, /*batch_norm=*/true);
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  ls::Trainer<nn::Sequential, ls::SAM, ls::Accumulate<2>> trainer(world(), net, optimizer);
  std::vector<double> draws;
  trainer.step(ls::Window{batch_of(rank(), 0), batch_of(rank(), 1)}, [&](nn::Sequential& n, const Batch& b) {
    draws.push_back(torch::rand({}).item<double>());
    return mlp_loss(n, b);
  });
  for (const int index : {0, 1}) mlp_loss(plain, batch_of(0, index));
  CHECK(flat(net->buffers()).equal(flat(plain->buffers())));
  CHECK(draws == std::vector{draws[0], draws[1], draws[0], draws[1]});
  CHECK(draws[0] != draws[1]);
}

TEST_CASE("a throw in the second sweep restores the weights") {
  ls::World alone = ls::World::single();
  Probe<ls::SAM> probe(alone);
  probe.pair->w.detach().fill_(1);
  const auto loss = [](Pair& pair, double a) {
    if (pair->w.item<double>() != 1) throw std::runtime_error("perturbed");
    return sam::bowl(pair, a);
  };
  CHECK_ERROR(probe.trainer.step(1.0, loss), "perturbed");
  CHECK(probe.pair->w.item<double>() == 1);
}

TEST_SUITE("two ranks") {
  TEST_CASE("SAM perturbs each rank its own way and sends one gradient; GlobalSAM perturbs alike and sends two") {
    const auto run = []<class Policy>(Policy policy) {
      nn::Linear linear(100, 100);
      torch::optim::SGD optimizer(linear->parameters(), 0.1);
      ls::Trainer<nn::Linear, Policy> trainer(world(), linear, optimizer, policy);
      Tensor perturbed;
      const auto loss = [&](nn::Linear& l, const Tensor& x) {
        perturbed = weights_of(l);
        return l(x).square().mean();
      };
      const auto bytes = traffic_of([&] { trainer.step(torch::arange(100.0).roll(rank()), loss); }).bytes;
      CHECK(same_on_all_ranks(weights_of(linear)));
      return std::pair(same_on_all_ranks(perturbed), static_cast<double>(bytes) / (4 * 10100));
    };
    const auto [local_alike, local_gradients] = run(ls::SAM{});
    const auto [global_alike, global_gradients] = run(ls::GlobalSAM{});
    CHECK_FALSE(local_alike);
    CHECK(global_alike);
    CHECK(local_gradients == near(1, 0.01));
    CHECK(global_gradients == near(2, 0.01));
  }
}
