// The C++ side of test_weights.py.
//
//   weights import LIST                 Each line of LIST is a quoted model, file and key, then 1 if strict, else 0.
//   weights export MODEL FILE [LIMIT]   LIMIT caps the size of files, as a full disk would.
//   weights train FOLDER                Trains the TorchScript module FOLDER/model.pt on FOLDER/data.pt.
#include <sys/resource.h>
#include <torch/script.h>
#include <torch/torch.h>

#include <csignal>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <lockstep/lockstep.hpp>
#include <string>
#include <vector>

#if LOCKSTEP_WITH_JSON
#include <nlohmann/json.hpp>
#endif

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
  if (name == "empty") return use(Net(nullptr));
  use(torch::jit::load(name));
}

void print(const char* label, const std::vector<std::string>& names) {
  std::cout << label;
  for (const std::string& name : names) std::cout << ' ' << name;
  std::cout << '\n';
}

/// Reports on each line of the list, and exports the model as it then is to LIST.0, LIST.1, ...
void import_each(const std::string& list) {
  std::ifstream lines(list);
  std::string name, path;
  ls::ImportOptions options;
  for (int i = 0; lines >> std::quoted(name) >> std::quoted(path) >> std::quoted(options.key) >> options.strict; ++i) {
    with_model(name == "without-json" ? "net" : name, [&]<class M>(const M& model) {
      try {
        const auto [missing, extra] = name == "without-json" ? ls::import_weights<M, void>(model, path, options)
                                                             : ls::import_weights(model, path, options);
        print("missing", missing);
        print("extra", extra);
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

void limit_file_size(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &limit);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> args(argv + 1, argv + argc);
  if (args.at(0) == "train") return ls::launch(argc, argv, [&](ls::World& world) { train(world, args.at(1)); });
  if (args.at(0) == "import") {
    import_each(args.at(1));
  } else {
    if (args.size() > 3) limit_file_size(std::stoul(args[3]));
    with_model(args.at(1), [&](const auto& model) { ls::export_weights(model, args.at(2)); });
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
