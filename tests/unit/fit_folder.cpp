// What fit() leaves in its folder, and what a later start or another reader makes of it.
#include <fcntl.h>
#include <sys/file.h>

#include <range/v3/view/reverse.hpp>

#include "long_run.hpp"

TEST_CASE("a resume takes nothing from the best checkpoint, and may replace it") {
  using namespace long_run;
  const SharedFolder folder;
  const auto fit = [&](Start<>& run, std::int64_t steps) {
    run.fit({.checkpoint = folder.path,
             .evaluate = run.scoring([](std::int64_t step) { return step == 2 || step == 6 ? falling(step) : 0; }),
             .steps = steps,
             .evaluate_every = 2,
             .keep_best = true,
             .on_step = [&](ls::FitStep& step) {
               if (step.steps() <= 3) run.pair->v.requires_grad_(step.steps() == 3);
             }});
  };
  Start<> first, second;
  fit(first, 4);
  warnings::check_silent([&] { fit(second, 6); });
  CHECK(second.pair->v.requires_grad());
  CHECK(steps_saved_in(folder.path / "best") == 6);
}

TEST_CASE("the folder of a series stands for its newest checkpoint, until something else is saved there") {
  using namespace long_run;
  const SharedFolder folder;
  const auto imported = [&] {
    Pair pair;
    ls::import_weights(pair, folder.path);
    return -pair->w.item<double>();
  };
  Start<>().fit({.checkpoint = folder.path, .steps = 1});
  Start<> series;
  series.fit({.checkpoint = folder.path, .save_every = 1, .steps = 4, .keep_last = 2});
  on_rank_0([&] { std::filesystem::remove(folder.path / "last"); });  // As many ways to copy a folder do.
  CHECK(steps_saved_in(folder.path) == 4);
  CHECK(imported() == series.applied());

  series.fit({.checkpoint = folder.path, .steps = 5});
  series.trainer.load(folder.path / "step-00000004");
  series.trainer.save(folder.path);
  CHECK(steps_saved_in(folder.path) == 4);
  CHECK(imported() == series.applied());
}

TEST_CASE("a series that has lost its hidden files resumes, past a checkpoint that was saved beside it") {
  using namespace long_run;
  const SharedFolder folder;
  Start<> first, second;
  const auto save = [&](ls::FitStep& step) { step.steps() == 1 ? first.trainer.save(folder.path) : void(); };
  first.fit({.checkpoint = folder.path, .steps = 2, .keep_last = 1, .on_step = save});
  on_rank_0([&] { std::filesystem::remove(folder.path / "step-00000002/.written-by-fit"); });
  CHECK(steps_saved_in(folder.path) == 2);
  second.fit({.checkpoint = folder.path, .steps = 5, .keep_last = 1});
  CHECK(second.trainer.timing().steps == 3);
  CHECK(folders_in(folder.path) == Names{"last", "step-00000005"});
}

TEST_CASE("a new run replaces the best checkpoint that it finds only with a better one") {
  using namespace long_run;
  const SharedFolder folder;
  const auto fit = [&](const char* name, std::int64_t steps) {
    Start<> run;
    run.fit({.checkpoint = folder.path / name, .evaluate = run.scoring(falling), .steps = steps, .keep_best = true});
  };
  fit("old", 4);
  on_rank_0([&] {
    std::filesystem::create_directory(folder.path / "new");
    std::filesystem::copy(folder.path / "old/best", folder.path / "new/best");
  });
  fit("new", 3);
  CHECK(steps_saved_in(folder.path / "new/best") == 4);
  fit("new", 5);
  CHECK(steps_saved_in(folder.path / "new/best") == 5);
}

TEST_CASE("the data may change at a checkpoint of an epoch's last step") {
  using namespace long_run;
  const SharedFolder folder;
  Start<>().fit({.checkpoint = folder.path, .steps = 6});
  Start<> grown;
  grown.x = torch::arange(8.0 * world().size());
  grown.order = ls::Sampler(world(), grown.x.size(0));
  grown.fit({.epochs = 2, .checkpoint = folder.path});
  CHECK(grown.trainer.steps() == 14);
}

TEST_CASE("a function's pass resumes in mid-epoch with other batches only if it keeps to the sampler's") {
  using namespace long_run;
  const SharedFolder folder;
  const auto fit = [&](const char* name, std::int64_t batch_size, std::int64_t steps, auto adaptor) {
    Start<> run;
    ls::Sampler order(world(), run.x.size(0), {.batch_size = batch_size});
    const auto pass = [&] { return ls::prefetch(order.batches(run.x) | adaptor, torch::kCPU); };
    run.trainer.fit(order, pass, loss, {.checkpoint = folder.path / name, .progress = false, .steps = steps});
    return run.trainer.steps();
  };
  const auto copied = ranges::views::transform([](const std::array<Tensor, 1>& rows) { return rows; });
  fit("copied", 1, 2, copied);
  CHECK(fit("copied", 2, 0, copied) == 4);
  fit("reversed", 1, 2, ranges::views::reverse);
  CHECK_ERROR(fit("reversed", 2, 0, ranges::views::reverse), "regroups the sampler's batches");
}

TEST_CASE("a second job is refused before it touches the first one's log") {
  using namespace long_run;
  const SharedFolder folder;
  const auto log = folder.path / "log";
  ls::FitOptions options{.checkpoint = folder.path, .save_every = 2, .log = log, .steps = 5, .on_step = dying_at(3)};
  CHECK_ERROR(Start<>().fit(options), "died");
  const int first_job = ::open(folder.path.c_str(), O_RDONLY);
  on_rank_0([&] { CHECK(::flock(first_job, LOCK_EX | LOCK_NB) == 0); });
  options.on_step = nullptr;
  options.steps = 1;
  CHECK_ERROR(Start<>().fit(options), "another job or trainer is saving there");
  CHECK(logged(log, "train") == Steps{1, 2, 3});
  ::close(first_job);
}

TEST_CASE("a misspelt monitor costs no training") {
  using namespace long_run;
  const SharedFolder folder;
  Start<> wrong, right;
  const auto fit = [&](Start<>& run, const char* monitor) {
    run.fit({.checkpoint = folder.path, .evaluate = run.scoring(falling), .keep_best = true, .monitor = monitor});
  };
  CHECK_ERROR(fit(wrong, "acc"), "monitors acc");
  fit(right, "accuracy");
  CHECK(right.trainer.timing().steps == 0);
  CHECK(steps_saved_in(folder.path / "best") == 6);
}

TEST_SUITE("two ranks") {
  TEST_CASE("a user's own epoch and sample are not taken for fit's on another number of ranks") {
    const SharedFolder folder;
    Probe<>().trainer.save(folder.path, {{"epoch", 3}, {"sample", 10 + rank()}});
    ls::World alone = ls::World::single();
    ls::Values extra;
    warnings::stderr_of([&] { extra = Probe<>(alone).trainer.load(folder.path); });
    CHECK(extra.at("epoch").toInt() == 3);
    CHECK_FALSE(extra.contains("sample"));
    CHECK(extra.at("rank 1/sample").toInt() == 11);
  }

  TEST_CASE("fit refuses a checkpoint saved by hand that does not give each rank its position") {
    const SharedFolder folder;
    const auto fit = [&](ls::World& on, const char* name) {
      Probe<>(on).trainer.fit(std::vector<double>(20), linear_loss, {.epochs = 5, .checkpoint = folder.path / name});
    };
    const ls::Values position{{"epoch", 3}, {"sample", 10 + rank()}};
    Probe<>().trainer.save(folder.path / "uneven", position);
    ls::World alone = ls::World::single();
    on_rank_0([&] { warnings::stderr_of([&] { CHECK_ERROR(fit(alone, "uneven"), "no position in the data"); }); });
    Probe<>().trainer.save(folder.path / "partial", rank() == 0 ? position : ls::Values{});
    CHECK_ERROR(fit(world(), "partial"), "no position in the data");
  }

  TEST_CASE("a rank without samples resumes in mid-epoch as the others do") {
    using namespace long_run;
    const SharedFolder folder;
    const auto fit = [&](const char* name, std::int64_t steps) {
      Start<> run;
      run.x = torch::arange(by_rank(3.0, 0.0));
      run.order = ls::Sampler(0, 1, run.x.size(0));
      run.fit({.checkpoint = folder.path / name, .evaluate = run.scoring(falling), .steps = steps});
      return run.applied();
    };
    for (const std::int64_t steps : {2, 2, 3}) fit("parts", steps);
    CHECK(fit("parts", 5) == fit("whole", 5));
  }
}
