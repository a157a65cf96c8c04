// Fine-tunes the published distilgpt2 on two ranks, in a folder that prepare.py has filled.
#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <lockstep/lockstep.hpp>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace ls = lockstep;

namespace {

struct Settings {
  std::filesystem::path folder;
  std::int64_t steps = 20;
  std::optional<double> dropout;
};

bool parse(const char* word, auto& number) {
  std::istringstream in(word);
  return in >> number && in.eof();
}

torch::Tensor read_tensor(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path.string() + "; run prepare.py first");
  return torch::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {})).toTensor();
}

void finetune(ls::World& world, const Settings& settings) {
  const torch::Tensor rows = read_tensor(settings.folder / "tokens.pt").to(world.device());
  ls::Exported model(settings.folder / "distilgpt2.lockstep", world.device());

  // The rate of dropout is part of the compiled code. For this model, eval mode does nothing but turn it off.
  const auto exported_dropout = read_tensor(settings.folder / "dropout.pt").item<double>();
  const double dropout = settings.dropout.value_or(exported_dropout);
  if (dropout != 0 && dropout != exported_dropout)
    throw std::runtime_error("for this rate of dropout, run prepare.py with --dropout " + std::to_string(dropout));
  model->train(dropout != 0);

  torch::optim::AdamW optimizer(model->parameters(), 5e-5);
  ls::Trainer<ls::Exported, ls::Sharded, ls::Accumulate<2>> trainer(world, model, optimizer);
  const auto loss = [](ls::Exported& net, const std::array<torch::Tensor, 1>& batch) {
    const torch::Tensor logits = net(batch[0].slice(1, 0, -1).contiguous()).flatten(0, 1);
    const torch::Tensor targets = batch[0].slice(1, 1).flatten();
    return ls::LossSum{torch::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum), targets.numel()};
  };

  // prepare.py has shuffled the rows, and reference.py takes them in the same order.
  ls::Sampler sampler(world, rows.size(0), {.batch_size = 2, .seed = 0, .shuffle = false});
  torch::manual_seed(world.rank());
  for (std::int64_t step = 0; step < settings.steps;) {
    for (auto&& window : trainer.windows(sampler.batches(rows))) {
      const double value = trainer.step(window, loss).loss.item<double>();
      ++step;
      if (world.rank() == 0) std::cout << "step " << step << " loss " << std::to_string(value) << '\n' << std::flush;
      if (step == settings.steps) break;
    }
  }
  if (world.rank() == 0) ls::export_weights(model, settings.folder / "tuned/pytorch_model.bin");
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  if (argc < 2 || argc > 4 || argv[1][0] == '-' || (argc > 2 && !parse(argv[2], settings.steps)) ||
      (argc > 3 && !parse(argv[3], settings.dropout.emplace()))) {
    std::cerr << "usage: finetune FOLDER [STEPS = 20] [DROPOUT = prepare.py's, 0.1]\n";
    return 2;
  }
  settings.folder = argv[1];
  return ls::launch(argc, argv, [&](ls::World& world) { finetune(world, settings); }, 2);
}
