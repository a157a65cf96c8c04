// What a throw in fit() leaves behind. test_rescue.py kills real ranks.
#include <lockstep/comm/c10d/transport.hpp>
#include <lockstep/comm/job.hpp>
#include <lockstep/comm/mirror.hpp>
#include <random>

#include "long_run.hpp"

namespace rescue {

using namespace long_run;

/// The step that the folder has after a run that saves every 4, and whose callback does `last_act` in step 6.
template <class... Policies>
std::int64_t saved_after(const auto& last_act) {
  const SharedFolder folder;
  Start<Policies...> run;
  const auto on_step = [&](ls::FitStep& step) {
    if (step.steps() == 6) last_act(run);
    dying_at(6)(step);
  };
  CHECK_ERROR(run.fit({.checkpoint = folder.path, .save_every = 4, .steps = 9, .on_step = on_step}), "died");
  return steps_saved_in(folder.path);
}

struct KnowsItsRank {
  static constexpr ls::Hooks hooks{.save = true, .load = true};
  static ls::Values save(const ls::Step&) { return {{"rank", rank()}}; }
  static void load(const ls::Step&, const ls::Values&) {}
};

/// As NCCL's does, its work completes by itself, and `wait` returns at once.
struct StreamBackend final : c10d::Backend {
  struct Kernel final : c10d::Work {
    bool isCompleted() override { return --polls_left <= 0; }
    bool wait(std::chrono::milliseconds) override { return true; }
    std::int64_t polls_left = 5;
  };

  StreamBackend() : c10d::Backend(0, 2) {}
  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<Tensor>&, const c10d::AllreduceOptions&) override {
    return kernel;
  }

  c10::intrusive_ptr<Kernel> kernel = c10::make_intrusive<Kernel>();
};

}  // namespace rescue

TEST_CASE("a mirror has every rank's text, and takes one collective unless more has changed than ever") {
  ls::detail::Mirror mirror(job_of(world()).world());
  std::mt19937 random(0);
  std::vector<std::string> texts(world().size());
  const auto update = [&] {
    return traffic_of([&] {
             mirror.send(texts[rank()], {"a test"});
             mirror.receive();
           })
        .collectives;
  };
  for (int round = 0; round < 40; ++round) {
    for (std::string& text : texts) {
      if (text.empty() || random() % 3 == 0) text.resize(1 + random() % 3000, ' ');
      for (auto left = random() % 20; left > 0; --left) text[random() % text.size()] = static_cast<char>(random());
    }
    update();
    CHECK(mirror.texts() == texts);
    texts.back().back() ^= 1;
    CHECK(update() == traffic_of([] { world().any(false); }).collectives);
  }
}

TEST_CASE("a throw saves its step as it was before the callback, unless that cannot be had any more") {
  using namespace rescue;
  CHECK(saved_after<>([](auto&) {}) == 6);
  CHECK(saved_after<>([](auto& run) { run.optimizer.param_groups()[0].options().set_lr(0); }) == 6);
  CHECK(saved_after<>([](auto& run) { run.pair->w.detach().add_(0); }) == 4);
  CHECK(saved_after<>([](auto& run) { run.pair->w.data().add_(1); }) == 4);
  CHECK(saved_after<>([](auto& run) { run.trainer.step(std::array{run.x}, loss); }) == 4);
  CHECK(saved_after<KnowsItsRank>([](auto&) {}) == (world().size() == 1 ? 6 : 4));
}

TEST_CASE("a rescue leaves the trainer as the throw did, and the next start runs the open callback again") {
  using namespace rescue;
  const SharedFolder folder;
  Steps seen;
  const auto program = [&](Start<>& run, const std::string& checkpoint, std::int64_t last) {
    auto& options = run.optimizer.param_groups()[0].options();
    const auto on_step = [&](ls::FitStep& step) {
      seen.push_back(step.steps());
      options.set_lr(options.get_lr() / 2);
      dying_at(last)(step);
    };
    run.fit({.checkpoint = checkpoint, .steps = 5, .on_step = on_step});
    return run.applied();
  };
  Start<> first, second, plain;
  const double rate = first.optimizer.param_groups()[0].options().get_lr();
  CHECK_ERROR(program(first, folder.path, 3), "died");
  CHECK(first.optimizer.param_groups()[0].options().get_lr() == rate / 8);
  const double resumed = program(second, folder.path, -1);
  CHECK(seen == Steps{1, 2, 3, 3, 4, 5});
  CHECK(resumed == program(plain, "", -1));
}

TEST_CASE("a run that the library refuses, or that has diverged, is not rescued") {
  using namespace rescue;
  const SharedFolder folder;
  const auto refuse = [](ls::FitStep& step) {
    if (step.steps() == 3) throw ls::Error("refused");
  };
  CHECK_ERROR(Start<>().fit({.checkpoint = folder.path, .save_every = 2, .on_step = refuse}), "refused");
  CHECK(steps_saved_in(folder.path) == 2);

  Start<> run;
  const auto diverge = [&](ls::FitStep& step) {
    if (step.steps() == 4) run.optimizer.param_groups()[0].options().set_lr(INFINITY);
    dying_at(5)(step);
  };
  CHECK_ERROR(run.fit({.checkpoint = folder.path, .on_step = diverge}), "died");
  CHECK(steps_saved_in(folder.path) == 2);
}

TEST_CASE("the host waits for a stream's collective only while a rescue is ready, and not for ever") {
  namespace detail = ls::detail;
  detail::Monitor monitor({}, 0, 2, /*timeout=*/0.3);
  const auto backend = c10::make_intrusive<rescue::StreamBackend>();
  detail::C10dTransport transport(backend, {.stream_device = at::kCPU, .owned = false}, monitor,
                                  monitor.add_group({0, 1}));
  const auto sum = [&] { transport.submit({.flat = torch::ones({2}), .label = {"a sum"}})->join(); };
  sum();
  CHECK(backend->kernel->polls_left == 5);
  monitor.host_awaits_gpu = true;
  sum();
  CHECK(backend->kernel->polls_left == 0);
  backend->kernel->polls_left = INT64_MAX;
  CHECK_ERROR(sum(), "timed out after 0.3 s");
}
