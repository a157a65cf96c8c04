// The metrics log, the timing, and the profiler's phases.
#include <torch/csrc/autograd/profiler_legacy.h>

#include <fstream>
#include <set>

#include "long_run.hpp"

TEST_CASE("the log escapes names, writes null for NaN, and adds no collective to a local step") {
  const SharedFolder folder;
  Probe<ls::LocalSGD<9>> probe;
  const auto loss = [](Pair& p, double) { return ls::LossSum{p->w + 3, 2, {{"a\"\\\n\xc3\xa9\xff", 0, 0}}}; };
  CHECK(traffic_of([&] {
          ls::MetricsLog log(world(), folder.path / "log");
          log.write(1, probe.trainer.step(0.0, loss), "train", {{"lr", 0.25}});
          CHECK(probe.trainer.timing().summary().starts_with("1 steps of "));
        }).collectives == 0);
  world().barrier();
  std::ifstream in(folder.path / "log");
  CHECK(std::string(std::istreambuf_iterator<char>(in), {}) ==
        R"({"step":1,"phase":"train","count":2,"skipped":false,"loss":1.5,"metrics":{"a\u0022\u005c\u000a)"
        "\xc3\xa9"
        R"(\ufffd":null,"lr":0.25}})"
        "\n");
}

TEST_CASE("no name replaces another in the log, or reaches the terminal raw") {
  const SharedFolder folder;
  Probe<> probe;
  const auto loss = [](Pair& p, const auto&) {
    return ls::LossSum{p->w * 0, 1, {{"lr", 7, 1}, {"\033[2J\n\xc2\x9b", 1, 1}, {"\xfe", 2, 1}, {"\xff", 3, 1}}};
  };
  ls::Sampler order(world(), 1);
  const std::string shown =
      printed_to(stdout, [&] { probe.trainer.fit(order, torch::zeros({1}), loss, {.log = folder.path / "new/log"}); });
  if (rank() != 0) return;
  CHECK(shown == R"(step 1/1  loss 0, \u001b[2J\u000a\u009b 1, lr 7, \xfe 2, \xff 3  lr 1)"
                 "\n");
  CHECK(text_of(folder.path / "new/log")
            .ends_with(R"("metrics":{"\u001b[2J\u000a\u009b":1,"\ufffd":2,"\ufffd_":3,"lr":7,"lr_":1}})"
                       "\n"));
}

TEST_CASE("a log is rewound past later steps and a torn line, and they are kept beside it") {
  const SharedFolder folder;
  if (rank() != 0) return;
  const std::string path = folder.path / "log";
  const std::string kept = "{\"step\":9,\"metrics\":{}}\n{\"step\": 2, \"metrics\":{}}\r\n";
  const std::string later = "{\"step\":3.0,\"metrics\":{}}\n\n{\"step\":1";
  std::ofstream(path) << kept << later;
  ls::MetricsLog(world(), path).rewind(2);
  CHECK(text_of(path) == kept);
  CHECK(text_of(path + ".discarded") == later + "\n");

  std::ofstream(path) << kept << std::string(9, '\0');  // As a power cut may leave it.
  ls::MetricsLog(world(), path).rewind(2);
  CHECK(text_of(path) == kept);

  std::ofstream(path) << "{\"ste";
  ls::MetricsLog(world(), path).write(1, {});
  CHECK(text_of(path).starts_with("{\"ste\n{\"step\":1,"));
}

TEST_CASE("the bar has its total though a resumed run evaluates before its first step") {
  const SharedFolder folder;
  long_run::Start<> first, second;
  const auto stop = [](ls::FitStep& step) { step.steps() == 6 ? step.stop() : void(); };
  first.fit({.epochs = 2, .checkpoint = folder.path, .evaluate = first.scoring(long_run::falling), .on_step = stop});
  const std::string shown = printed_to(stdout, [&] {
    second.trainer.fit(second.order, second.x, long_run::loss,
                       {.epochs = 2, .checkpoint = folder.path, .evaluate = second.scoring(long_run::falling)});
  });
  CHECK(second.evaluations == long_run::Steps{6, 12});
  CHECK(mentions(shown, "step 12/12") == (rank() == 0));
}

TEST_CASE("the bar of a resumed stream without a size has no total") {
  const SharedFolder folder;
  const auto shown_for = [&](std::int64_t epochs) {
    auto pairs = [calls = 0]() mutable { return ++calls % 3 == 0 ? std::nullopt : std::optional(1.0); };
    return printed_to(
        stdout, [&] { Probe<>().trainer.fit(pairs, linear_loss, {.epochs = epochs, .checkpoint = folder.path}); });
  };
  shown_for(1);
  const std::string shown = shown_for(2);
  CHECK(mentions(shown, "step 3") == (rank() == 0));
  CHECK_FALSE(mentions(shown, "step 3/"));
}

TEST_CASE("phases show by name in PyTorch's profiler") {
  namespace profiler = torch::autograd::profiler;
  Probe<> probe;
  profiler::enableProfilerLegacy(torch::profiler::impl::ProfilerConfig(torch::profiler::impl::ProfilerState::CPU));
  probe.trainer.step(1.0, linear_loss);
  std::set<std::string> names;
  for (const auto& thread : profiler::disableProfilerLegacy()) {
    for (const auto& event : thread) names.insert(event.name());
  }
  for (const std::string phase : {"step", "forward", "backward", "waiting", "update"})
    CHECK(names.contains("lockstep::" + phase));
}
