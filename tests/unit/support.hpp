// What the unit tests share. They run on every rank of a real job; those in the suite "two ranks" only in a job of two.
#pragma once

#include <lockstep/lockstep.hpp>

// LibTorch has macros of the same names.
#undef CHECK
#undef CHECK_EQ
#undef CHECK_NE
#undef CHECK_LT
#undef CHECK_LE
#undef CHECK_GT
#undef CHECK_GE
// Under clang 22 doctest would number cases by their lines, which clash between the files of one translation unit.
#define DOCTEST_COUNTER __COUNTER__
#include <doctest/doctest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;

ls::World& world();
inline int rank() { return world().rank(); }

/// This rank's of two values.
template <class T>
T by_rank(T first, T second) {
  return rank() == 0 ? first : second;
}

inline doctest::Approx near(double value, double tolerance = 1e-12) {
  return doctest::Approx(value).epsilon(tolerance);
}

/// Two weights. With `linear_loss`, a batch's gradient for `w` is the batch itself.
struct PairImpl : nn::Module {
  explicit PairImpl(double start = 0, torch::Dtype type = torch::kFloat64)
      : w(register_parameter("w", torch::full({}, start, type))),
        v(register_parameter("v", torch::full({}, start, type))) {}
  Tensor w, v;
};
TORCH_MODULE(Pair);

inline constexpr auto linear_loss = [](Pair& pair, double x) { return pair->w * x; };

/// Each number of a batch is a token.
inline constexpr auto token_loss = [](Pair& pair, const std::vector<double>& tokens) {
  return ls::LossSum{(pair->w * torch::tensor(tokens, torch::kFloat64)).sum(), tokens.size()};
};

/// A pair at 0 under plain SGD at a rate of 1, so that the weights are minus the sum of the gradients applied.
template <class... Policies>
struct Probe {
  explicit Probe(ls::World& on = world()) : trainer(on, pair, optimizer) {}
  explicit Probe(ls::World& on, auto... settings) : trainer(on, pair, optimizer, settings...) {}
  double applied() const { return -pair->w.item<double>(); }

  Pair pair;
  torch::optim::SGD optimizer{pair->parameters(), 1.0};
  ls::Trainer<Pair, Policies...> trainer;
};

struct Batch {
  Tensor x, y;
};

/// The same on all ranks.
inline nn::Sequential mlp(torch::Dtype type = torch::kFloat64, bool batch_norm = false) {
  torch::manual_seed(1);
  nn::Sequential net(nn::Linear(4, 9));
  if (batch_norm) net->push_back(nn::BatchNorm1d(9));
  net->push_back(nn::Tanh());
  net->push_back(nn::Linear(9, 2));
  net->to(type);
  return net;
}

/// Different for every rank and index, and the same whoever asks.
inline Batch batch_of(int rank, std::int64_t index, torch::Dtype type = torch::kFloat64, int rows = 3) {
  const Tensor k = torch::arange(rows * 6, torch::kFloat64).view({rows, 6});
  const Tensor values =
      torch::sin(0.37 * k * k + (1 + 7.1 * rank + 0.9 * static_cast<double>(index)) * (k + 1)).to(type);
  return {values.slice(1, 0, 4), values.slice(1, 4, 6)};
}

inline constexpr auto mlp_loss = [](nn::Sequential& net, const Batch& b) {
  return torch::mse_loss(net->forward(b.x), b.y);
};

inline Tensor flat(const std::vector<Tensor>& tensors) {
  std::vector<Tensor> parts{torch::empty({0}, torch::kFloat64)};
  for (const Tensor& tensor : tensors) parts.push_back(tensor.detach().cpu().reshape(-1).to(torch::kFloat64));
  return torch::cat(parts);
}

inline Tensor weights_of(const auto& model) { return flat(model->parameters()); }

inline double distance(const Tensor& a, const Tensor& b) {
  return a.numel() == 0 ? 0 : (a - b).abs().max().item<double>();
}

/// Bit for bit. A collective.
inline bool same_on_all_ranks(const Tensor& tensor) {
  const std::vector<Tensor> all = world().gather(tensor);
  return std::all_of(all.begin(), all.end(), [&](const Tensor& theirs) { return theirs.equal(tensor); });
}

inline ls::Traffic traffic_of(const std::function<void()>& work, ls::World& on = world()) {
  const ls::Traffic before = on.traffic();
  work();
  return {on.traffic().collectives - before.collectives, on.traffic().bytes - before.bytes};
}

/// The message of what `work` throws, or "no error".
inline std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

#define CHECK_ERROR(statement, words)                                 \
  do {                                                                \
    const std::string message = error_of([&] { statement; });         \
    CHECK_MESSAGE(message.find(words) != std::string::npos, message); \
  } while (false)

/// A fresh folder, the same for all ranks. Making it and ending it are collectives.
class SharedFolder {
 public:
  SharedFolder() {
    std::string name = std::filesystem::temp_directory_path() / "lockstep-test-XXXXXX";
    if (rank() == 0) REQUIRE(::mkdtemp(name.data()) != nullptr);
    path = world().gather(name)[0];
  }
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() {
    if (std::uncaught_exceptions() == 0) world().barrier();
    if (rank() == 0) std::filesystem::remove_all(path);
  }

  std::filesystem::path path;
};

/// Runs `work` on rank 0, after all have arrived and before any goes on.
inline void on_rank_0(const std::function<void()>& work) {
  world().barrier();
  if (rank() == 0) work();
  world().barrier();
}
