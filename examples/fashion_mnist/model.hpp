// A classifier of 28 x 28 grey images, with two convolutions.
#pragma once

#include <torch/torch.h>

#include <cstdint>

namespace fashion {

inline constexpr std::int64_t side = 28;
inline constexpr std::int64_t classes = 10;

class CnnImpl : public torch::nn::Module {
 public:
  CnnImpl() : layers_(register_module("layers", torch::nn::Sequential())) {
    add_stage(1, 16);
    add_stage(16, 32);
    layers_->push_back(torch::nn::Flatten());
    layers_->push_back(torch::nn::Linear(32 * (side / 4) * (side / 4), 128));
    layers_->push_back(torch::nn::ReLU());
    layers_->push_back(torch::nn::Linear(128, classes));
  }

  /// From [batch, 1, side, side] in 0 to 1, to [batch, classes] logits.
  torch::Tensor forward(const torch::Tensor& images) { return layers_->forward(images); }

 private:
  // Pooling first leaves a quarter of the pixels to normalise, and channels-last has the faster CPU kernels.
  void add_stage(std::int64_t inputs, std::int64_t outputs) {
    torch::nn::Conv2d convolution(torch::nn::Conv2dOptions(inputs, outputs, 3).padding(1).bias(false));
    convolution->weight.set_data(convolution->weight.detach().clone(torch::MemoryFormat::ChannelsLast));
    layers_->push_back(convolution);
    layers_->push_back(torch::nn::MaxPool2d(2));
    layers_->push_back(torch::nn::BatchNorm2d(outputs));
    layers_->push_back(torch::nn::ReLU());
  }

  torch::nn::Sequential layers_;
};
TORCH_MODULE(Cnn);

}  // namespace fashion
