// The sampler, and what is built on it: epochs and predictions.
#include <fstream>
#include <set>

#include "support.hpp"

namespace sampler {

using Indices = std::vector<std::int64_t>;

/// Sample i is the number i.
struct Numbers : torch::data::datasets::Dataset<Numbers, double> {
  double get(std::size_t index) override { return static_cast<double>(index); }
  std::optional<std::size_t> size() const override { return 11; }
};

/// Depends on the order of the samples.
constexpr auto pull = [](Pair& pair, const std::vector<double>& targets) {
  return ls::LossSum{(pair->w - torch::tensor(targets, torch::kFloat64)).square().sum() / 8, targets.size()};
};

}  // namespace sampler

TEST_CASE("each epoch has a new order, in shards that are disjoint and complete") {
  for (const std::int64_t samples : {0, 1, 8, 1001}) {
    std::set<sampler::Indices> orders;
    for (int epoch = 0; epoch < 3; ++epoch) {
      sampler::Indices all;
      for (int r = 0; r < 3; ++r) {
        const auto shard = ls::Sampler(r, 3, samples, {.seed = 5}).shard(epoch);
        CHECK(std::ssize(shard) == (samples + 2 - r) / 3);
        all.insert(all.end(), shard.begin(), shard.end());
      }
      orders.insert(all);
      std::sort(all.begin(), all.end());
      CHECK(all == ls::Sampler(0, 1, samples, {.shuffle = false}).shard(epoch));
    }
    CHECK(orders.size() == (samples < 8 ? 1 : 3));
  }
  CHECK(ls::Sampler(0, 1, 8, {.seed = 1}).shard(0) != ls::Sampler(0, 1, 8, {.seed = 2}).shard(0));
}

TEST_CASE("every order of a few samples is about equally likely, and the order for a seed never changes") {
  std::map<sampler::Indices, int> seen;
  for (int epoch = 0; epoch < 4800; ++epoch) ++seen[ls::Sampler(0, 1, 4).shard(epoch)];
  CHECK(seen.size() == 24);
  for (const auto& [order, times] : seen) CHECK(std::abs(times - 200) < 60);
  CHECK(ls::Sampler(0, 1, 8).shard(0) == sampler::Indices{7, 4, 3, 2, 6, 0, 1, 5});
}

TEST_CASE("tensors and loaders get the same batches, move on by themselves, and resume at any world size") {
  ls::Sampler tensors(1, 2, 11, {.batch_size = 2}), loaded(1, 2, 11, {.batch_size = 2});
  const auto loader =
      torch::data::make_data_loader(sampler::Numbers(), loaded, torch::data::DataLoaderOptions(2).workers(2));
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::vector<Tensor> viewed;
    sampler::Indices read;
    for (const auto& [x, twice] : tensors.batches(torch::arange(11), 2 * torch::arange(11)))
      viewed.push_back(twice - x);
    for (const std::vector<double>& batch : *loader) read.insert(read.end(), batch.begin(), batch.end());
    CHECK(read == tensors.shard(epoch));
    CHECK(torch::cat(viewed).equal(torch::tensor(read)));
  }
  CHECK(loaded.position() == ls::Position{2, 0});
  CHECK(loaded.position_after(1) == ls::Position{1, 4});

  ls::Sampler alone(0, 1, 11, {.batch_size = 100});
  alone.seek({1, 4});
  CHECK(alone.batches(torch::arange(11))[0][0].equal(torch::tensor(alone.shard(1)).slice(0, 4)));
  CHECK_ERROR(alone.batches(torch::arange(12)), "the sampler has 11 samples, but the data has 12");
  CHECK_ERROR(alone.next(3), "the loader's batch_size is 3");
}

TEST_CASE("predictions come back in order, once each, even with fewer samples than ranks") {
  Probe<> probe;
  for (const std::int64_t samples : {1, 11}) {
    ls::Sampler shuffled(world(), samples, {.batch_size = 2});
    const Tensor x = torch::arange(2.0 * samples).view({-1, 2});
    const auto twice = [](Pair&, const std::array<Tensor, 1>& batch) { return 2 * batch[0]; };
    CHECK(probe.trainer.predict(shuffled, x, twice).equal(2 * x));
    CHECK(shuffled.position() == ls::Position{});
    CHECK_ERROR(probe.trainer.predict(shuffled, x, [](Pair&, const auto& batch) { return batch[0].repeat({2, 1}); }),
                "one row for each sample");
  }
}

TEST_CASE("epochs resume by themselves, bit for bit, even from the middle of one") {
  const SharedFolder folder;
  int evaluations = 0;
  const auto run = [&](const char* name, int stop_at) {
    Probe<ls::LocalSGD<4>> probe;
    ls::Sampler order(world(), 11);
    const auto loader =
        torch::data::make_data_loader(sampler::Numbers(), order, torch::data::DataLoaderOptions().workers(1));
    const auto evaluate = [&] {
      if (++evaluations == stop_at) throw std::runtime_error("stopped");
      return probe.trainer.evaluate(std::vector(1, std::vector{5.0}), sampler::pull);
    };
    probe.trainer.fit(order, loader, sampler::pull,
                      {.epochs = 3,
                       .checkpoint = folder.path / name,
                       .save_every = 5,
                       .evaluate = evaluate,
                       .log = folder.path / "log",
                       .progress = false});
    CHECK(probe.trainer.steps() == 3 * ((11 + world().size() - 1) / world().size()));
    return probe.applied();
  };
  const double unbroken = run("unbroken", -1);
  CHECK(evaluations == 3);
  CHECK_ERROR(run("broken", 5), "stopped");
  CHECK(run("broken", -1) == unbroken);
  CHECK(evaluations == 7);
  CHECK(run("broken", -1) == unbroken);  // Nothing is left to do.
}
