// The metrics log, the timing, and the profiler's phases.
#include <torch/csrc/autograd/profiler_legacy.h>

#include <fstream>
#include <set>

#include "support.hpp"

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
