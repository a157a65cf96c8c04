// The GPU benchmark's MLP and GPT, and all its data. models.py is the same in PyTorch, random numbers included.
#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace bench::gpu {

struct Work {
  std::string model = "mlp";
  std::int64_t layers = 8;
  std::int64_t width = 512;
  std::int64_t batch = 64;
  std::int64_t length = 0;
  std::int64_t classes = 0;

  bool is_gpt() const { return model == "gpt"; }
};

struct Batch {
  torch::Tensor x, y;
};

class Model : public torch::nn::Module {
 public:
  virtual torch::Tensor loss(const Batch& batch) = 0;
};

class Mlp : public Model {
 public:
  explicit Mlp(const Work& work) {
    for (std::int64_t i = 0; i < work.layers; ++i)
      layers_.push_back(register_module(std::to_string(i), torch::nn::Linear(work.width, work.width)));
  }

  torch::Tensor loss(const Batch& batch) override {
    torch::Tensor x = batch.x;
    for (torch::nn::Linear& layer : layers_) x = layer(x).relu();
    return torch::mse_loss(x, batch.y);
  }

 private:
  std::vector<torch::nn::Linear> layers_;
};

class Block : public torch::nn::Module {
 public:
  static constexpr std::int64_t head_width = 64;

  explicit Block(std::int64_t width)
      : attention_norm_(register_module("attention_norm", norm(width))),
        qkv_(register_module("qkv", torch::nn::Linear(width, 3 * width))),
        merge_(register_module("merge", torch::nn::Linear(width, width))),
        mlp_norm_(register_module("mlp_norm", norm(width))),
        expand_(register_module("expand", torch::nn::Linear(width, 4 * width))),
        shrink_(register_module("shrink", torch::nn::Linear(4 * width, width))) {}

  torch::Tensor forward(torch::Tensor x) {
    const auto qkv = qkv_(attention_norm_(x)).unflatten(2, {3, -1, head_width}).permute({2, 0, 3, 1, 4}).unbind();
    const auto attended = torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0.0, /*is_causal=*/true);
    x = x + merge_(attended.transpose(1, 2).flatten(2));
    return x + shrink_(torch::gelu(expand_(mlp_norm_(x))));
  }

  static torch::nn::LayerNorm norm(std::int64_t width) {
    return torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}));
  }

 private:
  torch::nn::LayerNorm attention_norm_;
  torch::nn::Linear qkv_, merge_;
  torch::nn::LayerNorm mlp_norm_;
  torch::nn::Linear expand_, shrink_;
};

class Gpt : public Model {
 public:
  explicit Gpt(const Work& work)
      : tokens_(register_module("tokens", torch::nn::Embedding(work.classes, work.width))),
        positions_(register_module("positions", torch::nn::Embedding(work.length, work.width))),
        norm_(register_module("norm", Block::norm(work.width))) {
    for (std::int64_t i = 0; i < work.layers; ++i)
      blocks_.push_back(register_module(std::to_string(i), std::make_shared<Block>(work.width)));
  }

  torch::Tensor loss(const Batch& batch) override {
    torch::Tensor hidden = tokens_(batch.x) + positions_->weight;
    for (const auto& block : blocks_) hidden = block->forward(hidden);
    return torch::cross_entropy_loss(torch::linear(norm_(hidden), tokens_->weight).flatten(0, 1), batch.y.flatten());
  }

 private:
  torch::nn::Embedding tokens_, positions_;
  torch::nn::LayerNorm norm_;
  std::vector<std::shared_ptr<Block>> blocks_;
};

inline std::shared_ptr<Model> make_model(const Work& work, torch::Device device) {
  std::shared_ptr<Model> model;
  if (work.is_gpt()) {
    model = std::make_shared<Gpt>(work);
  } else {
    model = std::make_shared<Mlp>(work);
  }
  torch::manual_seed(0);
  for (const auto& named : model->named_parameters()) {
    const torch::Tensor weight = named.value().detach();
    if (weight.dim() > 1) weight.normal_(0, work.is_gpt() ? 0.02 : 0.06);
    if (named.key().ends_with("bias")) weight.zero_();
  }
  model->to(device);
  return model;
}

/// Four, which take turns.
inline std::vector<Batch> make_batches(const Work& work, torch::Device device) {
  torch::manual_seed(1);
  const auto draw = [&]() -> Batch {
    if (work.model == "mlp") return {torch::randn({work.batch, work.width}), torch::randn({work.batch, work.width})};
    const auto labels = [&](at::IntArrayRef shape) { return torch::randint(work.classes, shape, torch::kLong); };
    if (work.model == "resnet") return {torch::randn({work.batch, 3, work.length, work.length}), labels({work.batch})};
    return {labels({work.batch, work.length}), labels({work.batch, work.length})};
  };
  std::vector<Batch> batches(4);
  for (Batch& batch : batches) {
    const Batch drawn = draw();
    batch = {drawn.x.to(device), drawn.y.to(device)};
  }
  return batches;
}

}  // namespace bench::gpu
