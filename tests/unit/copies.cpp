// The copies into and out of the buckets, at the sizes where they go past the caches.
#include "support.hpp"

TEST_CASE_TEMPLATE("a large layer trains as in a plain loop, with one thread or two", Policy, ls::None, ls::Sharded) {
  const auto input = [](int rank, int index) { return torch::arange(1001.0F).mul(rank + 0.3 * index + 1).sin(); };
  const auto loss = [](nn::Linear& layer, const Tensor& x) { return layer(x).square().mean(); };
  const auto fresh = [] {
    torch::manual_seed(1);
    return nn::Linear(1001, 701);  // Even a fifth of it is streamed.
  };

  nn::Linear plain = fresh();
  torch::optim::SGD plain_optimizer(plain->parameters(), 0.5);
  for (int step = 0; step < 2; ++step) {
    plain_optimizer.zero_grad();
    for (int i = 0; i < 2 * world().size(); ++i)
      loss(plain, input(i / 2, 2 * step + i % 2)).div(2 * world().size()).backward();
    plain_optimizer.step();
  }
  CHECK(distance(weights_of(plain), weights_of(fresh())) > 1e-4);

  const int threads = torch::get_num_threads();
  for (const int now : {1, 1 + rank() % 2}) {
    torch::set_num_threads(now);
    nn::Linear layer = fresh();
    torch::optim::SGD optimizer(layer->parameters(), 0.5);
    ls::Trainer<nn::Linear, ls::Accumulate<2>, Policy> trainer(world(), layer, optimizer);
    for (int step = 0; step < 2; ++step)
      trainer.step(ls::Window{input(rank(), 2 * step), input(rank(), 2 * step + 1)}, loss);
    CHECK(distance(weights_of(layer), weights_of(plain)) < 1e-7);
    trainer.verify();
  }
  torch::set_num_threads(threads);
}
