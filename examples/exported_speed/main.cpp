// The C++ side of compare.py: prints the CPU seconds of a step of an exported model that returns its loss.
#include <ctime>
#include <fstream>
#include <iostream>
#include <iterator>
#include <lockstep/lockstep.hpp>
#include <string>
#include <vector>

namespace ls = lockstep;

namespace {

double time_steps(ls::World& world, const std::string& folder, int steps) {
  std::ifstream file(folder + "/batch.pt", std::ios::binary);
  const c10::IValue saved = torch::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));
  const std::vector<torch::Tensor> batch{saved.toListRef().at(0).toTensor(), saved.toListRef().at(1).toTensor()};

  ls::Exported net(folder + "/model.lockstep");
  torch::optim::AdamW optimizer(net->parameters(), 1e-4);
  ls::Trainer<ls::Exported> trainer(world, net, optimizer);
  const auto loss = [](ls::Exported& model, const std::vector<torch::Tensor>& inputs) { return model(inputs); };

  constexpr int warmup = 4;
  std::clock_t start = 0;
  for (int step = -warmup; step < steps; ++step) {
    if (step == 0) start = std::clock();
    trainer.step(batch, loss);
  }
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / steps;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: exported_speed FOLDER STEPS; compare.py runs it\n";
    return 2;
  }
  return ls::launch(argc, argv, [&](ls::World& world) { std::cout << time_steps(world, argv[1], std::stoi(argv[2])); });
}
