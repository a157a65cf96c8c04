// The benchmark's models and data in LibTorch. models.py is the same in PyTorch, random numbers included.
#pragma once

#include <torch/torch.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "../fashion_mnist/model.hpp"
#include "../gpt/model.hpp"

namespace bench {

struct Batch {
  torch::Tensor x, y;
};

/// One type for all models, so that each trainer is compiled once.
class Model : public torch::nn::Module {
 public:
  virtual torch::Tensor loss(const Batch& batch) = 0;
  virtual Batch random_batch(std::int64_t size) const = 0;
};

class Mlp : public Model {
 public:
  /// Residual connections keep the gradient alive through thousands of layers.
  Mlp(std::int64_t layers, std::int64_t width, bool residual) : width_(width), residual_(residual) {
    for (std::int64_t i = 0; i < layers; ++i) {
      layers_.push_back(register_module(std::to_string(i), torch::nn::Linear(width, width)));
    }
  }

  torch::Tensor loss(const Batch& batch) override {
    torch::Tensor x = batch.x;
    for (torch::nn::Linear& layer : layers_) {
      const auto change = layer(x).relu();
      x = residual_ ? x.add(change, 1.0 / static_cast<double>(layers_.size())) : change;
    }
    return torch::mse_loss(x, batch.y);
  }

  Batch random_batch(std::int64_t size) const override {
    return {torch::randn({size, width_}), torch::randn({size, width_})};
  }

 private:
  std::int64_t width_;
  bool residual_;
  std::vector<torch::nn::Linear> layers_;
};

class Gpt : public Model {
 public:
  explicit Gpt(const gpt::Shape& shape) : context_(shape.context), gpt_(register_module("gpt", gpt::Gpt(shape))) {}

  torch::Tensor loss(const Batch& batch) override {
    return torch::cross_entropy_loss(gpt_(batch.x).flatten(0, 1), batch.y.flatten());
  }

  Batch random_batch(std::int64_t size) const override {
    const auto draw = [&] { return torch::randint(gpt::vocabulary, {size, context_}, torch::kLong); };
    return {draw(), draw()};
  }

 private:
  std::int64_t context_;
  gpt::Gpt gpt_;
};

class Cnn : public Model {
 public:
  Cnn() : cnn_(register_module("cnn", fashion::Cnn())) {}

  torch::Tensor loss(const Batch& batch) override { return torch::cross_entropy_loss(cnn_(batch.x), batch.y); }

  Batch random_batch(std::int64_t size) const override {
    return {torch::rand({size, 1, fashion::side, fashion::side}),
            torch::randint(fashion::classes, {size}, torch::kLong)};
  }

 private:
  fashion::Cnn cnn_;
};

inline std::shared_ptr<Model> make_model(const std::string& kind, std::int64_t layers, std::int64_t width) {
  std::shared_ptr<Model> model;
  if (kind == "cnn") {
    model = std::make_shared<Cnn>();
  } else if (kind == "gpt") {
    model = std::make_shared<Gpt>(gpt::Shape{.layers = layers, .width = width});
  } else {
    model = std::make_shared<Mlp>(layers, width, kind == "chain");
  }

  torch::manual_seed(0);
  for (const auto& named : model->named_parameters()) {
    const torch::Tensor weight = named.value().detach();
    if (weight.dim() > 1) {
      const double bound = std::sqrt(3.0 / static_cast<double>(weight[0].numel()));
      weight.uniform_(-bound, bound);
    } else if (named.key().ends_with("bias")) {
      weight.zero_();
    }
  }
  return model;
}

/// A few batches, reused. The first steps' are common to all ranks, so that the floor can be checked too.
class Data {
 public:
  Data(const Model& model, std::int64_t size, int accumulate, int rank, torch::Device device) {
    const auto draw = [&](int seed, int count) {
      torch::manual_seed(seed);
      std::vector<Batch> batches;
      for (int i = 0; i < count; ++i) {
        const Batch batch = model.random_batch(size);
        batches.push_back({batch.x.to(device), batch.y.to(device)});
      }
      return batches;
    };
    common_ = draw(1, common_steps * accumulate);
    own_ = draw(2 + rank, pool);
  }

  const Batch& operator[](std::int64_t index) const {
    return index < std::ssize(common_) ? common_[index] : own_[index % pool];
  }

 private:
  static constexpr int pool = 16;
  static constexpr int common_steps = 2;

  std::vector<Batch> common_, own_;
};

}  // namespace bench
