// A small GPT whose tokens are bytes.
#pragma once

#include <lockstep/lockstep.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace gpt {

inline constexpr std::int64_t vocabulary = 256;
inline constexpr std::int64_t head_width = 32;

struct Shape {
  std::int64_t layers = 3;
  std::int64_t width = 96;  // a multiple of head_width
  std::int64_t context = 64;
};

class BlockImpl : public torch::nn::Module {
 public:
  explicit BlockImpl(std::int64_t width)
      : attention_norm_(register_module("attention_norm", norm(width))),
        qkv_(register_module("qkv", linear(width, 3 * width))),
        merge_(register_module("merge", linear(width, width))),
        mlp_norm_(register_module("mlp_norm", norm(width))),
        expand_(register_module("expand", linear(width, 4 * width))),
        shrink_(register_module("shrink", linear(4 * width, width))) {}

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
  static torch::nn::Linear linear(std::int64_t inputs, std::int64_t outputs) {
    return torch::nn::Linear(torch::nn::LinearOptions(inputs, outputs).bias(false));
  }

  torch::nn::LayerNorm attention_norm_;
  torch::nn::Linear qkv_, merge_;
  torch::nn::LayerNorm mlp_norm_;
  torch::nn::Linear expand_, shrink_;
};
TORCH_MODULE(Block);

class GptImpl : public torch::nn::Module {
 public:
  explicit GptImpl(const Shape& shape)
      : bytes_(register_module("bytes", torch::nn::Embedding(vocabulary, shape.width))),
        positions_(register_module("positions", torch::nn::Embedding(shape.context, shape.width))),
        blocks_(register_module("blocks", torch::nn::Sequential())),
        norm_(register_module("norm", BlockImpl::norm(shape.width))) {
    for (std::int64_t i = 0; i < shape.layers; ++i) blocks_->push_back(Block(shape.width));
    for (const torch::Tensor& weight : parameters()) {
      if (weight.dim() > 1) torch::nn::init::normal_(weight, 0.0, 0.02);
    }
  }

  /// From [batch, length] bytes to [batch, length, vocabulary] logits of the next byte.
  torch::Tensor forward(const torch::Tensor& input) {
    torch::Tensor hidden = bytes_(input) + positions_->weight.slice(0, 0, input.size(1));
    for (std::size_t i = 0; i < blocks_->size(); ++i) {
      Block block = blocks_->ptr<BlockImpl>(i);
      hidden = recompute_ ? lockstep::recompute(block, hidden) : block(hidden);
    }
    return torch::linear(norm_(hidden), bytes_->weight);
  }

  /// From now on the blocks keep no activations, and run again in backward.
  void recompute_blocks() { recompute_ = true; }

  /// The blocks' matrices, which suit Muon. The embeddings and the norms do not.
  std::vector<torch::Tensor> hidden_matrices() const {
    std::vector<torch::Tensor> matrices = blocks_->parameters();
    std::erase_if(matrices, [](const torch::Tensor& weight) { return weight.dim() != 2; });
    return matrices;
  }

  torch::Device device() const { return bytes_->weight.device(); }

  /// Continues a prompt that is not empty by `length` bytes.
  std::string sample(std::string prompt, std::int64_t length, double temperature) {
    const torch::NoGradGuard no_grad;
    const std::int64_t context = positions_->weight.size(0);
    for (std::int64_t i = 0; i < length; ++i) {
      const auto all = torch::from_blob(prompt.data(), {1, std::ssize(prompt)}, torch::kByte);
      const auto logits = forward(all.slice(1, -context).to(device(), torch::kLong))[0][-1];
      prompt += static_cast<char>((logits / temperature).softmax(0).multinomial(1).item<std::int64_t>());
    }
    return prompt;
  }

 private:
  torch::nn::Embedding bytes_, positions_;
  torch::nn::Sequential blocks_;
  torch::nn::LayerNorm norm_;
  bool recompute_ = false;
};
TORCH_MODULE(Gpt);

}  // namespace gpt
