// `fit` on a stream, and state that belongs to a rank.
#include <range/v3/view/generate.hpp>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>

#include "warnings.hpp"

namespace streams {

inline double random_number() { return torch::rand({}, torch::kFloat64).item<double>(); }

/// It depends on the order of the batches, and draws random numbers itself.
inline Tensor loss(Pair& pair, double x) { return (pair->w - x - random_number()).square() / 8; }

struct Tally {
  ls::Values save() const { return {{"total", total}}; }
  void load(const ls::Values& saved) { total = saved.at("total").toDouble(); }
  double total = 0;
};

struct MergingTally : Tally {
  void merge(const ls::Values& saved) { total += saved.at("total").toDouble(); }
};

struct Start : Probe<ls::Accumulate<2>> {
  Start() { ls::seed(world(), 5); }
};

/// `program` must end the same, whichever step it dies after.
inline void check_resumes(std::int64_t steps, const std::function<void(Start&, const ls::FitOptions&)>& program) {
  const auto run = [&](const std::string& folder, std::int64_t last) {
    Start start;
    const auto die = [&](ls::FitStep& step) {
      if (step.steps() == last) throw std::runtime_error("died");
    };
    program(start, {.checkpoint = folder, .save_every = folder.empty() ? 0 : 1, .progress = false, .on_step = die});
    CHECK(start.trainer.steps() == steps);
    return start.applied();
  };
  const double unbroken = run("", 0);
  const SharedFolder folder;
  for (const std::int64_t last : {std::int64_t{2}, steps / 2 + 1, steps / 2 + 2, steps})
    CHECK_ERROR(run(folder.path, last), "died");
  CHECK(run(folder.path, 0) == unbroken);
  CHECK(run(folder.path, 0) == unbroken);
}

inline ls::FitOptions until(std::int64_t steps, ls::FitOptions options) { return options.steps = steps, options; }

}  // namespace streams

TEST_CASE("fit on a function equals a plain loop, at one collective a step") {
  using namespace streams;
  const auto collectives_in = [](std::int64_t steps) {
    Probe<> probe;
    double next = rank();
    const auto train = [&] {
      probe.trainer.fit([&] { return next++; }, linear_loss, {.progress = false, .steps = steps});
    };
    const std::int64_t collectives = traffic_of(train).collectives;
    CHECK(probe.applied() == near(static_cast<double>(steps * (steps - 1 + world().size() - 1)) / 2));
    return collectives;
  };
  CHECK(collectives_in(15) - collectives_in(10) == (world().size() > 1 ? 5 : 0));
}

TEST_CASE("fit resumes every kind of stream exactly") {
  using namespace streams;
  check_resumes(8, [](Start& run, ls::FitOptions options) {
    options.epochs = 2;
    run.trainer.fit(std::vector<double>{1, 2, 3, 4, 5, 6, 7.0 + rank()}, loss, options);
  });
  check_resumes(8, [](Start& run, const ls::FitOptions& options) {
    const auto noisy = [](int i) { return i + random_number(); };
    run.trainer.fit(ranges::views::iota(rank()) | ranges::views::transform(noisy), loss, until(8, options));
  });
  // A counter that no checkpoint has, over two calls.
  check_resumes(8, [](Start& run, const ls::FitOptions& options) {
    auto counter = [next = 1.0 * rank()]() mutable { return ++next + random_number(); };
    run.trainer.fit(counter, loss, until(3, options));
    run.trainer.fit(counter, loss, until(8, options));
  });
  // Passes that end, with random numbers by the weights.
  check_resumes(8, [](Start& run, const ls::FitOptions& options) {
    int calls = 0;
    const auto rollout = [&]() -> std::optional<double> {
      if (++calls % 6 == 0) return std::nullopt;
      return calls + torch::rand({1 + std::llround(std::abs(100 * run.applied())) % 5}).sum().item<double>();
    };
    run.trainer.fit(rollout, loss, until(8, options));
  });
  // State that has joined is not moved on twice.
  for (const bool generates : {true, false}) {
    check_resumes(8, [&](Start& run, const ls::FitOptions& options) {
      Tally tally{1.0 * rank()};
      run.trainer.checkpoint_with("tally", tally);
      const auto next = [&](auto...) { return tally.total += random_number(); };
      if (generates) run.trainer.fit(ranges::views::generate(next), loss, until(8, options));
      if (!generates) run.trainer.fit(ranges::views::iota(0) | ranges::views::transform(next), loss, until(8, options));
    });
  }
}

TEST_CASE("a resume takes the end of each pass that a function has finished") {
  using namespace streams;
  check_resumes(8, [](Start& run, ls::FitOptions options) {
    auto four_a_pass = [calls = 0]() mutable { return ++calls % 5 == 0 ? std::nullopt : std::optional(1.0 * calls); };
    options.epochs = 2;
    run.trainer.fit(four_a_pass, loss, options);
    run.trainer.fit(four_a_pass, loss, options);
  });
}

TEST_CASE("a function that shuffles with the default generator resumes in the same order") {
  using namespace streams;
  check_resumes(8, [](Start& run, const ls::FitOptions& options) {
    Tensor order;
    int calls = 0;
    const auto shuffled = [&]() -> std::optional<double> {
      if (calls % 13 == 0) order = torch::randperm(13);
      const auto next = order[calls++ % 13].item<double>();
      return calls % 6 == 0 ? std::nullopt : std::optional(next);
    };
    run.trainer.fit(shuffled, loss, until(4, options));
    run.trainer.fit(shuffled, loss, until(8, options));
  });
}

TEST_CASE("a function's random numbers do not depend on the size of the window") {
  const auto draws = [](auto&& probe, std::int64_t steps) {
    ls::seed(world(), 5);
    std::vector<double> drawn;
    const auto draw = [&] { return drawn.emplace_back(streams::random_number()); };
    probe.trainer.fit(draw, linear_loss, {.progress = false, .steps = steps});
    return drawn;
  };
  CHECK(draws(Probe<ls::Accumulate<3>>(), 2) == draws(Probe<ls::Accumulate<2>>(), 3));
}

TEST_CASE("a function draws other random numbers at each step and on each rank, also on more ranks than have saved") {
  const SharedFolder folder;
  ls::World alone = ls::World::single();
  std::vector<double> drawn;
  const auto draw = [&] { return drawn.emplace_back(streams::random_number()); };
  const auto train = [&](ls::World& on, std::int64_t steps) {
    Probe<> probe(on);
    ls::seed(on, 5);
    drawn.clear();
    probe.trainer.fit(draw, linear_loss, {.checkpoint = folder.path, .progress = false, .steps = steps});
  };
  on_rank_0([&] { train(alone, 1); });
  train(world(), 3);
  const Tensor all = torch::cat(world().gather(torch::tensor(drawn, torch::kFloat64)));
  CHECK(all.unsqueeze(1).eq(all).sum().item<std::int64_t>() == 3 * world().size());
}

TEST_CASE("a prefetched function or generator loses no batch between calls, and resumes exactly or is refused") {
  using namespace streams;
  const auto sum_over_two_calls = [](auto batches) {
    Probe<> probe;
    for (const std::int64_t steps : {2, 4})
      probe.trainer.fit(batches, linear_loss, {.progress = false, .steps = steps});
    return probe.applied();
  };
  const auto counter = [next = 0.0]() mutable { return ++next; };
  CHECK(sum_over_two_calls(ls::prefetch(std::function<double()>(counter), torch::kCPU)) == near(1 + 2 + 3 + 4));
  CHECK(sum_over_two_calls(ls::prefetch(ranges::views::generate_n(counter, 4), torch::kCPU)) == near(1 + 2 + 3 + 4));

  const auto draw = [] { return random_number(); };
  check_resumes(8, [&](Start& run, const ls::FitOptions& options) {
    const auto batches = ls::prefetch(ranges::views::generate(draw), torch::kCPU);
    run.trainer.fit(batches, loss, until(3, options));
    run.trainer.fit(batches, loss, until(8, options));
  });

  const SharedFolder folder;
  Start run;
  Tally tally;
  run.trainer.checkpoint_with("tally", tally);
  auto halves = ls::prefetch(draw, torch::kCPU) | ranges::views::transform([](double x) { return x / 2; });
  CHECK_ERROR(run.trainer.fit(halves, loss, {.checkpoint = folder.path, .steps = 2}), "leave prefetch() out");
  run.trainer.fit(halves, loss, {.progress = false, .steps = 2});
}

TEST_CASE("a loader over a stateful data set trains as a stream, but cannot follow a sampler or resume") {
  struct Counting : torch::data::datasets::StatefulDataset<Counting, double, std::size_t> {
    std::optional<double> get_batch(std::size_t) override { return next < 4 ? std::optional(++next) : std::nullopt; }
    std::optional<std::size_t> size() const override { return std::nullopt; }
    void reset() override { next = 0; }
    void save(torch::serialize::OutputArchive&) const override {}
    void load(torch::serialize::InputArchive&) override {}
    double next = 0;
  };
  const SharedFolder folder;
  Probe<> probe;
  ls::Sampler chunks(world(), 2L * world().size());
  const auto loader = [] { return torch::data::make_data_loader(Counting(), 1); };
  CHECK_ERROR(probe.trainer.fit(chunks, loader(), linear_loss, {.progress = false}), "stateful data set");
  CHECK_ERROR(probe.trainer.fit(loader(), linear_loss, {.checkpoint = folder.path}), "stateful data set");
  probe.trainer.fit(loader(), linear_loss, {.progress = false});
  CHECK(probe.applied() == near(1 + 2 + 3 + 4));
}

TEST_CASE("a loader with workers serves again after a call has ended in mid-pass") {
  struct Numbers : torch::data::datasets::Dataset<Numbers, double> {
    double get(std::size_t index) override { return static_cast<double>(index + 1); }
    std::optional<std::size_t> size() const override { return 100; }
  };
  const auto loss = [](Pair& pair, const std::vector<double>& batch) { return linear_loss(pair, batch[0]); };
  const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      Numbers(), torch::data::DataLoaderOptions(1).workers(2));
  Probe<> probe;
  probe.trainer.fit(loader, loss, {.progress = false, .steps = 2});
  probe.trainer.fit(ls::prefetch(loader, torch::kCPU), loss, {.progress = false, .steps = 5});
  CHECK(probe.applied() == near(1 + 2 + 1 + 2 + 3));
  CHECK(std::distance(loader->begin(), loader->end()) == 100);
}

TEST_CASE("a stream that runs dry before the last step is an error, after a save") {
  const SharedFolder folder;
  Probe<> probe;
  int left = 3;
  const auto stream = [&] { return left-- > 0 ? std::optional(1.0) : std::nullopt; };
  CHECK_ERROR(probe.trainer.fit(stream, linear_loss,
                                {.checkpoint = folder.path, .save_every = 9, .progress = false, .steps = 5}),
              "stream has no batches left after step 3");
  Probe<> loaded;
  loaded.trainer.load(folder.path);
  CHECK(loaded.applied() == 3);
}

TEST_CASE("a rank's state is neither dropped nor doubled on another number of ranks") {
  using namespace streams;
  if (world().size() == 1) return;
  const SharedFolder folder;
  ls::World alone = ls::World::single();
  Probe<> job;
  MergingTally own{{1.0 + rank()}};
  job.trainer.checkpoint_with("tally", own);
  job.trainer.save(folder.path / "job", {{"same", 7}, {"own", rank()}});

  Probe<> refusing(alone), merging(alone);
  Tally plain;
  MergingTally all;
  refusing.trainer.checkpoint_with("tally", plain);
  merging.trainer.checkpoint_with("tally", all);
  CHECK_ERROR(refusing.trainer.load(folder.path / "job"), "some would be dropped on 1");
  ls::Values extra;
  CHECK(warnings::stderr_of([&] { extra = merging.trainer.load(folder.path / "job"); }).find("own differs") !=
        std::string::npos);
  CHECK(all.total == world().size() * (world().size() + 1) / 2);
  CHECK(extra.at("same").toInt() == 7);
  CHECK(extra.at("rank 1/own").toInt() == 1);
  CHECK_FALSE(extra.contains("own"));

  on_rank_0([&] { merging.trainer.save(folder.path / "alone"); });
  own.total = 0;
  job.trainer.load(folder.path / "alone");
  CHECK(own.total == by_rank(all.total, 0.0));
}

TEST_CASE("on another number of ranks a function goes on, and a range in mid-pass is refused") {
  if (world().size() == 1) return;
  const SharedFolder folder;
  ls::World alone = ls::World::single();
  const auto train = [&](ls::World& on, auto stream, const char* name, std::int64_t steps) {
    Probe<> probe(on);
    probe.trainer.fit(stream, linear_loss, {.checkpoint = folder.path / name, .progress = false, .steps = steps});
    return probe.applied();
  };
  const auto counter = [next = 0.0]() mutable { return ++next; };
  on_rank_0([&] {
    train(alone, counter, "function", 2);
    train(alone, std::vector<double>(9), "range", 2);
  });
  CHECK(train(world(), counter, "function", 4) == near(1 + 2 + 3 + 4));
  CHECK_ERROR(train(world(), std::vector<double>(9), "range", 4),
              "each rank's own range, so it resumes only on 1 ranks");
}
