// Sharded and HybridSharded.
#include "allocations.hpp"
#include "late_backend.hpp"

namespace sharded {

/// Looks at the gradients on their way to the update.
struct Weigh {
  static constexpr ls::Hooks hooks{.before_update = true};
  std::int64_t elements = 0;
  void before_update(const ls::Step& step) {
    elements = 0;
    for (const ls::NamedTensor& gradient : step.gradients()) elements += gradient.tensor.numel();
  }
};

/// How many floats of the first moment this rank has memory for.
std::int64_t state_elements(const torch::optim::Adam& optimizer) {
  std::size_t bytes = 0;
  for (const auto& [key, state] : optimizer.state())
    bytes += static_cast<torch::optim::AdamParamState&>(*state).exp_avg().storage().nbytes();
  return static_cast<std::int64_t>(bytes / sizeof(float));
}

/// Reads the meter when the gradient is complete.
struct ReadPeak {
  static constexpr ls::Hooks hooks{.before_update = true};
  const allocations::Meter* meter = nullptr;
  std::int64_t peak = 0;
  void before_update(const ls::Step&) { peak = meter->peak(); }
};

/// 240 MB of weights, so that a share and three buckets are well below the whole.
struct Large : nn::Module {
  static constexpr int layers = 60;
  static constexpr std::int64_t width = 1'000'000;
  Large() {
    for (int i = 0; i < layers; ++i) register_parameter("layer" + std::to_string(i), torch::zeros({width}));
  }
};

template <class... Policies>
void check_gradient_memory(std::size_t batches) {
  const auto model = std::make_shared<Large>();
  const std::vector<Tensor> weights = model->parameters();
  const Tensor input = torch::full({Large::width}, 1.0 + 2 * rank());
  const auto loss_without = [&](std::shared_ptr<Large>&, int unused) {
    Tensor sum = torch::zeros({});
    for (int i = 0; i < Large::layers; ++i) sum = i == unused ? sum : sum + weights[i].dot(input);
    return sum;
  };
  torch::optim::SGD optimizer(weights, 1.0);
  const allocations::Meter meter;
  ls::Trainer<std::shared_ptr<Large>, ls::Sharded, ReadPeak, Policies...> trainer(world(), model, optimizer,
                                                                                  ReadPeak{&meter});
  // Backward reaches the last layer first, so every bucket might wait for that one.
  for (const int unused : {-1, Large::layers - 1, by_rank(-1, 50)}) {
    INFO(batches, " batches, without layer ", unused);
    meter.restart();
    trainer.step(ls::Window<int>(std::vector(batches, unused)), loss_without);
    const std::int64_t share = Large::layers * Large::width * 4 / 2, bucket = 25 << 20;
    CHECK(trainer.template policy<ReadPeak>().peak >= share);
    CHECK(trainer.template policy<ReadPeak>().peak <= share + 3 * bucket);
  }
  for (int i = 0; i < Large::layers; ++i) {
    const double expected = i == 50 ? -4.5 : i == Large::layers - 1 ? -4 : -6;
    CHECK((weights[i].min().item<double>() == expected && weights[i].max().item<double>() == expected));
  }
}

}  // namespace sharded

TEST_CASE("state and gradients are divided evenly, though one embedding is most of the model") {
  nn::Sequential net(nn::Embedding(1000, 7), nn::Linear(7, 3));
  torch::optim::Adam optimizer(net->parameters(), 0.1);
  ls::Trainer<nn::Sequential, ls::Sharded, sharded::Weigh> trainer(world(), net, optimizer);
  trainer.step(torch::tensor({rank()}), [](nn::Sequential& n, const Tensor& x) { return n->forward(x).sum(); });

  const std::int64_t held = sharded::state_elements(optimizer);
  const std::int64_t all = 7000 + 24;
  CHECK(held <= all / world().size() + 1);
  CHECK(world().sum(held) == all);
  CHECK(trainer.policy<sharded::Weigh>().elements == held);
  trainer.verify();
}

TEST_CASE("state from before the trainer is cut and kept, and a stray zero_grad does no harm") {
  nn::Sequential net = mlp(), plain = mlp();
  torch::optim::AdamW optimizer(net->parameters(), 0.01), plain_optimizer(plain->parameters(), 0.01);
  const auto plain_step = [](nn::Sequential& model, torch::optim::AdamW& own, int step) {
    own.zero_grad();
    mlp_loss(model, batch_of(0, step)).backward();
    own.step();
  };
  plain_step(net, optimizer, 0);
  ls::Trainer<nn::Sequential, ls::Sharded> trainer(world(), net, optimizer);
  for (int step = 0; step < 4; ++step) {
    plain_step(plain, plain_optimizer, step);
    if (step > 0) trainer.step(batch_of(0, step), mlp_loss);
    optimizer.zero_grad(step % 2 == 0);
  }
  CHECK(distance(weights_of(net), weights_of(plain)) < 1e-12);
}

TEST_CASE("HybridSharded divides the state within each group") {
  for (int size = 1; size <= world().size(); ++size) {
    nn::Linear layer(59, 10);
    torch::optim::Adam optimizer(layer->parameters(), 0.1);
    using Trainer = ls::Trainer<nn::Linear, ls::HybridSharded>;
    const ls::HybridSharded sharding{.group_size = size};
    if (world().size() % size != 0) {
      CHECK_ERROR(Trainer(world(), layer, optimizer, sharding), "divide");
      continue;
    }
    Trainer trainer(world(), layer, optimizer, sharding);
    trainer.step(1.0 + rank(), [](nn::Linear& l, double x) { return l(torch::full({59}, x)).sum(); });
    CHECK(sharded::state_elements(optimizer) <= 600 / size + 2);
    CHECK(world().sum(sharded::state_elements(optimizer)) == 600 * world().size() / size);
  }
}

TEST_SUITE("two ranks") {
  TEST_CASE("parameters whose memory overlaps are refused, and those that only share an allocation are not") {
    const auto error_with = [](const std::function<Tensor(const Tensor&)>& second, auto sharding) {
      const Tensor memory = torch::zeros({12}, torch::kFloat64);
      Pair pair;
      pair->w.set_data(memory.slice(0, 2, 8));
      pair->v.set_data(second(memory));
      torch::optim::SGD optimizer(pair->parameters(), 1.0);
      return error_of([&] {
        ls::Trainer<Pair, decltype(sharding)> trainer(world(), pair, optimizer, sharding);
        trainer.step(2.0 * rank(), [](Pair& p, double x) { return (p->w.sum() + p->v.sum()) * x; });
        CHECK(weights_of(pair).eq(1 - world().size()).all().item<bool>());
      });
    };
    const std::vector<std::function<Tensor(const Tensor&)>> overlapping{
        [](const Tensor& m) { return m.slice(0, 2, 8); },
        [](const Tensor& m) { return m.slice(0, 4, 6); },
        [](const Tensor& m) { return m.slice(0, 0, 3); },
        [](const Tensor& m) { return m.slice(0, 7, 12); },
        [](const Tensor& m) { return m.view({3, 4}).t(); },
        [](const Tensor& m) { return m.slice(0, 1, 12, 5); },
        [](const Tensor& m) { return torch::from_blob(m.mutable_data_ptr<double>() + 3, {2}, m.options()); }};
    for (const auto& second : overlapping) {
      for (const std::string& error :
           {error_with(second, ls::Sharded{}), error_with(second, ls::HybridSharded{.group_size = world().size()})})
        CHECK_MESSAGE(error.find("w and v are two tensors over one memory") != std::string::npos, error);
    }
    CHECK(error_with([](const Tensor& m) { return m.slice(0, 8, 12); }, ls::Sharded{}) == "no error");
    CHECK(error_with([](const Tensor& m) { return m.slice(0, 0, 2); }, ls::Sharded{}) == "no error");
  }

  TEST_CASE("parameters that come to overlap between steps are refused too") {
    late::World on;
    Pair pair;
    for (const Tensor& weight : pair->parameters()) weight.set_data(torch::zeros({4}, torch::kFloat64));
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::Trainer<Pair, ls::Sharded> trainer(on.world, pair, optimizer);
    const auto loss = [](Pair& p, double x) { return (p->w + p->v).sum() * x; };
    trainer.step(1.0, loss);
    pair->v.set_data(pair->w);
    CHECK_ERROR(trainer.step(1.0, loss), "w and v are two tensors over one memory");
  }

  TEST_CASE("clipping uses the norm of all shards") {
    Probe<ls::Sharded, ls::ClipNorm> probe(world(), ls::ClipNorm{.max_norm = 1});
    const auto result = probe.trainer.step(1.0, [](Pair& p, double) { return 3 * p->w + 4 * p->v; });
    CHECK(result.grad_norm.item<double>() == 5);
    CHECK(probe.pair->w.item<double>() == near(-0.6, 1e-6));
    CHECK(probe.pair->v.item<double>() == near(-0.8, 1e-6));
  }
}

TEST_CASE("a strided weight with fewer elements than there are ranks") {
  nn::Linear linear(nn::LinearOptions(2, 2).bias(false));
  linear->weight.set_data(torch::zeros({2, 2}).t());
  torch::optim::SGD optimizer(linear->parameters(), 1.0);
  ls::Trainer<nn::Linear, ls::Sharded> trainer(world(), linear.ptr(), optimizer);
  trainer.step(torch::arange(4.0).view({2, 2}), [](nn::Linear& l, const Tensor& x) { return (l->weight * x).sum(); });
  CHECK(distance(linear->weight, -torch::arange(4.0).view({2, 2})) < 1e-6);
}

TEST_CASE("a run that clipped by a NaN recovers from a checkpoint") {
  const SharedFolder folder;
  Probe<ls::Sharded, ls::ClipNorm> probe(world(), ls::ClipNorm{.max_norm = 10});
  probe.trainer.save(folder.path);
  probe.trainer.step(1.0 * NAN, linear_loss);
  probe.trainer.load(folder.path);
  CHECK(probe.trainer.step(2.0, linear_loss).grad_norm.item<double>() == near(2));
}

TEST_SUITE("two ranks slow over Gloo") {
  TEST_CASE("gradient memory peaks at a rank's share and three buckets") {
    sharded::check_gradient_memory<>(1);
    sharded::check_gradient_memory<ls::SyncEveryBatch, ls::Accumulate<2>>(2);
  }

  // glibc may reuse none of a series of equal blocks, and so keep as much memory as sharding has saved.
  TEST_CASE("copying and averaging a large model's weights go through one block") {
    const auto model = std::make_shared<sharded::Large>();
    torch::optim::SGD optimizer(model->parameters(), 1.0);
    for (const Tensor& weight : model->parameters()) weight.detach().fill_(1 + rank());
    const std::int64_t block = 25 << 20;
    const allocations::Meter meter;
    const ls::Trainer<std::shared_ptr<sharded::Large>> trainer(world(), model, optimizer);
    CHECK(meter.total() < block * 3 / 2);

    for (const Tensor& weight : model->parameters()) weight.detach().add_(rank());
    ls::mean_in_place(world().group(), model->parameters(), "a test");
    CHECK(meter.total() < block * 3);
    for (const Tensor& weight : model->parameters()) CHECK(weight.eq(1.5).all().item<bool>());
  }
}
