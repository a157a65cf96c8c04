// Capture with real CUDA graphs, against the run without it.
#include <thread>

#include "unit/capture_cases.hpp"

namespace gpu_capture {

using namespace capture_tests;

TEST_CASE("CUDA graphs give the results of the run without them") { compare_mixes(world().device(), 1e-5); }

TEST_CASE("a run with CUDA graphs resumes bit for bit") { compare_resumed(world().device(), 0); }

inline int calls = 0;
inline double factor = 1;

/// One rank that trains one number.
struct Alone {
  static Pair moved(Pair pair) { return pair->to(world().device()), pair; }

  void steps(int count, const auto& loss) {
    calls = 0;
    for (int i = 1; i <= count; ++i) trainer.step(torch::full({}, i, torch::kFloat64), loss);
  }

  ls::World single = ls::World::single(world().device());
  Pair pair = moved(Pair());
  torch::optim::SGD optimizer{pair->parameters(), 1.0};
  ls::Trainer<Pair, ls::Capture> trainer{single, pair, optimizer};
};

TEST_CASE("CUDA graphs replay without the loss, take batches from the host, and notice a stale number") {
  Alone alone;
  const auto loss = [](Pair& p, const Tensor& x) { return ++calls, p->w * x * factor; };
  factor = 1;
  alone.steps(50, loss);
  CHECK(calls == 3 + 1 + 32);  // To warm up, to record, and to check.
  CHECK(alone.pair->w.item<double>() == -25 * 51);
  const std::vector batches{torch::ones({}, alone.pair->w.options())};
  alone.trainer.evaluate(batches, loss);
  alone.steps(1, loss);
  CHECK(alone.pair->w.item<double>() == -25 * 51 - 1);
  factor = 2;
  CHECK_ERROR(alone.trainer.evaluate(batches, loss), "depends on a host value");
}

TEST_CASE("CUDA graphs hold a recomputed forward, while another thread draws on the CPU") {
  Alone alone;
  alone.steps(50, [](Pair& p, const Tensor& x) {
    std::thread([] { torch::rand({}); }).join();
    return ++calls, ls::recompute([w = p->w](const Tensor& in) { return w * in; }, x);
  });
  CHECK(calls == 3 + 1 + 32);
  CHECK(alone.pair->w.item<double>() == -25 * 51);
}

TEST_CASE("a loss runs plainly if it draws on the CPU, or has cuDNN's RNN dropout") {
  Alone alone;
  alone.steps(50, [](Pair& p, const Tensor& x) { return ++calls, p->w * x * torch::rand({}).item<double>(); });
  CHECK(calls == 50);

  nn::LSTM lstm(nn::LSTMOptions(8, 8).num_layers(2).dropout(0.5));
  lstm->to(world().device(), torch::kFloat64);
  for (const Tensor& weight : lstm->parameters()) weight.requires_grad_(false);
  const Tensor ones = torch::ones({4, 2, 8}, alone.pair->w.options().requires_grad(false));
  const auto noisy = [lstm, ones](const Tensor& w) { return w * std::get<0>(lstm.ptr()->forward(ones)).sum(); };
  alone.steps(50, [noisy](Pair& p, const Tensor&) { return ++calls, noisy(p->w); });
  CHECK(calls == 50);

  const Tensor w = torch::ones({}, ones.options()).requires_grad_(), y = ls::recompute(noisy, w);
  y.backward();
  CHECK(w.grad().equal(y));
}

}  // namespace gpu_capture
