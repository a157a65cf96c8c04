// Long runs: steps, evaluations, kept checkpoints, callbacks, signals, and the log across a resume.
#include <csignal>
#include <range/v3/view/cache1.hpp>
#include <range/v3/view/concat.hpp>
#include <range/v3/view/join.hpp>

#include "long_run.hpp"

namespace long_run {

/// Signals the last rank after step 4, and starts again. Returns the step at which all stopped.
template <class... Policies>
std::int64_t stop_of_signalled_run(int number) {
  const SharedFolder folder;
  Start<Policies...> unbroken, first, second;
  unbroken.fit({.epochs = 2});
  const auto previous = std::signal(number, SIG_IGN);
  int notices = 0;
  const auto signal = [&](ls::FitStep& step) {
    if (step.steps() == 4 && rank() == world().size() - 1) std::raise(number);
  };
  const auto notice = [&] { ++notices; };
  const ls::FitOptions options{.epochs = 2, .checkpoint = folder.path, .on_step = signal, .on_signal = notice};
  warnings::check_warns("fit() has stopped on a signal", [&] { first.fit(options); });
  CHECK_ERROR(first.fit({.epochs = 3}), "a signal has stopped the last fit()");
  second.fit(options);
  CHECK(notices == 1);
  CHECK(second.trainer.steps() == unbroken.trainer.steps());
  CHECK(second.applied() == unbroken.applied());
  CHECK((std::signal(number, previous) == SIG_IGN));
  return first.trainer.steps();
}

}  // namespace long_run

TEST_CASE("fit counts steps across epochs, evaluates on the way and at the end, and can be extended") {
  using namespace long_run;
  const SharedFolder folder;
  Start<> whole, part, rest, finished;
  const auto options = [&](Start<>& start, const char* name, std::int64_t steps) {
    return ls::FitOptions{
        .checkpoint = folder.path / name, .evaluate = start.scoring(falling), .steps = steps, .evaluate_every = 4};
  };
  CHECK(whole.fit(options(whole, "whole", 14)).loss.item<double>() == -14);
  CHECK(whole.evaluations == Steps{4, 8, 12, 14});
  CHECK(whole.order.position() == ls::Position{2, 2 * world().size()});

  part.fit(options(part, "parts", 6));
  rest.fit(options(rest, "parts", 14));
  CHECK(rest.evaluations == Steps{8, 12, 14});
  CHECK(rest.applied() == whole.applied());

  const ls::StepResult last = finished.fit({.checkpoint = folder.path / "parts", .steps = 14});
  CHECK(last.loss.item<double>() == -14);
  CHECK(last.metrics.at("accuracy").item<double>() == 14);
}

TEST_CASE("an evaluation in mid-epoch may use the training sampler") {
  using namespace long_run;
  Start<> plain, evaluating;
  plain.fit({.epochs = 2});
  const auto evaluate = [&] {
    const auto count = [](Pair& pair, const std::array<Tensor, 1>&) { return pair->w; };
    return evaluating.trainer.evaluate(evaluating.order.batches(evaluating.x), count);
  };
  CHECK(evaluating.fit({.epochs = 2, .evaluate = evaluate, .evaluate_every = 5}).count == 6 * world().size());
  CHECK(evaluating.applied() == plain.applied());
  CHECK(evaluating.order.position() == ls::Position{2, 0});
}

TEST_CASE("the log has each step and evaluation once, wherever the run died") {
  using namespace long_run;
  const SharedFolder folder;
  const auto log = folder.path / "run/log.jsonl";
  const auto start = [&](std::int64_t last) {
    Start<> run;
    run.fit({.checkpoint = folder.path / "run",
             .save_every = 3,
             .evaluate = run.scoring(falling),
             .log = log,
             .steps = 7,
             .evaluate_every = 2,
             .on_step = dying_at(last)});
  };
  CHECK_ERROR(start(2), "died");  // Before the first checkpoint.
  CHECK_ERROR(start(5), "died");
  start(-1);
  start(-1);
  CHECK(logged(log, "train") == Steps{1, 2, 3, 4, 5, 6, 7});
  CHECK(logged(log, "evaluate") == Steps{2, 4, 6, 7});

  Start<>().fit({.checkpoint = folder.path / "another run", .log = log, .steps = 1});
  CHECK(logged(log, "train") == Steps{1, 2, 3, 4, 5, 6, 7, 1});
}

TEST_CASE("the last checkpoints and the best are kept, and patience runs out across a resume") {
  using namespace long_run;
  const SharedFolder folder;
  on_rank_0([&] { std::filesystem::create_directory(folder.path / "step-00000001"); });
  const auto start = [&](std::int64_t last) {
    Start<> run;
    // Step 4 is best: step 6 beats it by too little, and NaN never does. Only rank 0's scores count.
    const std::map<std::int64_t, double> scores{{2, 5}, {4, 3}, {6, 2.95}, {8, NAN}, {10, 4}, {12, 0}};
    run.fit(
        {.checkpoint = folder.path,
         .save_every = 2,
         .evaluate = run.scoring([&](std::int64_t steps) { return rank() == 0 ? scores.at(steps) : falling(steps); }),
         .steps = 12,
         .evaluate_every = 2,
         .keep_last = 2,
         .keep_best = true,
         .patience = 3,
         .monitor = "accuracy",
         .maximize = true,
         .min_delta = 0.1,
         .on_step = dying_at(last),
         .rescue = false});
    return run.trainer.steps();
  };
  CHECK_ERROR(start(3), "died");
  CHECK_ERROR(start(7), "died");
  on_rank_0([&] { std::ofstream(folder.path / "step-00000004/notes.txt") << "mine"; });
  CHECK(start(-1) == 10);
  CHECK(start(-1) == 10);
  CHECK(folders_in(folder.path) ==
        Names{"best", "last", "step-00000001", "step-00000004", "step-00000008", "step-00000010"});
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path / "step-00000004"), {}) == 1);
  CHECK(steps_saved_in(folder.path / "best") == 4);
  CHECK(steps_saved_in(folder.path / "step-00000008") == 8);

  Start<> forgetful;
  forgetful.fit({.checkpoint = folder.path, .steps = 11});
  CHECK(forgetful.trainer.timing().steps == 1);
  CHECK(steps_saved_in(folder.path / "last") == 11);
}

TEST_CASE("fit passes its save options on, and has written and pruned when it returns") {
  using namespace long_run;
  const SharedFolder folder;
  Start<> start;
  start.pair->v.requires_grad_(false).fill_(1);
  start.fit({.checkpoint = folder.path,
             .save_every = 1,
             .steps = 3,
             .save = {.background = true, .omit_frozen = true},
             .keep_last = 1});
  CHECK(folders_in(folder.path) == Names{"last", "step-00000003"});
  start.trainer.load(folder.path / "last");
  CHECK_ERROR(steps_saved_in(folder.path / "last"), "frozen");
}

TEST_CASE("training goes on while the best and the latest are written, and the latest never gets ahead of the best") {
  using namespace long_run;
  namespace fs = std::filesystem;
  const SharedFolder folder;
  const auto start = [&](Start<>& run, std::int64_t steps) {
    run.fit({.checkpoint = folder.path,
             .evaluate = run.scoring(falling),
             .steps = steps,
             .evaluate_every = 2,
             .save = {.background = true},
             .keep_best = true});
  };
  Start<> first, second;
  start(first, 2);
  const auto files_of_first = std::distance(fs::directory_iterator(folder.path), {});

  // A folder in the place of the mark that the next commit to `best` has to leave on this checkpoint.
  on_rank_0([&] {
    for (const auto& entry : fs::directory_iterator(folder.path / "best")) {
      const std::string name = entry.path().filename();
      if (name.starts_with("part-"))
        fs::create_directory(folder.path / ("best/checkpoint-" + name.substr(5, 16) + ".draft"));
    }
  });
  CHECK_ERROR(start(second, 6), "Is a directory");
  CHECK(second.trainer.steps() == 6);  // The save that failed was that of step 4.
  CHECK(steps_saved_in(folder.path / "best") == 2);
  CHECK(steps_saved_in(folder.path) == 2);
  CHECK(std::distance(fs::directory_iterator(folder.path), {}) == files_of_first);
}

TEST_CASE("a callback saves and stops at once on all ranks, or a step later at the request of one") {
  using namespace long_run;
  const SharedFolder folder;
  const auto start = [&](const std::function<void(ls::FitStep&)>& on_step) {
    Start<> run;
    error_of([&] { run.fit({.epochs = 9, .checkpoint = folder.path, .on_step = on_step, .rescue = false}); });
    return Steps{run.trainer.steps(), steps_saved_in(folder.path)};
  };
  CHECK(start([](ls::FitStep& step) {
          CHECK(step.position() == ls::Position{0, step.steps() * world().size()});
          CHECK(step.result().count == world().size());
          if (step.steps() == 1) step.save();
          dying_at(2)(step);
        }) == Steps{2, 1});
  CHECK(start([](ls::FitStep& step) {
          if (step.steps() == 2 && rank() == 0) step.request_save();
          dying_at(5)(step);
        }) == Steps{5, 3});
  CHECK(start([](ls::FitStep& step) {
          if (step.steps() == 7) step.stop();
        }) == Steps{7, 7});
  CHECK(start([](ls::FitStep& step) {
          if (rank() == world().size() - 1) step.request_stop();
        }) == Steps{9, 9});
}

TEST_CASE("a signal to one rank stops all at the next meeting, and the next start goes on bit for bit") {
  CHECK(long_run::stop_of_signalled_run<>(SIGTERM) == 5);
  // Alone, a rank has met all ranks at every step.
  CHECK(long_run::stop_of_signalled_run<ls::LocalSGD<4>>(SIGUSR1) == (world().size() == 1 ? 5 : 6));
  // A fragment leaves after step 4, and is merged after step 5.
  CHECK(long_run::stop_of_signalled_run<ls::Accumulate<2>, ls::StreamingDiLoCo<4>>(SIGTERM) == 5);
}

TEST_CASE("listening for signals adds no collective to a global step, and one to a round of local steps") {
  using namespace long_run;
  const auto collectives_in_steps_2_to_5 = [](auto&& start, bool rescue = true) {
    const SharedFolder folder;
    Steps sent;
    const auto note = [&](ls::FitStep&) { sent.push_back(world().traffic().collectives); };
    start.fit({.checkpoint = folder.path, .on_step = note, .rescue = rescue});
    return sent[4] - sent[0];
  };
  const auto by_hand = [](auto&& start) {
    const auto step = [&] { start.trainer.step(std::array{start.x}, loss); };
    step();
    return traffic_of([&] {
             for (int i = 0; i < 4; ++i) step();
           })
        .collectives;
  };
  const std::int64_t one = traffic_of([] { world().any(false); }).collectives;
  CHECK(collectives_in_steps_2_to_5(Start<>(), /*rescue=*/false) == by_hand(Start<>()));
  // To be ready for a rescue, the ranks meet once in each step.
  CHECK(collectives_in_steps_2_to_5(Start<>()) == by_hand(Start<>()) + 4 * one);
  CHECK(collectives_in_steps_2_to_5(Start<ls::LocalSGD<4>>()) == by_hand(Start<ls::LocalSGD<4>>()) + one);
}

TEST_CASE("fit refuses options that cannot work, and a position in another sampler's epoch") {
  using namespace long_run;
  const SharedFolder folder;
  Start<> start;
  CHECK_ERROR(start.fit({.steps = -1}), "steps cannot be negative");
  CHECK_ERROR(start.fit({.on_signal = [] {}}), "on_signal needs a checkpoint folder");
  CHECK_ERROR(start.fit({.patience = 2}), "patience needs a function");
  CHECK_ERROR(start.fit({.log = folder.path}), "cannot open");
  if (world().size() > 1) CHECK_ERROR(start.fit({.steps = 1 + rank()}), "calls of fit() differ");
  CHECK(start.trainer.steps() == 0);

  start.fit({.checkpoint = folder.path, .steps = 1});
  CHECK_ERROR(start.fit({.evaluate = start.scoring(falling), .steps = 2, .patience = 1, .monitor = "acc"}),
              "monitors acc, but the evaluation has only loss, accuracy");
  Start<> again;
  again.order = ls::Sampler(world(), again.x.size(0), {.seed = 7});
  CHECK_ERROR(again.fit({.checkpoint = folder.path}), "with seed 0, but this one has seed 7");
}

TEST_CASE("a run by steps with save_every does not save at the end of each epoch") {
  using namespace long_run;
  const SharedFolder folder;
  Start<>().fit({.checkpoint = folder.path, .save_every = 5, .steps = 14, .keep_last = 3});
  CHECK(folders_in(folder.path) == Names{"last", "step-00000005", "step-00000010", "step-00000014"});
}

TEST_CASE("a call of fit that would do less than it was asked is an error") {
  using namespace long_run;
  const SharedFolder folder;
  Start<> start;
  const auto save = [](ls::FitStep& step) { step.save(); };
  CHECK_ERROR(start.fit({.steps = 2, .on_step = save}), "has no checkpoint folder");
  start.fit({});
  CHECK_ERROR(start.fit({}), "nothing to do, since its sampler is at epoch 1");
  CHECK_ERROR(start.fit({.steps = 2}), "nothing to do, since the trainer has taken 7 steps");
  start.order = ls::Sampler(world(), start.x.size(0), {.batch_size = 99, .drop_last = true});
  CHECK_ERROR(start.fit({.checkpoint = folder.path}), "drop_last would need");
  CHECK_FALSE(start.trainer.resume(folder.path));
}

TEST_CASE("a run at a rate of 0 is an error and saves nothing, unless it has trained before") {
  using namespace long_run;
  const SharedFolder folder;
  const auto fit = [&](Probe<ls::Schedule>& run, const char* name, std::int64_t last) {
    ls::Sampler order(world(), 3 * world().size());
    const ls::FitOptions options{
        .epochs = 3, .checkpoint = folder.path / name, .progress = false, .on_step = dying_at(last)};
    run.trainer.fit(order, torch::ones({order.samples()}), loss, options);
  };
  const ls::Schedule schedule{ls::cosine(4)};
  Probe<ls::Schedule> first(world(), schedule), second(world(), schedule), third(world(), schedule);
  CHECK_ERROR(fit(first, "run", 8), "died");
  fit(second, "run", -1);
  third.trainer.load(folder.path / "run");
  CHECK_ERROR(fit(third, "more", -1), "each step had a learning rate of 0");
  CHECK_FALSE(third.trainer.resume(folder.path / "more"));
}

TEST_CASE("an epoch has all batches of a range without a size, and passes by others do not count as epochs") {
  using namespace long_run;
  Start<> start;
  start.trainer.evaluate(start.order.batches(start.x), loss);
  const auto twice = [&](const std::array<Tensor, 1>& rows) { return std::vector(2, rows); };
  const auto pass = [&] {
    return start.order.batches(start.x) | ranges::views::transform(twice) | ranges::views::cache1 | ranges::views::join;
  };
  start.trainer.fit(start.order, pass, loss, {.epochs = 2, .progress = false});
  CHECK(start.trainer.steps() == 24);
}

TEST_CASE("the passes that a function makes with the sampler are one epoch, which resumes exactly") {
  using namespace long_run;
  const auto check = [](std::int64_t steps, auto pass_of) {
    const auto run = [&](const std::filesystem::path& folder, std::int64_t last) {
      Start<> start;
      torch::manual_seed(rank());
      start.trainer.fit(start.order, [&] { return pass_of(start); }, loss,
                        {.epochs = 2, .checkpoint = folder, .progress = false, .on_step = dying_at(last)});
      CHECK(start.trainer.steps() == steps);
      return start.applied();
    };
    const SharedFolder folder;
    for (const std::int64_t last : {std::int64_t{3}, steps - 2}) CHECK_ERROR(run(folder.path, last), "died");
    CHECK(run(folder.path, 0) == run("", 0));
  };
  check(24, [](Start<>& start) {
    const auto plain = start.order.batches(start.x);
    return ranges::views::concat(plain, start.order.batches(start.x + 10));
  });
  check(12, [](Start<>& start) {
    const Tensor first = start.order.batches(start.x)[0][0];
    return start.order.batches(start.x - first);
  });
}

TEST_CASE("a run that diverges throws, and replaces no checkpoint") {
  using namespace long_run;
  const SharedFolder folder;
  Start<> start;
  const auto spoil = [&](ls::FitStep& step) {
    if (step.steps() == 6) start.pair->v.detach().fill_(-INFINITY);  // The loss does not show this one.
  };
  CHECK_ERROR(start.fit({.checkpoint = folder.path, .save_every = 2, .on_step = spoil}), "v has a NaN or an infinity");
  CHECK_ERROR(start.trainer.save(folder.path), "v has a NaN or an infinity");
  CHECK(steps_saved_in(folder.path) == 4);
  start.trainer.save(folder.path / "to examine");

  Start<> masked;
  masked.pair->v.detach().fill_(-INFINITY);
  masked.fit({.checkpoint = folder.path / "masked", .save_every = 2});
  masked.x[0] = NAN;
  CHECK_ERROR(masked.fit({.epochs = 1000}), "w has a NaN");
  CHECK(masked.trainer.steps() <= 12);
}

TEST_CASE("a NaN in a frozen weight, a complex buffer or one rank's local buffer replaces no checkpoint") {
  using namespace long_run;
  for (const std::string name : {"table", "phase", "memory"}) {
    const SharedFolder folder;
    Pair pair;
    pair->register_parameter("mask", torch::full({}, -INFINITY), /*requires_grad=*/false);
    const std::map<std::string, Tensor> tensors{
        {"table", pair->register_parameter("table", torch::zeros({}), /*requires_grad=*/false)},
        {"phase", pair->register_buffer("phase", torch::zeros({2}, torch::kComplexFloat))},
        {"memory", pair->register_buffer("memory", torch::zeros({}))}};
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::Trainer<Pair, ls::LocalBuffers> trainer(world(), pair, optimizer, ls::LocalBuffers{{"memory"}});
    const auto spoil = [&](ls::FitStep& step) {
      if (step.steps() == 2 && (name != "memory" || rank() == world().size() - 1)) tensors.at(name).fill_(NAN);
    };
    const ls::FitOptions options{.checkpoint = folder.path, .save_every = 1, .progress = false, .on_step = spoil};
    CHECK_ERROR(trainer.fit(std::vector<double>(3), linear_loss, options), (name + " has a NaN").c_str());
    trainer.load(folder.path);
    CHECK(trainer.steps() == 1);
  }
}

TEST_CASE("a run saves by the clock, and before it reports a log that cannot be written") {
  using namespace long_run;
  const SharedFolder folder;
  const ls::FitOptions timed{
      .checkpoint = folder.path / "timed", .on_step = dying_at(4), .save_every_seconds = 1e-9, .rescue = false};
  CHECK_ERROR(Start<>().fit(timed), "died");
  CHECK(steps_saved_in(folder.path / "timed") == 3);

  Start<> logging;
  CHECK_ERROR(logging.fit({.checkpoint = folder.path / "full", .log = "/dev/full"}), "No space left");
  CHECK(steps_saved_in(folder.path / "full") == logging.trainer.steps());
}
