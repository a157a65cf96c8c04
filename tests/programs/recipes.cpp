// What test_recipes.py needs a process of its own for: losses that disagree, and Muon's steps for PyTorch to judge.
#include <torch/script.h>

#include <lockstep/lockstep.hpp>
#include <string>
#include <vector>

namespace ls = lockstep;
using torch::Tensor;
using torch::nn::Linear;

namespace {

/// Rank 1 communicates otherwise than the rest.
Tensor odd_loss(ls::World& world, const std::string& fault, const Tensor& y) {
  if (world.rank() != 1) return world.all_gather(y).rows.sum();
  if (fault == "none") return y.sum();
  if (fault == "other") return world.all_reduce(y).sum();
  if (fault == "more") return world.all_gather(world.all_gather(y).rows).rows.sum();
  return world.all_gather(y.view({-1, 1})).rows.sum();
}

void disagree(ls::World& world, const std::string& fault, bool evaluating) {
  Linear net(2, 2);
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  ls::Trainer<Linear, ls::CrossRankLoss> trainer(world, net, optimizer);
  const std::vector<Tensor> batches(world.rank() == 2 ? 0 : 1, torch::ones({3, 2}));
  const auto loss = [&](Linear& n, const Tensor& x) { return odd_loss(world, fault, n(x)); };
  if (evaluating) {
    trainer.evaluate(batches, loss);
  } else {
    trainer.fit(batches, loss);
  }
}

/// The module in the file holds matrices, and for each the gradients of the steps as one more dimension.
void step_muon(ls::World& world, const std::string& path, const std::string& variant) {
  const torch::jit::Module matrices = torch::jit::load(path);
  ls::MuonOptions options;
  if (variant != "default") {
    options.lr(0.02).weight_decay(0.5).momentum(0.8).nesterov(variant == "spectral_unclamped").adjust_lr_fn(variant);
    options.ns_coefficients({2.0, -1.5, 0.5}).ns_steps(7).eps(1e-3);
  }
  ls::Muon muon(ls::parameters(matrices), options);
  ls::Trainer<torch::jit::Module, ls::Sharded> trainer(world, matrices, muon);
  for (std::int64_t step = 0; step < 5; ++step) {
    trainer.step(step, [](torch::jit::Module& module, std::int64_t index) {
      Tensor total = torch::zeros({});
      for (const auto& [name, matrix] : module.named_parameters())
        total = total + (matrix * module.attr(name + "_gradients").toTensor()[index]).sum();
      return total;
    });
  }
  if (world.rank() == 0) matrices.save(path + ".stepped");
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  return ls::launch(argc, argv, [&](ls::World& world) {
    if (arguments.at(0) == "muon") return step_muon(world, arguments.at(1), arguments.at(2));
    disagree(world, arguments.at(1), arguments.at(0) == "evaluate");
  });
}
