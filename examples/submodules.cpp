// The loss calls a submodule directly, and one model twice. Under a wrapper's forward, the first would skip the
// reduction and the second would confuse it. Here the trainer arms the reduction, so the ranks stay identical.
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
namespace nn = torch::nn;

struct AutoencoderImpl : nn::Module {
  nn::Linear encode = register_module("encode", nn::Linear(8, 3));
  nn::Linear decode = register_module("decode", nn::Linear(3, 8));
  torch::Tensor forward(const torch::Tensor& x) { return decode(encode(x).tanh()); }
};
TORCH_MODULE(Autoencoder);

int main(int argc, char** argv) {
  const auto body = [](ls::World& world) {
    torch::manual_seed(world.rank());
    Autoencoder net;
    torch::optim::AdamW optimizer(net->parameters(), 1e-2);
    ls::Trainer<Autoencoder> trainer(world, net, optimizer);

    const auto loss = [](Autoencoder& model, const torch::Tensor& x) {
      const torch::Tensor sparsity = model->encode(x).abs().mean();
      return torch::mse_loss(model(model(x)), x) + 0.1 * sparsity;
    };
    const auto before = world.traffic().collectives;
    trainer.fit(torch::randn({50, 16, 8}).unbind(), loss);
    const auto collectives = world.traffic().collectives - before;

    const auto weights = world.gather(nn::utils::parameters_to_vector(net->parameters()));
    if (world.rank() > 0) return;
    std::printf("%ld collectives: one to agree on the length, and one for each of %ld steps\n", collectives,
                trainer.steps());
    std::printf("largest difference between ranks: %g\n",
                (torch::stack(weights) - weights[0]).abs().max().item<double>());
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
