// The loop of plain.cpp with one trainer, on any number of processes.
#include <torch/torch.h>
#include <lockstep/lockstep.hpp>

#include <iostream>
#include <vector>

int main(int argc, char** argv) {
  return lockstep::launch(argc, argv, [](lockstep::World& world) {
    torch::nn::Sequential net(torch::nn::Linear(8, 32), torch::nn::ReLU(), torch::nn::Linear(32, 8));
    torch::optim::AdamW optimizer(net->parameters(), 1e-3);
    const std::vector<torch::Tensor> batches = torch::randn({64, 16, 8}).unbind();

    lockstep::Trainer<torch::nn::Sequential> trainer(world, net, optimizer);
    const auto loss = [](torch::nn::Sequential& model, const torch::Tensor& batch) {
      return torch::mse_loss(model->forward(batch), batch);
    };
    std::cout << trainer.fit(batches, loss).loss.item<double>() << '\n';
  });
}
