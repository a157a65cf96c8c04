// Fits y = w x. Rank r sees only y = 2 r + 1 at x = 1, so two ranks reach w = 2 only by sharing their gradients.
#include <cstdio>
#include <lockstep/lockstep.hpp>

void train(lockstep::World& world) {
  torch::nn::Linear model(torch::nn::LinearOptions(1, 1).bias(false));
  torch::optim::SGD optimizer(model->parameters(), 0.25);
  lockstep::Trainer<torch::nn::Linear> trainer(world, model, optimizer);

  const auto loss = [](torch::nn::Linear& net, const torch::Tensor& y) {
    return torch::mse_loss(net(torch::ones({1})), y);
  };
  const torch::Tensor y = torch::full({1}, 2.0F * static_cast<float>(world.rank()) + 1);
  while (trainer.steps() < 30) trainer.step(y, loss);
  std::printf("rank %d: w = %.3f\n", static_cast<int>(world.rank()), model->weight.item<double>());
}
