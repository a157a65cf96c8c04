// The C++ side of test_weights_*.py.
//
//   weights import LIST                 Each line of LIST is a quoted model, file and key, and then 1 or 0 for each of
//                                       strict, skip_mismatched, ema and renaming.
//   weights export MODEL FILE [LIMIT]   LIMIT caps the size of files, as a full disk would.
//   weights adapter FOLDER              Trains a LoRA adapter on FOLDER/base.pt, and exports it there for peft.
//   weights save FOLDER                 Saves a checkpoint of Net with an Ema, and of another Net as "twin".
//   weights train FOLDER                Trains the TorchScript module FOLDER/model.pt on FOLDER/data.pt.
#include <sys/resource.h>
#include <torch/script.h>
#include <torch/torch.h>

#include <csignal>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <locale>
#include <lockstep/lockstep.hpp>
#include <string>
#include <vector>

#include "failing_close.hpp"

namespace ls = lockstep;
namespace nn = torch::nn;

namespace {

/// The twin of the tests' Net: tied weights, running statistics, and a buffer that is a strided view.
struct NetImpl : nn::Module {
  NetImpl() {
    const nn::Embedding embed = register_module("embed", nn::Embedding(5, 4));
    register_module("body", nn::Sequential(nn::Linear(4, 3), nn::BatchNorm1d(3)));
    register_module("head", std::make_shared<nn::Module>())->register_parameter("weight", embed->weight);
    register_buffer("view", torch::arange(1e6).view({1000, 1000}).narrow(0, 1, 2).narrow(1, 2, 3).t());
  }
};
TORCH_MODULE(Net);

/// Calls `use` with the model that `name` stands for: a form of Net, or the path of a TorchScript module.
void with_model(const std::string& name, const auto& use) {
  torch::manual_seed(0);
  if (name == "net") return use(Net());
  if (name == "pointer") return use(Net().ptr());
  if (name == "expanded") {
    const auto module = std::make_shared<nn::Module>();
    module->register_buffer("positions", torch::arange(3.0).expand({2, 3}));
    return use(module);
  }
  if (name == "wide") return use(nn::Linear(12, 34));
  if (name == "empty") return use(Net(nullptr));
  use(torch::jit::load(name));
}

void print(const char* label, const std::vector<std::string>& names) {
  std::cout << label;
  for (const std::string& name : names) std::cout << ' ' << name;
  std::cout << '\n';
}

std::string from_trunk_to_body(std::string name) {
  if (name.ends_with("mask")) return "";
  if (const std::size_t at = name.find("trunk"); at != std::string::npos) name.replace(at, 5, "body");
  return name;
}

/// Reports on each line of the list, and exports the model as it then is to LIST.0, LIST.1, ...
void import_each(const std::string& list) {
  std::ifstream lines(list);
  std::string name, path;
  ls::ImportOptions options;
  for (int i = 0; lines >> std::quoted(name) >> std::quoted(path) >> std::quoted(options.key); ++i) {
    bool renames = false;
    lines >> options.strict >> options.skip_mismatched >> options.ema >> renames;
    options.rename = renames ? from_trunk_to_body : nullptr;
    with_model(name, [&](const auto& model) {
      try {
        const auto [missing, extra, mismatched] = ls::import_weights(model, path, options);
        print("missing", missing);
        print("extra", extra);
        if (options.skip_mismatched) print("mismatched", mismatched);
      } catch (const ls::Error& error) {
        std::cout << error.what() << '\n';
      }
      ls::export_weights(model, list + "." + std::to_string(i));
    });
    std::cout << "=====\n";
  }
}

/// The data is indexed by step, rank and batch. Each rank saves the module and exports its weights.
void train(ls::World& world, const std::string& folder) {
  std::ifstream file(folder + "/data.pt", std::ios::binary);
  const torch::Tensor data = torch::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {})).toTensor();
  torch::jit::Module model = torch::jit::load(folder + "/model.pt");
  model.train();

  torch::optim::SGD optimizer(ls::parameters(model), torch::optim::SGDOptions(0.1).momentum(0.9));
  ls::Trainer<torch::jit::Module, ls::Accumulate<2>> trainer(world, model, optimizer);
  trainer.fit(data.select(1, world.rank()).flatten(0, 1).unbind(),
              [](torch::jit::Module& m, const torch::Tensor& x) { return m.run_method("loss", x).toTensor(); });

  model.save(folder + "/trained." + std::to_string(world.rank()));
  ls::export_weights(model, folder + "/weights." + std::to_string(world.rank()));
}

/// The tied weight ends as -2 with an average of -1, and the twin's is 7.
void save_tied(ls::World& world, const std::string& folder) {
  Net net, twin;
  const torch::Tensor tied = net->named_parameters()["embed.weight"];
  tied.detach().zero_();
  twin->named_parameters()["embed.weight"].detach().fill_(7);
  torch::optim::SGD optimizer(ls::parameters(net), 1.0);
  ls::Trainer<Net, ls::Ema> trainer(world, net, optimizer, ls::Ema{.decay = 0.5});
  trainer.checkpoint_with("twin", twin);
  trainer.step(2.0, [&](Net&, double x) { return tied.sum() * x; });
  trainer.save(folder);
}

/// Linear(4, 3) under the name "layer", frozen, with an adapter of rank 2 and alpha 4. Prints its output for ones.
void train_adapter(const std::string& folder) {
  const auto model = std::make_shared<nn::Module>();
  nn::Linear layer = model->register_module("layer", nn::Linear(4, 3));
  ls::import_weights(model, folder + "/base.pt");
  for (torch::Tensor& parameter : model->parameters()) parameter.set_requires_grad(false);
  nn::Linear down = layer->register_module("lora_A", nn::Linear(nn::LinearOptions(4, 2).bias(false)));
  nn::Linear up = layer->register_module("lora_B", nn::Linear(nn::LinearOptions(2, 3).bias(false)));
  const auto forward = [&](const torch::Tensor& x) { return layer(x) + 2 * up(down(x)); };

  torch::optim::SGD optimizer(model->parameters(), 0.1);
  forward(torch::ones(4)).square().sum().backward();
  optimizer.step();
  layer->bias.set_requires_grad(true);
  const auto rename = [](const std::string& name) { return name == "layer.bias" ? "" : "base_model.model." + name; };
  ls::export_weights(model, folder + "/adapter_model.safetensors", {.trainable_only = true, .rename = rename});
  for (const torch::Tensor& output : forward(torch::ones(4)).unbind()) std::cout << output.item<double>() << '\n';
}

/// As under a locale such as en_US, but for small numbers too.
struct GroupedDigits : std::numpunct<char> {
  std::string do_grouping() const override { return "\1"; }
};

void limit_file_size(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &limit);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> args(argv + 1, argv + argc);
  if (args.at(0) == "train") return ls::launch(argc, argv, [&](ls::World& world) { train(world, args.at(1)); });
  if (args.at(0) == "save") return ls::launch(argc, argv, [&](ls::World& world) { save_tied(world, args.at(1)); });
  if (args.at(0) == "import") {
    import_each(args.at(1));
  } else if (args.at(0) == "adapter") {
    train_adapter(args.at(1));
  } else {
    std::locale::global(std::locale(std::locale::classic(), new GroupedDigits));
    if (args.size() > 3) limit_file_size(std::stoul(args[3]));
    with_model(args.at(1), [&](const auto& model) { ls::export_weights(model, args.at(2)); });
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
