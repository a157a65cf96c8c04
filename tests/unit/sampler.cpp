// The sampler, and what is built on it: epochs and predictions.
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/filter.hpp>
#include <range/v3/view/reverse.hpp>
#include <set>

#include "output.hpp"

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

/// Sample i is the number i plus noise.
struct Noisy : torch::data::datasets::Dataset<Noisy, double> {
  explicit Noisy(const ls::Sampler& order) : order(order) {}
  double get(std::size_t index) override {
    return static_cast<double>(index) + torch::rand({}, order.generator(index)).item<double>();
  }
  std::optional<std::size_t> size() const override { return order.samples(); }
  ls::Sampler order;
};

using Rows = std::array<Tensor, 1>;
constexpr auto pull_rows = [](Pair& pair, const Rows& rows) {
  return ls::LossSum{(pair->w - rows[0]).square().sum() / 8, rows[0].size(0)};
};
constexpr auto echo_rows = [](Pair&, const Rows& rows) { return rows[0]; };
constexpr auto echo = [](Pair&, const std::vector<double>& numbers) { return torch::tensor(numbers); };

inline auto loader_of(const ls::Sampler& order, torch::data::DataLoaderOptions options = {}) {
  return torch::data::make_data_loader(Noisy(order), order, options.batch_size(order.options().batch_size));
}

inline ls::FitOptions quietly(std::int64_t epochs = 1) { return {.epochs = epochs, .progress = false}; }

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

TEST_CASE("the largest sizes give the right batches and positions") {
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  ls::Sampler whole(world(), 11, {.batch_size = most});
  CHECK(whole.batches_left() == 1);
  Probe<> probe;
  CHECK(probe.trainer.fit(whole, torch::arange(11.0), sampler::pull_rows, sampler::quietly()).count == 11);
  CHECK(whole.position_after(1) == ls::Position{0, 11});
  CHECK(whole.position_after(most) == ls::Position{0, 11});

  ls::Sampler vast(2, 3, most, {.batch_size = 2, .shuffle = false});
  CHECK(vast.batches_left() == most / 3 / 2);
  vast.seek({0, most - 3});
  vast.reset();
  CHECK(vast.next(2) == std::vector<std::size_t>{most - 1});
  vast.seek({0, most});
  CHECK(vast.batches_left() == 0);
  CHECK_ERROR(vast.seek({most, 0}), "cannot seek");
  CHECK_ERROR(vast.position_after(-1), "0 batches or more");
}

TEST_CASE("drop_last gives every rank as many full batches") {
  for (int r = 0; r < 2; ++r) {
    ls::Sampler order(r, 2, 15, {.batch_size = 4, .shuffle = false, .drop_last = true});
    CHECK(order.shard(0) == sampler::Indices{r, r + 2, r + 4, r + 6});
    order.seek({0, 8});
    CHECK(order.batches_left() == 0);
  }
}

TEST_CASE("weighted draws follow the weights, are new in each epoch, and are the same at any world size") {
  const Tensor weights = torch::tensor({0.0, 1e308, 0.0, 0.25e308, 0.0}, torch::kFloat64).repeat({400});
  ls::Sampler order = ls::Sampler::weighted(world(), weights, {.batch_size = 2000, .seed = 3});
  const ls::World single = ls::World::single();
  const Tensor all = torch::tensor(ls::Sampler::weighted(single, weights, {.seed = 3}).shard(0));
  CHECK(order.batches(torch::arange(2000))[0][0].equal(all.slice(0, rank(), 2000, world().size())));
  CHECK(order.shard(0) != order.shard(1));
  const Tensor counts = torch::bincount(all % 5, {}, 5);
  CHECK(std::abs(counts[1].item<int>() - 1600) < 60);
  CHECK((counts[1] + counts[3]).item<int>() == 2000);

  CHECK_ERROR(ls::Sampler::weighted(world(), torch::tensor({1.0, -1.0})), "the weight of sample 1 is -1");
  CHECK_ERROR(ls::Sampler::weighted(world(), torch::full({1}, NAN)), "must be finite");
  CHECK_ERROR(ls::Sampler::weighted(world(), torch::zeros({2})), "a weight above 0");
  CHECK_ERROR(ls::Sampler::weighted(world(), torch::ones({2, 2})), "Float[2, 2]");
}

TEST_CASE("a sample's generator depends on the seed, the epoch and the sample, and not on the rank") {
  const auto draw = [](ls::Sampler order, int passes, std::size_t sample) {
    for (int pass = 0; pass < passes; ++pass) order.reset();
    return torch::rand({}, order.generator(sample)).item<double>();
  };
  const double first = draw({0, 2, 9}, 1, 4);
  CHECK(draw({2, 3, 9}, 1, 4) == first);
  CHECK(std::set{first, draw({0, 2, 9}, 2, 4), draw({0, 2, 9}, 1, 5), draw({0, 2, 9, {.seed = 1}}, 1, 4)}.size() == 4);
}

TEST_CASE("workers that augment resume in mid-epoch bit for bit, and their loader can go on") {
  const SharedFolder folder;
  const auto run = [&](const char* name, const sampler::Indices& stops) {
    Probe<> probe;
    ls::Sampler order(world(), 41);
    const auto loader = sampler::loader_of(order, torch::data::DataLoaderOptions().workers(2));
    for (const std::int64_t steps : stops)
      probe.trainer.fit(order, loader, sampler::pull,
                        {.checkpoint = folder.path / name, .progress = false, .steps = steps});
    return probe.applied();
  };
  run("broken", {2, 3});
  CHECK(run("broken", {2, 25}) == run("unbroken", {25}));
}

TEST_CASE("predict in mid-epoch leaves the training pass as it was") {
  Probe<> probe;
  ls::Sampler order(world(), 11);
  const auto loader = sampler::loader_of(order);
  order.seek({2, 0});
  sampler::Indices seen;
  for (const std::vector<double>& batch : *loader) {
    seen.push_back(static_cast<std::int64_t>(batch[0]));
    if (seen.size() > 1) continue;
    CHECK(probe.trainer.predict(order, loader, sampler::echo).floor().equal(torch::arange(11.0)));
    CHECK(order.position_after(1) == ls::Position{2, world().size()});
  }
  CHECK(seen == order.shard(2));
}

TEST_CASE("predict refuses what would lose or misplace rows") {
  Probe<> probe;
  const auto predict = [&](ls::Sampler order, auto&& data) { probe.trainer.predict(order, data, sampler::echo); };
  const ls::Sampler order(world(), 11), other(world(), 11, {.seed = 1});
  const ls::Sampler weighted = ls::Sampler::weighted(world(), torch::ones({11}));
  CHECK_ERROR(predict(order, sampler::loader_of(other)), "does not draw from its sampler");
  CHECK_ERROR(predict(weighted, sampler::loader_of(weighted)), "neither weights nor drop_last");
  CHECK_ERROR(
      predict(order, sampler::loader_of(order, torch::data::DataLoaderOptions().workers(2).enforce_ordering(false))),
      "without enforce_ordering");
}

TEST_CASE("predict takes batches only in the order that the sampler has for it") {
  Probe<> probe;
  const Tensor x = torch::arange(11.0);
  ls::Sampler order(world(), 11);
  const auto predict = [&](auto&& data) { return probe.trainer.predict(order, data, sampler::echo_rows); };
  const auto copied = ranges::views::transform([](const sampler::Rows& rows) { return rows; });
  CHECK(predict([&] { return ls::prefetch(order.batches(x), torch::kCPU) | copied; }).equal(x));
  CHECK(predict(std::vector{sampler::Rows{x.index({torch::tensor(order.shard(0))})}}).equal(x));
  CHECK_ERROR(predict(order.batches(x) | copied), "does not draw from its sampler");

  const auto sorted = [&] {
    auto all = order.batches(x) | ranges::to_vector;
    std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) { return a[0].lt(b[0]).template item<bool>(); });
    return all;
  };
  CHECK_ERROR(predict(sorted), "collects or reorders");
  CHECK_ERROR(predict([&] { return order.batches(x) | ranges::views::reverse; }), "collects or reorders");
}

TEST_SUITE("two ranks") {
  TEST_CASE("samplers that do not share the data out are refused, and the world goes on") {
    Probe<> probe;
    const Tensor x = torch::arange(10.0);
    const auto refused = [&](ls::Sampler order, const char* by_fit, const char* by_predict) {
      CHECK_ERROR(probe.trainer.fit(order, x, sampler::pull_rows, sampler::quietly(2)), by_fit);
      CHECK_ERROR(probe.trainer.predict(order, x, sampler::echo_rows), by_predict);
    };
    refused({world(), 10, {.seed = by_rank(0U, 1U)}}, "seed 1", "seed 1");
    refused({world(), 10, {.shuffle = rank() == 0}}, "no shuffling", "no shuffling");
    refused({world(), 10 + rank()}, "11 samples", "11 samples");
    refused({0, 2, 10}, "do not cover", "is for rank 0 of 2, not 1 of 2");
    refused({rank(), 3, 10}, "do not cover", "of 3");
    refused(ls::Sampler::weighted(world(), x + rank()), "checksum", "weights");
    ls::Sampler moved(world(), 10);
    moved.seek({rank(), 0});
    refused(moved, "epoch 1", "epoch 1");
    CHECK(probe.trainer.steps() == 0);

    ls::Sampler own(0, 1, 3 + rank());  // Each rank has a data set of its own.
    probe.trainer.fit(own, torch::ones({3 + rank()}), sampler::pull_rows, sampler::quietly());
    CHECK(probe.trainer.steps() == 4);
  }

  TEST_CASE("data with fewer batches than its sampler takes no empty steps") {
    const auto steps_on = [](ls::Sampler order, auto&& data, const auto& loss) {
      Probe<> probe;
      CHECK(probe.trainer.fit(order, data, loss, sampler::quietly(3)).loss.isfinite().template item<bool>());
      return probe.trainer.steps();
    };
    const auto dropping = torch::data::DataLoaderOptions().drop_last(true);
    ls::Sampler ten(world(), 10, {.batch_size = 4}), uneven(world(), 15, {.batch_size = 4});
    CHECK(steps_on(ten, sampler::loader_of(ten, dropping), sampler::pull) == 3);
    CHECK(steps_on(uneven, sampler::loader_of(uneven, dropping), sampler::pull) == 6);
    const Tensor x = torch::arange(10.0);
    CHECK(steps_on({world(), 10, {.batch_size = 4, .drop_last = true}}, x, sampler::pull_rows) == 3);
    ten.seek({});
    const auto full = ranges::views::filter([](const sampler::Rows& rows) { return rows[0].size(0) == 4; });
    CHECK(steps_on(ten, [&] { return ten.batches(x) | full; }, sampler::pull_rows) == 3);
  }
}
