// Capture with real CUDA graphs, against the run without it.
#include "unit/capture_cases.hpp"

namespace gpu_capture {

using namespace capture_tests;

TEST_CASE("CUDA graphs give the results of the run without them") { compare_mixes(world().device(), 1e-5); }

TEST_CASE("a run with CUDA graphs resumes bit for bit") { compare_resumed(world().device(), 0); }

TEST_CASE("CUDA graphs replay without the loss, take batches from the host, and notice a stale number") {
  ls::World alone = ls::World::single(world().device());
  Pair pair;
  pair->to(alone.device());
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  ls::Trainer<Pair, ls::Capture> trainer(alone, pair, optimizer);
  int calls = 0;
  double factor = 1;
  const auto loss = [&](Pair& p, const Tensor& x) { return ++calls, p->w * x.to(alone.device()) * factor; };
  const auto step = [&](double x) { trainer.step(torch::full({}, x, torch::kFloat64), loss); };

  for (int i = 1; i <= 18; ++i) step(i);
  CHECK(calls == 3 + 1 + 4);  // To warm up, to record, and to check replays 1, 2, 4 and 8.
  CHECK(pair->w.item<double>() == -171);
  factor = 2;
  CHECK_ERROR(step(1), "depends on a host value");
}

}  // namespace gpu_capture
