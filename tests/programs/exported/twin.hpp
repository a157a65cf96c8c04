// The model of exported_model.py, and its twin in plain LibTorch.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "unit/support.hpp"

namespace exported_tests {

using ls::Tensors;

inline std::string file;

inline ls::Exported load() { return ls::Exported(file, world().device()); }

/// The forward of exported_model.py in plain LibTorch, over the tensors of a loaded model.
inline Tensors eager(nn::Module& net, const Tensor& tokens, const Tensor& features) {
  auto p = net.named_parameters();
  auto b = net.named_buffers();
  const bool training = net.is_training();
  Tensor x = torch::embedding(p["embedding.weight"], tokens) + p["positions"].slice(0, 0, tokens.size(1)) +
             torch::linear(features, p["frozen.weight"], p["frozen.bias"]).unsqueeze(1) + torch::arange(6) / 6.0;
  const Tensor mixed = torch::linear(x.flatten(0, 1) * b["gain"].clone(), p["body.0.weight"]);
  const Tensor normal = torch::batch_norm(mixed, p["body.1.weight"], p["body.1.bias"], b["body.1.running_mean"],
                                          b["body.1.running_var"], training, 0.1, 1e-5, false);
  x = torch::dropout(normal, 0.25, training).view_as(x);
  if (training) {
    b["gain"].mul_(0.99);
    b["body.1.num_batches_tracked"].add_(1);
  }
  const Tensor logits = torch::linear(x, p["head.weight"]) * 0.5;
  return {logits, torch::tanh((2 * x.detach() - x) * p["side"]), logits.argmax(-1)};
}

struct Batch {
  Tensor tokens, features;
};

/// Different for every rank and index.
inline Batch batch_of(std::int64_t index, std::int64_t rows = 4, std::int64_t length = 5) {
  at::Generator generator = at::detail::createCPUGenerator(1 + 100 * index + rank());
  return {torch::randint(11, {rows, length}, generator, torch::kLong).to(world().device()),
          torch::randn({rows, 3}, generator).to(world().device())};
}

/// Runs a model either as compiled or eagerly.
struct Forward {
  bool compiled;
  Tensors operator()(ls::Exported& net, const Batch& batch) const {
    return compiled ? net->outputs(batch.tokens, batch.features) : eager(*net, batch.tokens, batch.features);
  }
  Tensor loss(ls::Exported& net, const Batch& batch) const {
    const Tensors outputs = (*this)(net, batch);
    return outputs[0].square().mean() + outputs[1].mean();
  }
};

inline Tensors state_of(const ls::Exported& net) {
  Tensors state = net->parameters();
  for (const Tensor& buffer : net->buffers()) state.push_back(buffer);
  return state;
}

inline Tensors gradients_of(const ls::Exported& net) {
  Tensors gradients;
  for (const Tensor& parameter : net->parameters()) gradients.push_back(parameter.grad());
  return gradients;
}

/// Checks that `job(net, forward)` returns the same, and leaves the same state and gradients, compiled as eager.
inline void check_against_eager(const std::function<Tensors(ls::Exported&, Forward)>& job, double tolerance = 1e-5) {
  Tensors results[2];
  for (const bool compiled : {false, true}) {
    ls::Exported net = load();
    torch::manual_seed(rank());
    Tensors& all = results[compiled ? 1 : 0];
    all = job(net, {compiled});
    for (const Tensors& more : {state_of(net), gradients_of(net), Tensors{torch::rand(1)}})
      all.insert(all.end(), more.begin(), more.end());
  }
  REQUIRE(results[0].size() == results[1].size());
  for (std::size_t i = 0; i < results[0].size(); ++i) {
    CAPTURE(i);
    REQUIRE(results[0][i].defined() == results[1][i].defined());
    if (!results[0][i].defined()) continue;
    REQUIRE(results[0][i].sizes() == results[1][i].sizes());
    CHECK(torch::allclose(results[0][i], results[1][i], 10 * tolerance, tolerance));
  }
}

}  // namespace exported_tests
