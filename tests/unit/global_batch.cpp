// A batch of fixed size, which the ranks divide among them.
#include "long_run.hpp"

namespace global_batch {

using Inputs = std::array<Tensor, 1>;
using Indices = std::vector<std::int64_t>;

constexpr std::int64_t samples = 23, size = 7;
constexpr ls::SamplerOptions options{.seed = 3, .global_batch_size = size};

constexpr auto mean_loss = [](torch::nn::Linear& net, const Inputs& batch) {
  return (net(batch[0]) - batch[0].sum(1, true).sin()).square().mean();
};

template <class... Policies>
struct Run {
  static torch::nn::Linear make_net() {
    torch::manual_seed(0);
    torch::nn::Linear net(2, 1);
    net->to(torch::kFloat64);
    return net;
  }

  void fit(ls::World& ranks, const ls::FitOptions& how) {
    ls::Trainer<torch::nn::Linear, Policies...> trainer(ranks, net, optimizer);
    ls::Sampler order(ranks, samples, options);
    trainer.fit(order, x, mean_loss, how);
  }

  /// Plain LibTorch on whole batches.
  void plain_loop(int epochs) {
    for (int epoch = 0; epoch < epochs; ++epoch) {
      const Tensor order = torch::tensor(ls::Sampler(0, 1, samples, {.seed = options.seed}).shard(epoch));
      for (const Tensor& rows : x.index_select(0, order).split(size)) {
        optimizer.zero_grad();
        mean_loss(net, {rows}).backward();
        optimizer.step();
      }
    }
  }

  Tensor x = torch::arange(2.0 * samples, torch::kFloat64).cos().view({samples, 2});
  torch::nn::Linear net = make_net();
  torch::optim::SGD optimizer{net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.5)};
};

}  // namespace global_batch

TEST_CASE("each global batch has the same samples on any number of ranks") {
  using namespace global_batch;
  const Tensor numbers = torch::arange(samples);
  const auto whole = torch::tensor(ls::Sampler(0, 1, samples, {.seed = options.seed}).shard(0)).split(size);
  for (int ranks = 1; ranks <= size; ++ranks) {
    std::vector<std::vector<Tensor>> shares(whole.size());
    for (int r = 0; r < ranks; ++r) {
      ls::Sampler order(r, ranks, samples, options);
      std::size_t step = 0;
      for (const Inputs& batch : order.batches(numbers)) shares.at(step++).push_back(batch[0]);
      CHECK(shares[0].back().size(0) == order.options().batch_size);
      CHECK(order.position_after(2).sample == 2 * size);
    }
    for (std::size_t step = 0; step < whole.size(); ++step)
      CHECK(torch::cat(shares[step]).msort().equal(whole[step].msort()));
  }
  CHECK(ls::Sampler(2, 3, samples, {.drop_last = true, .global_batch_size = size}).batches_left() == 3);
  CHECK_ERROR(ls::Sampler(0, 8, samples, options), "cannot give each of 8 ranks a sample");
  CHECK_ERROR(ls::Sampler(0, 2, samples, {.batch_size = 2, .global_batch_size = size}), "not both");
}

TEST_CASE_TEMPLATE("a run on all ranks, then one, then all equals a plain loop on global batches", Run,
                   global_batch::Run<>, global_batch::Run<ls::Sharded>, global_batch::Run<ls::CrossRankLoss>) {
  const SharedFolder folder;
  ls::FitOptions how{.epochs = 3, .checkpoint = folder.path, .save_every = 1, .progress = false};
  how.on_step = long_run::dying_at(3);
  CHECK_ERROR(Run().fit(world(), how), "died");
  world().barrier();
  if (rank() == 0) {
    ls::World alone = ls::World::single();
    how.on_step = long_run::dying_at(7);
    CHECK_ERROR(Run().fit(alone, how), "died");
  }
  world().barrier();
  how.on_step = {};
  Run last, plain;
  last.fit(world(), how);
  plain.plain_loop(3);
  CHECK((last.net->weight - plain.net->weight).abs().max().template item<double>() < 1e-12);
}

TEST_CASE("a backward that a mean loss runs itself is weighed by the batch's rows too") {
  using namespace global_batch;
  Probe<> probe;
  ls::Sampler order(world(), size, options);
  const Tensor numbers = torch::arange(size, torch::kFloat64);
  const auto loss = [](Pair& pair, const Inputs& batch) {
    (pair->w * batch[0]).mean().backward();
    return (pair->v * batch[0]).mean();
  };
  probe.trainer.fit(order, numbers, loss, {.epochs = 1, .progress = false});
  CHECK(probe.pair->w.item<double>() == near(-3));
  CHECK(probe.pair->v.item<double>() == near(-3));
}

TEST_CASE("ranks whose global batches differ are refused") {
  if (world().size() == 1) return;
  long_run::Start<> run;
  run.order = ls::Sampler(world(), run.x.size(0), {.global_batch_size = 8 + rank()});
  CHECK_ERROR(run.fit({}), "global batches of");
}
