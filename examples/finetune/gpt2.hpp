// distilgpt2, with the parameter names and layouts of transformers' GPT2Model.
#pragma once

#include <torch/torch.h>

#include <cstdint>

namespace gpt2 {

namespace nn = torch::nn;

inline constexpr std::int64_t vocabulary = 50257, positions = 1024, width = 768, heads = 12, layers = 6;

/// GPT-2 stores the weight of a linear layer transposed.
struct ProjectionImpl : nn::Module {
  ProjectionImpl(std::int64_t in, std::int64_t out)
      : weight(register_parameter("weight", torch::zeros({in, out}))),
        bias(register_parameter("bias", torch::zeros(out))) {}

  torch::Tensor forward(const torch::Tensor& x) const { return x.matmul(weight) + bias; }

  torch::Tensor weight, bias;
};
TORCH_MODULE(Projection);

struct AttentionImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x, double dropout) {
    const auto qkv = c_attn(x).unflatten(-1, {3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto mixed = torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, dropout, /*is_causal=*/true);
    return c_proj(mixed.transpose(1, 2).flatten(2));
  }

  Projection c_attn = register_module("c_attn", Projection(width, 3 * width));
  Projection c_proj = register_module("c_proj", Projection(width, width));
};
TORCH_MODULE(Attention);

struct MlpImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return c_proj(torch::gelu(c_fc(x), "tanh")); }

  Projection c_fc = register_module("c_fc", Projection(width, 4 * width));
  Projection c_proj = register_module("c_proj", Projection(4 * width, width));
};
TORCH_MODULE(Mlp);

struct BlockImpl : nn::Module {
  torch::Tensor forward(torch::Tensor x, double dropout) {
    x = x + torch::dropout(attn(ln_1(x), dropout), dropout, true);
    return x + torch::dropout(mlp(ln_2(x)), dropout, true);
  }

  nn::LayerNorm ln_1 = register_module("ln_1", nn::LayerNorm(nn::LayerNormOptions({width})));
  Attention attn = register_module("attn", Attention());
  nn::LayerNorm ln_2 = register_module("ln_2", nn::LayerNorm(nn::LayerNormOptions({width})));
  Mlp mlp = register_module("mlp", Mlp());
};
TORCH_MODULE(Block);

struct ModelImpl : nn::Module {
  ModelImpl() {
    for (std::int64_t i = 0; i < layers; ++i) h->push_back(Block());
  }

  /// The logits of each next token. The output layer is the token embedding.
  torch::Tensor forward(const torch::Tensor& tokens, double dropout) {
    torch::Tensor x = torch::dropout(wte(tokens) + wpe->weight.narrow(0, 0, tokens.size(1)), dropout, true);
    for (const auto& block : *h) x = block->as<Block>()->forward(x, dropout);
    return torch::linear(ln_f(x), wte->weight);
  }

  nn::Embedding wte = register_module("wte", nn::Embedding(vocabulary, width));
  nn::Embedding wpe = register_module("wpe", nn::Embedding(positions, width));
  nn::ModuleList h = register_module("h", nn::ModuleList());
  nn::LayerNorm ln_f = register_module("ln_f", nn::LayerNorm(nn::LayerNormOptions({width})));
};
TORCH_MODULE(Model);

}  // namespace gpt2
