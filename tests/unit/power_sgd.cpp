// PowerSGD on matrices for which its basis is arbitrary, or large. The property test has the ordinary ones.
#include "support.hpp"

namespace power_sgd {

/// A table at 0 under plain SGD at a rate of 1. The ranks' batches differ, and their mean is the step's gradient.
struct Table {
  Table(std::int64_t rows, std::int64_t columns, const ls::PowerSGD& wire)
      : table(nn::Embedding::from_pretrained(torch::zeros({rows, columns}, torch::kFloat64),
                                             nn::EmbeddingFromPretrainedOptions().freeze(false))),
        trainer(world(), table, optimizer, wire) {}

  void step(const Tensor& gradient) {
    const double share = 2.0 * (rank() + 1) / (world().size() + 1);
    trainer.step(share * gradient, [](nn::Embedding& t, const Tensor& x) { return (t->weight * x).sum(); });
  }
  Tensor applied() const { return -table->weight.detach(); }

  nn::Embedding table;
  torch::optim::SGD optimizer{table->parameters(), 1.0};
  ls::Trainer<nn::Embedding, ls::PowerSGD> trainer;
};

inline Tensor wave(std::int64_t rows, std::int64_t columns) {
  return torch::arange(1, rows * columns + 1, torch::kFloat64).square().sin().view({rows, columns});
}

}  // namespace power_sgd

TEST_CASE("PowerSGD delivers all in the end, after gradients of zero, of a lower rank or in other columns") {
  using namespace power_sgd;
  for (const std::int64_t power_rank : {1, 2, 3}) {
    Table run(12, 9, {.rank = power_rank, .warmup = 0, .min_ratio = 1});
    Tensor sum = torch::zeros({12, 9}, torch::kFloat64);
    // As in an embedding, the first rows never have a gradient. The others come in equal pairs.
    const Tensor left = torch::cat({torch::zeros({4, 3}, torch::kFloat64), wave(4, 3), wave(4, 3)});
    const auto step = [&](std::int64_t of_rank, const Tensor& columns) {
      const Tensor gradient = left.narrow(1, 0, of_rank).mm(wave(3, 9).narrow(0, 0, of_rank)) * columns;
      run.step(gradient);
      sum += gradient;
    };
    const Tensor low = torch::arange(9) < 4;
    INFO("rank ", power_rank);
    step(0, low);
    step(1, low);
    CHECK(distance(run.applied(), sum) < 1e-12);
    for (const std::int64_t of_rank : {1, 0, 3, 1, 2}) step(of_rank, ~low);
    for (int i = 0; i < 8; ++i) step(0, low);
    CHECK(distance(run.applied(), sum) < 1e-10);
  }
}

TEST_CASE("PowerSGD gives the same bits on ranks with different numbers of threads") {
  const int threads = torch::get_num_threads();
  torch::set_num_threads(1 + rank() % 2);
  power_sgd::Table run(50'000, 4, {.rank = 2, .warmup = 0, .min_ratio = 1});
  run.step(power_sgd::wave(50'000, 4));
  torch::set_num_threads(threads);
  CHECK(same_on_all_ranks(run.applied()));
}
