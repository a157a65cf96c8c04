// CrossRankLoss, the differentiable collectives and SyncBatchNorm, against one process on the joined rows.
#include "support.hpp"

namespace cross_rank {

inline nn::Sequential normed(bool synchronized) {
  torch::manual_seed(1);
  nn::Sequential net(nn::Linear(4, 9));
  if (synchronized) {
    net->push_back(ls::SyncBatchNorm(world(), 9));
  } else {
    net->push_back(nn::BatchNorm1d(9));
  }
  net->push_back(nn::Tanh());
  net->push_back(nn::Linear(9, 2));
  net->to(torch::kFloat64);
  return net;
}

/// Ranks have 0 to 3 batches, so that rank 0 is idle at times. Counts of 2 to 11 rows call for different seeds.
inline std::vector<Batch> batches_of(int rank, int step) {
  std::vector<Batch> batches;
  for (int i = 0; i < (rank + step + 1) % 4; ++i)
    batches.push_back(batch_of(rank, 3 * step + i, torch::kFloat64, 2 + 3 * ((rank + i) % 4)));
  return batches;
}

inline ls::LossSum contrast(const Tensor& queries, const Tensor& keys, const Tensor& centre, std::int64_t offset) {
  const Tensor own = torch::arange(offset, offset + queries.size(0));
  return {torch::cross_entropy_loss((queries - centre).mm(keys.t()), own, {}, at::Reduction::Sum), queries.size(0)};
}

inline ls::LossSum joint_loss(nn::Sequential& net, const Batch& b) {
  const Tensor out = net->forward(b.x);
  const auto [keys, offset] = world().all_gather(out * b.y);
  return contrast(out, keys, world().all_reduce(out.square().sum(0)) / keys.size(0), offset);
}

/// The window's mean loss over the ranks [first, last), in one process. Undefined if they have no batch.
inline Tensor serial_loss(nn::Sequential& net, int step, int first, int last) {
  Tensor total;
  double rows = 0;
  for (std::size_t i = 0; i < 3; ++i) {
    std::vector<Tensor> x, y;
    for (int rank = first; rank < last; ++rank) {
      const std::vector<Batch> batches = batches_of(rank, step);
      if (i >= batches.size()) continue;
      x.push_back(batches[i].x);
      y.push_back(batches[i].y);
    }
    if (x.empty()) break;
    const Tensor out = net->forward(torch::cat(x));
    const Tensor sum = contrast(out, out * torch::cat(y), out.square().mean(0), 0).total;
    total = total.defined() ? total + sum : sum;
    rows += static_cast<double>(out.size(0));
  }
  return total.defined() ? total / rows : total;
}

inline Tensor state_of(nn::Sequential& net) { return torch::cat({weights_of(net), flat(net->buffers())}); }

inline Tensor serial_run(int steps, int first = 0, int last = world().size()) {
  nn::Sequential net = normed(false);
  torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    const Tensor loss = serial_loss(net, step, first, last);
    if (!loss.defined()) continue;
    loss.backward();
    optimizer.step();
  }
  return state_of(net);
}

template <class... Policies>
struct Run {
  explicit Run(auto... settings) : trainer(world(), net, optimizer, settings...) {}

  Tensor train_until(int steps) {
    while (trainer.steps() < steps) {
      ls::Window<Batch> window;
      for (const Batch& batch : batches_of(rank(), static_cast<int>(trainer.steps()))) window.push_back(batch);
      trainer.step(window, joint_loss);
    }
    return state_of(net);
  }

  nn::Sequential net = normed(true);
  torch::optim::SGD optimizer{net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9)};
  ls::Trainer<nn::Sequential, ls::CrossRankLoss, ls::Accumulate<3>, Policies...> trainer;
};

}  // namespace cross_rank

TEST_CASE("a cross-rank loss equals one process, with unequal rows, unequal counts and idle ranks") {
  using cross_rank::Run;
  const Tensor expected = cross_rank::serial_run(4);
  const Tensor plain = Run<>().train_until(4);
  CHECK(distance(plain, expected) < 1e-11);
  CHECK(same_on_all_ranks(plain));
  CHECK(distance(Run<ls::Sharded, ls::SyncEveryBatch>().train_until(4), expected) < 1e-11);
  // Each rank keeps its own first gradient, but moves by nothing along it.
  CHECK(distance(Run<ls::SAM>(ls::SAM{.rho = 0}).train_until(4), expected) < 1e-11);
  const double lossy = distance(Run<ls::Compress<torch::kFloat16>>().train_until(4), expected);
  CHECK(lossy < 1e-2);
}

TEST_CASE("under a local policy a cross-rank loss spans the sharing ranks") {
  const int size = world().size() == 4 ? 2 : 1, first = rank() / size * size;
  cross_rank::Run<ls::LocalSGD<8>> run(ls::LocalSGD<8>{.group_size = size});
  CHECK(distance(run.train_until(3), cross_rank::serial_run(3, first, first + size)) < 1e-11);
}

TEST_CASE("a cross-rank run resumes bit for bit, and evaluates on the joined rows") {
  const SharedFolder folder;
  cross_rank::Run<> unbroken, resumed;
  unbroken.train_until(1);
  unbroken.trainer.save(folder.path);
  resumed.trainer.load(folder.path);
  CHECK(resumed.train_until(3).equal(unbroken.train_until(3)));

  nn::Sequential serial = cross_rank::normed(false);
  for (std::size_t i = 0; i < serial->buffers().size(); ++i) serial->buffers()[i].copy_(unbroken.net->buffers()[i]);
  for (std::size_t i = 0; i < serial->parameters().size(); ++i)
    serial->parameters()[i].detach().copy_(unbroken.net->parameters()[i].detach());
  serial->eval();
  const ls::StepResult result = unbroken.trainer.evaluate(cross_rank::batches_of(rank(), 1), cross_rank::joint_loss);
  CHECK(distance(result.loss, cross_rank::serial_loss(serial, 1, 0, world().size())) < 1e-12);
}

TEST_CASE("a rank whose loss or input has no gradient still takes part in backward") {
  const int last = world().size() - 1;
  for (const bool gradients_off : {false, true}) {
    Probe<ls::CrossRankLoss> probe;
    probe.trainer.step(rank() + 1.0, [&](Pair& pair, double x) {
      const Tensor own = world().all_gather((pair->w * x).view({1})).rows;
      const at::AutoGradMode mode(rank() == last || !gradients_off);
      const Tensor sum = world().all_reduce(rank() == last ? own.sum() : torch::zeros({}, torch::kFloat64));
      return rank() == last ? sum : sum.detach();
    });
    CHECK(probe.applied() == near((last + 2) / 2.0));
  }
}

TEST_CASE("a parameter stays unused if no rank's loss needs what it has sent") {
  Pair pair(1.0);
  torch::optim::SGD optimizer(pair->parameters(), torch::optim::SGDOptions(1).weight_decay(0.5));
  ls::Trainer<Pair, ls::CrossRankLoss> trainer(world(), pair, optimizer);
  trainer.step(1.0, [](Pair& p, double x) {
    world().all_gather(world().all_reduce(p->v * x).view({1}));
    return p->w * x;
  });
  CHECK(pair->v.item<double>() == 1);
  CHECK(pair->w.item<double>() == near(-0.5));
}

TEST_CASE("a cross-rank loss may run its own backward, and differentiate twice") {
  const double ranks = world().size(), sum = ranks * (ranks + 1) / 2;
  Probe<ls::CrossRankLoss> own;
  own.trainer.step(rank() + 1.0, [](Pair& pair, double x) {
    const Tensor total = world().all_reduce(pair->w.exp() * x);
    total.backward();
    return total.detach();
  });
  CHECK(own.applied() == near(sum));

  // Each rank's slope is ranks * x * exp(w).
  Probe<ls::CrossRankLoss> twice;
  twice.trainer.step(rank() + 1.0, [](Pair& pair, double x) {
    const Tensor rows = world().all_gather((pair->w * x).view({1})).rows;
    return torch::autograd::grad({rows.exp().sum()}, {pair->w}, {}, true, /*create_graph=*/true)[0];
  });
  CHECK(twice.applied() == near(sum * (2 * ranks + 1) / 3));
}

TEST_CASE("outside a loss all_gather and all_reduce span the world") {
  const int ranks = world().size();
  const Tensor x = torch::full({2, rank()}, rank(), torch::kBFloat16).t().requires_grad_();
  const auto [rows, offset] = world().all_gather(x);
  CHECK(offset == rank() * (rank() - 1) / 2);
  CHECK(rows.equal(torch::arange(ranks).repeat_interleave(torch::arange(ranks)).view({-1, 1}).expand({-1, 2}).to(x)));
  (rows.sum() * (rank() + 1)).backward();
  CHECK(x.grad().equal(torch::full_like(x, ranks * (ranks + 1) / 2)));
  CHECK(world().all_gather(torch::ones({1}, torch::kBool)).rows.equal(torch::ones({ranks}, torch::kBool)));
  CHECK(world().all_reduce(torch::ones({}, torch::kBool)).item<std::int64_t>() == ranks);
  CHECK(world().all_reduce(torch::ones({0, 3})).sizes() == at::IntArrayRef{0, 3});
  CHECK_ERROR(world().all_gather(torch::ones({})), "a scalar has none");
  CHECK_ERROR(world().all_reduce(Tensor()), "needs a defined, dense tensor");
}

TEST_CASE("exchanges in a loss name the policy that they need") {
  const auto error_in = [](const std::function<Tensor(ls::World&, const Tensor&)>& call) {
    ls::World alone = ls::World::single();
    Probe<> probe(alone);
    const auto loss = [&](Pair& pair, double) { return call(alone, pair->w.expand({2, 3})).sum(); };
    return error_of([&] { probe.trainer.step(1.0, loss); });
  };
  for (const std::string& error :
       {error_in([](ls::World& on, const Tensor& x) { return on.all_gather(x).rows; }),
        error_in([](ls::World& on, const Tensor& x) { return on.all_reduce(x); }),
        error_in([](ls::World& on, const Tensor& x) { return ls::SyncBatchNorm(on, 3)(x); })})
    CHECK_MESSAGE(error.find("add the policy ls::CrossRankLoss") != std::string::npos, error);

  ls::World alone = ls::World::single();
  Probe<ls::CrossRankLoss> probe(alone);
  const Tensor early = alone.all_reduce(probe.pair->w);
  CHECK_ERROR(probe.trainer.step(1.0, [&](Pair&, double) { return early * 2; }), "that another pass made");
}

TEST_CASE("SyncBatchNorm equals BatchNorm on the joined rows, by one exchange each way") {
  const auto options = nn::BatchNormOptions(3);
  for (const auto& settings : {options, nn::BatchNormOptions(options).momentum(std::nullopt).eps(0.1),
                               nn::BatchNormOptions(options).affine(false).track_running_stats(false)}) {
    for (std::vector<std::int64_t> sizes : {std::vector<std::int64_t>{0, 3}, {0, 3, 2}, {0, 3, 2, 1, 2}}) {
      // Rank 1 has no rows, and the mean dwarfs the spread.
      const auto rows_before = [](int rank) { return 2 * rank - (rank > 1 ? 2 : 0); };
      const auto own = [&](const Tensor& all) { return all.slice(0, rows_before(rank()), rows_before(rank() + 1)); };
      sizes[0] = rows_before(world().size());
      torch::manual_seed(3);
      const Tensor all = (torch::randn(sizes, torch::kFloat64) + 1e5).requires_grad_(), slope = torch::randn_like(all);
      const Tensor x = own(all).detach().requires_grad_();
      ls::SyncBatchNorm ours(world(), settings);
      nn::BatchNorm1d theirs(settings);
      ours->to(torch::kFloat64);
      theirs->to(torch::kFloat64);
      const auto reference = [&] { return theirs(all.reshape({sizes[0], 3, -1})).view(sizes); };

      Tensor y;
      const std::int64_t each_way = world().size() > 1 ? 1 : 0;
      const std::int64_t one = traffic_of([] { world().all_reduce(torch::ones({})); }).collectives;
      CHECK(traffic_of([&] { y = ours(x); }).collectives == each_way * one);
      CHECK(traffic_of([&] { y.backward(own(slope)); }).collectives == each_way * one);
      const Tensor expected = reference();
      expected.backward(slope);
      CHECK(distance(y, own(expected)) < 1e-8);
      CHECK(distance(x.grad(), own(all.grad())) < 1e-8);
      if (settings.affine()) {
        CHECK(distance(world().sum(ours->weight.grad()), theirs->weight.grad()) < 1e-8);
        CHECK(distance(flat(ours->buffers()), flat(theirs->buffers())) < 1e-8);
        ours->eval();
        theirs->eval();
        CHECK(traffic_of([&] { y = ours(x); }).collectives == 0);
        CHECK(distance(y, own(reference())) < 1e-4);
      }
    }
  }
}

TEST_CASE("SyncBatchNorm keeps its input's type, clones, and refuses what BatchNorm does") {
  ls::World alone = ls::World::single();
  nn::Sequential net(ls::SyncBatchNorm(alone, 3));
  nn::Sequential copy = std::dynamic_pointer_cast<nn::SequentialImpl>(net->clone());
  CHECK(copy->named_parameters().keys() == std::vector<std::string>{"0.weight", "0.bias"});
  CHECK(copy->forward(torch::randn({4, 3, 2, 2}, torch::kBFloat16)).element_size() == 2);
  CHECK(net->forward(torch::ones({0, 3})).numel() == 0);
  CHECK(net->named_buffers()["0.running_var"].equal(torch::ones({3})));
  CHECK_ERROR(net->forward(torch::ones({1, 3})), "more than one value for each channel");
  CHECK_ERROR(net->forward(torch::ones({2, 4})), "3 channels, but got Float[2, 4]");
}
