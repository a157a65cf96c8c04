// What the excerpts in the docs take for granted.
#pragma once

#include <iostream>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;

struct NetImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x);
};
TORCH_MODULE(Net);

struct Batch {
  torch::Tensor x, y;
};

extern ls::World world;
extern Net net;
extern torch::optim::AdamW optimizer;
extern std::vector<Batch> batches;
torch::Tensor loss(Net& net, const Batch& batch);
