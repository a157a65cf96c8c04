// Which buffers travel between ranks, and when.
#include "support.hpp"

namespace buffers {

struct MemoryImpl : nn::Module {
  Tensor rows = register_buffer("rows", torch::zeros({100'000}));
};
TORCH_MODULE(Memory);

/// Each buffer has 400 KB.
struct CachedImpl : PairImpl {
  Memory cache = register_module("cache", Memory());
  Memory cached = register_module("cached", Memory());
};
TORCH_MODULE(Cached);

template <class... Policies>
struct Run {
  explicit Run(auto... settings) : trainer(world(), net, optimizer, settings...) {}

  /// The bytes that a step sends, whose forward does this.
  std::int64_t bytes_of_step(const std::function<void()>& forward = [] {}) {
    const auto loss = [&](Cached& model, double x) { return forward(), model->w * x; };
    return traffic_of([&] { trainer.step(1.0, loss); }).bytes;
  }

  Cached net;
  torch::optim::SGD optimizer{net->parameters(), 1.0};
  ls::Trainer<Cached, Policies...> trainer;
};

}  // namespace buffers

TEST_SUITE("two ranks") {
  TEST_CASE("buffers that nothing changed are not sent, and any change is seen") {
    buffers::Run<> run;
    const Tensor rows = run.net->cache->rows;
    run.bytes_of_step();
    CHECK(run.bytes_of_step() < 10'000);

    // Like BatchNorm's kernels, the last two leave the tensor's version as it is.
    const std::vector<std::function<void(float)>> writers{[&](float x) { rows[77'777].fill_(x); },
                                                          [&](float x) { rows.data()[77'777].fill_(x); },
                                                          [&](float x) { rows.mutable_data_ptr<float>()[77'777] = x; }};
    float value = 0;
    for (const auto& write : writers) {
      INFO("writer ", &write - writers.data());
      value += 1;
      CHECK(run.bytes_of_step([&] { write(value + 10 * rank()); }) < 500'000);
      CHECK(rows[77'777].item<float>() == value);
      run.bytes_of_step([&] { rank() == 1 ? write(-1) : void(); });
      CHECK(rows[77'777].item<float>() == value);
      write(value + 20 * rank());
      run.bytes_of_step();
      CHECK(rows[77'777].item<float>() == value);
      run.bytes_of_step();
      CHECK(run.bytes_of_step() < 10'000);
    }
  }

  TEST_CASE("a Frozen model's buffers are not sent at every step") {
    Pair student;
    buffers::Cached teacher;
    torch::optim::SGD optimizer(student->parameters(), 1.0);
    ls::Trainer<ls::Wrapped<Pair, ls::Frozen<buffers::Cached>>> trainer(world(), {student, teacher}, optimizer);
    const auto step = [&] {
      trainer.step(1.0, [](Pair& s, buffers::Cached& t, double x) { return s->w * (x + t->cache->rows.sum()); });
    };
    step();
    CHECK(traffic_of(step).bytes < 10'000);
  }

  TEST_CASE("local buffers are never copied or compared, may differ in shape, and are saved by rank") {
    const SharedFolder folder;
    for (const char* const name : {"cache", "cache.rows"}) {
      buffers::Run<ls::LocalBuffers> run(ls::LocalBuffers{.names = {name}});
      const Tensor own = torch::full({100'000 + rank()}, 1.0 + rank());
      run.bytes_of_step([&] { run.net->cached->rows.fill_(5 + rank()); });
      CHECK(run.net->cached->rows.eq(5).all().item<bool>());
      run.bytes_of_step();
      CHECK(run.bytes_of_step([&] { run.net->cache->rows.resize_as_(own).copy_(own); }) < 10'000);
      run.trainer.synchronize();
      run.trainer.verify();
      CHECK(run.net->cache->rows.equal(own));
      run.trainer.save(folder.path / name);

      buffers::Run<ls::LocalBuffers> resumed(ls::LocalBuffers{.names = {name}});
      resumed.trainer.load(folder.path / name);
      CHECK(resumed.net->cache->rows.equal(own));
    }
  }
}

TEST_CASE("a sparse buffer is a constant, with which a run averages, saves and goes on") {
  const auto graph = [] {
    Pair pair;
    pair->register_buffer("adjacency", torch::full({1}, 2.0).to_sparse());
    return pair;
  };
  const auto loss = [](Pair& net, Pair& teacher, double x) {
    return net->w * x * (net->buffers()[0] * teacher->buffers()[0]).to_dense().sum();
  };
  Pair net = graph();
  torch::optim::SGD optimizer(net->parameters(), 1.0);
  ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>, ls::LocalSGD<2>> trainer(world(), {net, graph()}, optimizer);
  const SharedFolder folder;
  trainer.step(1.0, loss);
  trainer.save(folder.path);
  trainer.load(folder.path);
  for (int step = 0; step < 3; ++step) trainer.step(1.0, loss);
  CHECK(net->w.item<double>() == near(-16));
  const Pair opened = graph();
  ls::import_weights(opened, folder.path, {.key = "0"});
  CHECK(opened->w.item<double>() == near(-4));
  net->buffers()[0].mul_(2);
  CHECK_ERROR(trainer.save(folder.path), "a sparse buffer has changed");
}

TEST_CASE("a name in LocalBuffers that matches no buffer is an error") {
  CHECK_ERROR(buffers::Run<ls::LocalBuffers>(ls::LocalBuffers{.names = {"cach"}}), "cach");
}
