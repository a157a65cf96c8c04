// The loop of trainer.cpp in plain LibTorch, on one process.
#include <torch/torch.h>

#include <iostream>
#include <vector>

int main() {
  torch::nn::Sequential net(torch::nn::Linear(8, 32), torch::nn::ReLU(), torch::nn::Linear(32, 8));
  torch::optim::AdamW optimizer(net->parameters(), 1e-3);
  const std::vector<torch::Tensor> batches = torch::randn({64, 16, 8}).unbind();

  for (const torch::Tensor& batch : batches) {
    optimizer.zero_grad();
    const torch::Tensor loss = torch::mse_loss(net->forward(batch), batch);
    loss.backward();
    optimizer.step();
    std::cout << loss.item<double>() << '\n';
  }
}
