// Programs with several calls of fit(), as they are started again, and edited in between. programs/whole_program.cpp
// draws those that stay as they are.
#include <csignal>

#include "long_run.hpp"

namespace fit_calls {

using namespace long_run;

/// Trains on a file of its own for each number, with one folder for all.
std::int64_t train_on_files(Start<>& run, const std::string& folder, const std::vector<int>& files, std::int64_t last) {
  for (const int file : files) {
    run.x = torch::arange(6.0 * world().size()) + file;
    run.order = ls::Sampler(world(), run.x.size(0));
    run.fit({.checkpoint = folder, .on_step = dying_at(last)});
  }
  return run.trainer.timing().steps;
}

/// The first stage is best at step 4, and the second beats that at once.
double go_on_from_best(const std::filesystem::path& folder, std::int64_t last) {
  Start<> run;
  const auto first_score = [](std::int64_t steps) { return std::abs(steps - 4.0); };
  ls::FitOptions options{.checkpoint = folder, .save_every = 1, .evaluate = run.scoring(first_score), .steps = 10};
  options.evaluate_every = options.keep_last = 2;
  options.keep_best = true;
  run.fit(options);
  run.trainer.load(folder / "best");
  const double teacher = run.applied();
  CHECK(run.trainer.steps() == 4);

  options.evaluate = run.scoring(falling);
  options.steps = 8;
  options.on_step = dying_at(last);
  run.fit(options);
  return run.applied() + 1000 * teacher;
}

/// A student whose `Frozen` teacher the callback may change.
struct Taught {
  void fit(const std::string& folder, std::int64_t steps, const std::function<void(ls::FitStep&)>& on_step) {
    trainer.fit(std::vector<double>(9), [](Pair& pair, Pair&, double) { return pair->w * 1; },
                {.checkpoint = folder, .save_every = 1, .progress = false, .steps = steps, .on_step = on_step});
  }

  Pair student, teacher;
  torch::optim::SGD optimizer{student->parameters(), 1.0};
  ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> trainer{world(), {student, teacher}, optimizer};
};

}  // namespace fit_calls

TEST_CASE("a second call goes on from the best, and a restart finds the best as it was then") {
  using namespace fit_calls;
  const SharedFolder folder;
  const double unbroken = go_on_from_best(folder.path / "unbroken", -1);
  CHECK_ERROR(go_on_from_best(folder.path / "broken", 8), "died");
  CHECK(go_on_from_best(folder.path / "broken", -1) == unbroken);
  CHECK(folders_in(folder.path / "broken") == Names{"best", "fit-1", "last", "step-00000007", "step-00000008"});
  CHECK(steps_saved_in(folder.path / "broken") == 8);
}

TEST_CASE("a program that has lost its first call goes on with the others, or says why not") {
  using namespace fit_calls;
  const SharedFolder folder;
  Start<> whole, first, shortened, changed;
  train_on_files(whole, "", {1, 2, 3, 4}, -1);
  CHECK_ERROR(train_on_files(first, folder.path, {1, 2, 3, 4}, 20), "died");
  CHECK(train_on_files(shortened, folder.path, {2, 3, 4}, -1) == 4);
  CHECK(shortened.applied() == whole.applied());
  CHECK_ERROR(changed.fit({.epochs = 9, .checkpoint = folder.path}), "call 1 was for 1 epochs");
}

TEST_CASE("a finished run on other data is not taken for this one") {
  using namespace fit_calls;
  const SharedFolder folder;
  Start<> first, second;
  train_on_files(first, folder.path, {1}, -1);
  CHECK_ERROR(train_on_files(second, folder.path, {2}, -1), "has finished, on other data");

  Start<> longer, other_first, other_last;
  CHECK(train_on_files(longer, folder.path, {1, 2}, -1) == 6);
  CHECK_ERROR(train_on_files(other_first, folder.path, {3, 2}, -1), "call 1 in");
  CHECK_ERROR(train_on_files(other_last, folder.path, {1, 3}, -1), "call 2 in");
}

TEST_CASE("a finished call is neither shortened, nor lengthened under a later call in another folder") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto program = [&](std::int64_t first, std::int64_t second) {
    Start<> run;
    run.fit({.epochs = first, .checkpoint = folder.path / "first"});
    run.fit({.epochs = second, .checkpoint = folder.path / "second"});
    return run.trainer.steps();
  };
  CHECK(program(1, 3) == 18);
  CHECK_ERROR(program(2, 3), "call 1 was for 1 epochs");
  CHECK_ERROR(program(1, 2), "call 1 was for 3 epochs");
  CHECK(program(1, 4) == 24);
}

TEST_CASE("a call that is cut down to where it died has returned there") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto program = [&](const std::string& checkpoint, std::int64_t last) {
    Start<> run;
    run.fit({.checkpoint = checkpoint, .steps = 3});
    const double between = run.applied();
    run.fit({.checkpoint = checkpoint, .save_every = last > 0, .steps = 8, .on_step = dying_at(last)});
    return run.applied() + 1000 * between;
  };
  CHECK_ERROR(Start<>().fit({.checkpoint = folder.path, .save_every = 1, .steps = 9, .on_step = dying_at(3)}), "died");
  CHECK_ERROR(program(folder.path, 6), "died");
  CHECK(program(folder.path, -1) == program("", -1));
}

TEST_CASE("a program that now loads its first stage resumes the second at the rate that it had reached") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto program = [&](const std::filesystem::path& root, bool loads, std::int64_t last) {
    Start<> run;
    auto& options = run.optimizer.param_groups()[0].options();
    const auto decay = [&](ls::FitStep& step) {
      options.set_lr(options.get_lr() / 2);
      dying_at(last)(step);
    };
    if (loads) run.trainer.load(root / "first");
    if (!loads) run.fit({.checkpoint = root / "first", .on_step = decay});
    run.fit({.epochs = 2, .checkpoint = root / "second", .save_every = 1, .on_step = decay});
    return run.applied();
  };
  CHECK_ERROR(program(folder.path / "broken", false, 9), "died");
  CHECK(program(folder.path / "broken", true, -1) == program(folder.path / "unbroken", false, -1));
}

TEST_CASE("a call whose checkpoint has been removed is an error") {
  using namespace fit_calls;
  const SharedFolder folder;
  Start<> first, second;
  CHECK_ERROR(train_on_files(first, folder.path, {1, 2, 3}, 15), "died");
  on_rank_0([&] { std::filesystem::remove_all(folder.path / "fit-2"); });
  CHECK_ERROR(train_on_files(second, folder.path, {1, 2, 3}, -1), "fit-2 is missing");
  CHECK(steps_saved_in(folder.path / "fit-1") == 6);
}

TEST_CASE("a checkpoint that names no call, as the last release's, resumes in the call that it lies in") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto program = [&](const std::string& checkpoint, const std::function<void(Start<>&, ls::FitStep&)>& on_step) {
    Start<> run;
    for (std::int64_t epochs = 1; epochs <= 3; ++epochs)
      run.fit({.epochs = epochs, .checkpoint = checkpoint, .on_step = std::bind_front(on_step, std::ref(run))});
    return run.applied();
  };
  const double unbroken = program("", [&](Start<>& run, ls::FitStep& step) {
    if (step.steps() == 14) run.trainer.save(folder.path, {{"epoch", 2}, {"sample", step.position().sample}});
  });
  for (const std::int64_t last : {15, 17})
    CHECK_ERROR(program(folder.path, [&](Start<>&, ls::FitStep& step) { dying_at(last)(step); }), "died");
  CHECK(program(folder.path, [](Start<>&, ls::FitStep&) {}) == unbroken);
  CHECK_ERROR(Start<>().fit({.epochs = 4, .checkpoint = folder.path}), "call 1 was for fewer");
}

TEST_CASE("what a program loads before its first call is where it goes on from") {
  using namespace fit_calls;
  const SharedFolder folder;
  Start<>().fit({.checkpoint = folder.path, .save_every = 2, .steps = 4, .keep_last = 2});

  Start<> unbroken, resumed, rolled_back;
  unbroken.fit({.steps = 6});
  resumed.trainer.resume(folder.path);
  resumed.pair->v.detach().fill_(7);
  resumed.fit({.checkpoint = folder.path, .steps = 6});
  CHECK(resumed.applied() == unbroken.applied());
  CHECK(resumed.pair->v.item<double>() == 7);

  rolled_back.trainer.load(folder.path / "step-00000004");
  warnings::check_warns("keeps the run", [&] { rolled_back.fit({.checkpoint = folder.path, .steps = 5}); });
  CHECK(steps_saved_in(folder.path) == 5);
  CHECK(steps_saved_in(folder.path / "fit-1") == 6);
}

TEST_CASE("what a program makes of a frozen weight or a local buffer between its load and fit stays") {
  using namespace fit_calls;
  const SharedFolder folder;
  for (const std::int64_t steps : {2, 4}) {
    Pair pair;
    const Tensor table = pair->register_parameter("table", torch::zeros({}), /*requires_grad=*/false);
    const Tensor memory = pair->register_buffer("memory", torch::zeros({}));
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::Trainer<Pair, ls::LocalBuffers> trainer(world(), pair, optimizer, ls::LocalBuffers{{"memory"}});
    const Tensor x = torch::arange(6.0 * world().size());
    ls::Sampler order(world(), x.size(0));
    trainer.resume(folder.path);
    table.fill_(steps);
    memory.fill_(steps + rank());
    trainer.fit(order, x, loss, {.checkpoint = folder.path, .progress = false, .steps = steps});
    CHECK(trainer.timing().steps == 2);
    CHECK(table.item<double>() == steps);
    CHECK(memory.item<double>() == steps + rank());
  }
}

TEST_CASE("a call that its callback has stopped stays stopped once the program has gone on") {
  using namespace fit_calls;
  for (const char* second_folder : {"first", "second"}) {
    const SharedFolder folder;
    const auto program = [&](std::int64_t last) {
      Start<> run;
      const auto stop = [](ls::FitStep& step) { step.steps() == 2 ? step.stop() : void(); };
      run.fit({.epochs = 9, .checkpoint = folder.path / "first", .on_step = stop});
      CHECK(run.trainer.steps() == 2);
      run.fit({.checkpoint = folder.path / second_folder, .on_step = dying_at(last)});
      return run.trainer.steps();
    };
    CHECK_ERROR(program(4), "died");
    CHECK(program(-1) == 6);
  }
}

TEST_CASE("a finished call's evaluation acts on the run once, however often the program is started") {
  using namespace fit_calls;
  const SharedFolder folder;
  for (int start = 0; start < 2; ++start) {
    Start<ls::ReduceOnPlateau> run;
    auto& plateau = run.trainer.policy<ls::ReduceOnPlateau>();
    const auto observed = [&](std::int64_t) {
      plateau.observe(1);
      return 1.0;
    };
    run.fit({.epochs = 2, .checkpoint = folder.path, .evaluate = run.scoring(observed)});
    CHECK(plateau.state.bad_values == 1);
  }
}

TEST_CASE("a restart finds the first call's series, if the second has begun at a lower step and saved nothing") {
  using namespace fit_calls;
  for (const std::int64_t first_step : {4, 0}) {
    const SharedFolder folder;
    const auto program = [&](std::int64_t last) {
      Start<> run;
      ls::FitOptions options{
          .checkpoint = folder.path, .save_every = 2, .progress = false, .steps = 6, .keep_last = 2, .rescue = false};
      run.fit(options);
      Pair teacher;
      ls::import_weights(teacher, folder.path);
      CHECK(teacher->w.equal(run.pair->w));
      torch::optim::SGD optimizer(run.pair->parameters(), 1.0);
      ls::Trainer<Pair> next(world(), run.pair, optimizer);
      if (first_step > 0) next.load(folder.path / "step-00000004");
      options.on_step = dying_at(last);
      next.fit(run.order, run.x, loss, options);
    };
    CHECK_ERROR(program(first_step + 1), "died");
    program(-1);
  }
}

TEST_CASE("a restarted program saves by hand to the folder that it names, if no later call uses that") {
  using namespace fit_calls;
  const SharedFolder folder;
  for (const bool saves : {false, true}) {
    Start<> run;
    run.fit({.checkpoint = folder.path / "first"});
    run.fit({.epochs = 2, .checkpoint = folder.path / "second"});
    if (saves) run.trainer.save(folder.path / "first");
  }
  CHECK(steps_saved_in(folder.path / "first") == 12);
}

TEST_CASE("each call that finds its run finished says so, and one that trains does not") {
  using namespace fit_calls;
  const SharedFolder folder;
  Start<> first, second;
  warnings::check_silent([&] { train_on_files(first, folder.path, {1, 2}, -1); });
  warnings::check_warns("the weights of step 6", [&] { train_on_files(second, folder.path, {1}, -1); });
  warnings::check_warns("the weights of step 12", [&] { train_on_files(second, folder.path, {2}, -1); });
}

TEST_CASE("a program goes back to a checkpoint and to its place in the data, and may then be started again") {
  using namespace fit_calls;
  const SharedFolder folder;
  Start<> unbroken;
  unbroken.fit({.epochs = 3, .checkpoint = folder.path / "run", .save_every = 2, .keep_last = 9});
  for (const char* name : {"step-00000006", "step-00000008"}) {
    const auto program = [&](std::int64_t last) {
      Start<> run;
      const ls::Values saved = run.trainer.load(folder.path / "run" / name);
      run.order.seek({saved.at("epoch").toInt(), saved.at("sample").toInt()});
      run.trainer.fit(run.order, run.x, loss,
                      {.epochs = 3, .checkpoint = folder.path / name, .progress = false, .on_step = dying_at(last)});
      CHECK(run.trainer.steps() == 18);
      return run.applied();
    };
    CHECK_ERROR(program(14), "died");
    CHECK(program(-1) == unbroken.applied());
  }
}

TEST_CASE("a finished run notices other labels beside many pixels, but not rounding or a function's noise") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto fit = [&](const auto& data_of) {
    Start<> run;
    ls::Sampler order(world(), 16, {.batch_size = 8});
    const auto of_weight = [](Pair& pair, const auto&) { return pair->w * 1; };
    run.trainer.fit(order, data_of(order), of_weight, {.checkpoint = folder.path, .progress = false});
  };
  const auto fit_on = [&](const std::array<Tensor, 3>& tensors) { fit([&](ls::Sampler&) { return tensors; }); };
  torch::manual_seed(0);
  const Tensor pixels = torch::randint(256, {16, 3072}, torch::kUInt8), targets = torch::randn({16});
  const Tensor labels = torch::arange(16) % 10;
  fit_on({pixels, labels, targets});
  CHECK_ERROR(fit_on({pixels, labels.flip(0), targets}), "on other data");
  CHECK_ERROR(fit_on({pixels, labels + 1, targets}), "on other data");
  CHECK_ERROR(fit_on({pixels, labels, -targets}), "on other data");

  const Tensor resized = pixels.bitwise_xor(torch::rand({16, 3072}) < 0.1);
  fit_on({resized, labels, targets.to(torch::kBFloat16).to(torch::kFloat32)});
  fit([&](ls::Sampler& order) { return [&] { return order.batches(pixels, labels, torch::randn({16})); }; });
}

TEST_CASE("a call that is lengthened to the next one's end is not taken for that") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto program = [&](std::int64_t first, std::int64_t second) {
    Start<> run;
    if (first > 0) run.fit({.epochs = first, .checkpoint = folder.path});
    run.optimizer.param_groups()[0].options().set_lr(0.5);
    run.fit({.epochs = second, .checkpoint = folder.path});
    return run.applied();
  };
  const double whole = program(1, 2);
  CHECK_ERROR(program(2, 3), "call 1 was for 1 epochs");
  CHECK(program(0, 2) == whole);
}

TEST_CASE("a call that resumes below an earlier call's steps leaves that call's lines in the log") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto log = folder.path / "log";
  const auto program = [&](std::int64_t last) {
    ls::World alone = ls::World::single();  // A throw in the loss ends its world.
    Probe<> first(alone);
    const std::vector<double> batches(3);
    first.trainer.fit(batches, linear_loss, {.checkpoint = folder.path, .log = log, .progress = false});
    torch::optim::Adam optimizer(first.pair->parameters());
    ls::Trainer<Pair> second(alone, first.pair, optimizer);
    const auto dying = [&](Pair& pair, double x) {
      if (second.steps() == last) throw std::runtime_error("died");
      return pair->w * x;
    };
    second.fit(batches, dying, {.checkpoint = folder.path, .log = log, .progress = false, .steps = 2});
  };
  on_rank_0([&] {
    CHECK_ERROR(program(1), "died");
    program(-1);
  });
  CHECK(logged(log, "train") == Steps{1, 2, 3, 1, 2});
}

TEST_CASE("a call that resumes takes back what a call without a folder has logged again before it") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto log = folder.path / "log";
  const auto program = [&](std::int64_t last) {
    Start<> run;
    run.fit({.log = log, .steps = 2});
    run.fit({.checkpoint = folder.path,
             .save_every = 4,
             .log = log,
             .steps = 6,
             .on_step = dying_at(last),
             .rescue = false});
  };
  for (const std::int64_t last : {3, 5}) CHECK_ERROR(program(last), "died");
  program(-1);
  CHECK(logged(log, "train") == Steps{1, 2, 3, 4, 5, 6});
}

TEST_CASE("a call that is given the log only at a restart leaves an earlier call's lines") {
  using namespace fit_calls;
  const SharedFolder folder;
  const std::string log = folder.path / "log";
  for (const std::int64_t steps : {3, 4}) {
    Start<> run;
    run.fit({.checkpoint = folder.path, .log = log, .steps = 2});
    run.fit({.checkpoint = folder.path, .log = steps == 4 ? log : "", .steps = steps});
  }
  CHECK(logged(log, "train") == Steps{1, 2, 4});
}

TEST_CASE("after on_signal the same call may be made again, at whichever step the signal came") {
  using namespace fit_calls;
  Start<> unbroken;
  unbroken.fit({.steps = 3});
  for (const std::int64_t at : {1, 2, 3}) {
    const SharedFolder folder;
    Start<> run;
    int notices = 0;
    const auto signal = [&](ls::FitStep& step) {
      if (step.steps() == at && rank() == 0) std::raise(SIGUSR1);
    };
    const ls::FitOptions options{
        .checkpoint = folder.path, .steps = 3, .on_step = signal, .on_signal = [&] { ++notices; }};
    run.fit(options);
    run.fit(options);
    CHECK(notices == 1);
    CHECK(run.applied() == unbroken.applied());
    run.fit({.checkpoint = folder.path, .steps = 4});
    CHECK(folders_in(folder.path) == Names{"fit-1"});
  }
}

TEST_CASE("heads on one frozen backbone may be lengthened, until a call rests on what they have learnt") {
  using namespace fit_calls;
  const SharedFolder folder;
  const auto program = [&](std::int64_t steps, bool goes_further) {
    const Pair backbone, first, second;
    for (const Tensor& weight : backbone->parameters()) weight.set_requires_grad(false);
    const auto fit = [&](const char* name, const Pair& head) {
      torch::optim::SGD optimizer(head->parameters(), 1.0);
      ls::Trainer<ls::Wrapped<Pair, Pair>> trainer(world(), {head, backbone}, optimizer);
      trainer.fit(std::vector<double>(9), [](Pair& top, Pair&, double) { return top->w * 1; },
                  {.checkpoint = folder.path / name, .progress = false, .steps = steps});
    };
    fit("first", first);
    fit("second", second);
    if (goes_further) fit("further", first);
    return second->w.item<double>();
  };
  CHECK(program(2, false) == -2);
  CHECK(program(3, true) == -3);
  CHECK(folders_in(folder.path / "first") == Names{"fit-1"});
  CHECK_ERROR(program(4, true), "call 1 was for 3 steps");
}

TEST_CASE("what a program makes of a weight after its resume outlasts a finished call's evaluation") {
  using namespace fit_calls;
  const SharedFolder folder;
  for (int start = 0; start < 2; ++start) {
    Start<> run;
    Pair tally;
    run.trainer.checkpoint_with("tally", tally);
    if (run.trainer.resume(folder.path)) run.pair->v.detach().fill_(7);
    const auto counted = [&](std::int64_t) { return tally->w.detach().add_(1).item<double>(); };
    run.fit({.checkpoint = folder.path, .evaluate = run.scoring(counted)});
    CHECK(run.pair->v.item<double>() == 7 * start);
    CHECK(tally->w.item<double>() == 1);
  }
}

TEST_CASE("what a program makes of a saved Frozen model between its load and fit stays") {
  using namespace fit_calls;
  const SharedFolder folder;
  Taught first, second;
  first.fit(folder.path, 2, [&](ls::FitStep&) { first.teacher->w.detach().add_(1); });
  second.trainer.load(folder.path);
  second.teacher->w.detach().mul_(10);
  second.fit(folder.path, 3, nullptr);
  CHECK(second.teacher->w.item<double>() == 20);
}

TEST_CASE("a NaN in a Frozen model replaces no checkpoint, but it may fill a mask") {
  using namespace fit_calls;
  const SharedFolder folder;
  Taught spoilt, next;
  const auto spoil = [&](ls::FitStep& step) {
    spoilt.teacher->v.detach().fill_(-INFINITY);
    if (step.steps() == 3) spoilt.teacher->w.detach().fill_(NAN);
  };
  CHECK_ERROR(spoilt.fit(folder.path, 4, spoil), "w has a NaN");
  next.trainer.load(folder.path);
  CHECK(next.trainer.steps() == 2);
}
