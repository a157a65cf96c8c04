// Times how long a save stops training, blocking and in the background: save_stall FOLDER LAYERS. Each layer is a
// Linear(1024, 1024) under AdamW, and adds 12.6 MB to the checkpoint. Build it optimised.
#include <chrono>
#include <iostream>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
namespace nn = torch::nn;

int main(int argc, char** argv) {
  return ls::launch(argc, argv, [&](ls::World& world) {
    if (argc != 3) throw std::invalid_argument("usage: save_stall FOLDER LAYERS");
    nn::Sequential net;
    for (int i = std::stoi(argv[2]); i > 0; --i) net->push_back(nn::Linear(1024, 1024));
    torch::optim::AdamW optimizer(net->parameters());
    ls::Trainer<nn::Sequential> trainer(world, net, optimizer);
    const auto loss = [](nn::Sequential& model, const torch::Tensor& x) { return model->forward(x).sum(); };

    for (const bool background : {false, true}) {
      std::string line = background ? "background:" : "blocking:  ";
      for (int save = 0; save < 7; ++save) {
        trainer.step(torch::randn({4, 1024}), loss);
        world.barrier();
        const auto start = std::chrono::steady_clock::now();
        trainer.save(argv[1], {}, {.background = background});
        line += " " + std::to_string((std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(1));
        trainer.wait_for_save();
      }
      if (world.rank() == 0) std::cout << line << " ms\n";
    }
  });
}
