// The floor: a plain LibTorch loop with the fused AdamW kernel, and no communication.
#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <vector>

#include "models.hpp"

namespace bench {

class Floor {
 public:
  Floor(Model& model, const Data& data, int accumulate, const torch::optim::AdamWOptions& options)
      : model_(&model), data_(&data), accumulate_(accumulate), options_(options), weights_(model.parameters()) {
    for (const torch::Tensor& weight : weights_) {
      means_.push_back(torch::zeros_like(weight));
      squares_.push_back(torch::zeros_like(weight));
    }
    // All weights share one counter, which is the least that the kernel can be given.
    steps_.assign(weights_.size(), torch::zeros({}, weights_.front().device()));
  }

  void step() {
    for (int i = 0; i < accumulate_; ++i) {
      const torch::Tensor loss = model_->loss((*data_)[next_batch_++]);
      (accumulate_ == 1 ? loss : loss / accumulate_).backward();
    }

    const torch::NoGradGuard no_grad;
    for (torch::Tensor& weight : weights_) gradients_.push_back(std::move(weight.mutable_grad()));
    steps_.front().add_(1);
    const auto [beta1, beta2] = options_.betas();
    at::_fused_adamw_(weights_, gradients_, means_, squares_, {}, steps_, options_.lr(), beta1, beta2,
                      options_.weight_decay(), options_.eps(), /*amsgrad=*/false, /*maximize=*/false);
    gradients_.clear();
  }

 private:
  Model* model_;
  const Data* data_;
  int accumulate_;
  torch::optim::AdamWOptions options_;
  std::int64_t next_batch_ = 0;
  std::vector<torch::Tensor> weights_, gradients_, means_, squares_, steps_;
};

}  // namespace bench
