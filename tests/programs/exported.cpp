// Runs an exported model for test_exported.py and test_exported_models.py, which compare the results with PyTorch's.
//
//   exported load FILE                      Loads the file, and prints why if it cannot.
//   exported train FOLDER RATE HEAD_RATE    Trains FOLDER/model.lockstep on FOLDER/batches.pt under Sharded, or the
//   policy
//     [POLICY]                              SyncEvery or FullySharded. It prints the losses and the ranks' memory.
//   exported call FOLDER                    Saves the first output and the gradients for each call in FOLDER/calls.pt,
//                                           and prints the process's status, which has its peak memory.
//   exported reload FILE                    Prints by how many kB the process's mappings grow in 30 further loads.
//   exported die FILE                       Loads the file, and is killed.
#include <lockstep/lockstep.hpp>

#include <csignal>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "../../examples/benchmarks/process_status.hpp"

namespace {

namespace ls = lockstep;
using ls::Tensors;
using torch::Tensor;

/// A file of torch.save that holds a list of lists of tensors.
std::vector<Tensors> read_lists(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const c10::IValue saved = torch::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));
  std::vector<Tensors> lists;
  for (const c10::IValue& list : saved.toListRef()) {
    lists.emplace_back();
    for (const c10::IValue& tensor : list.toListRef()) lists.back().push_back(tensor.toTensor());
  }
  return lists;
}

/// The ranks take the batches in turn. The last tensor of each holds the classes. The head is the last two parameters.
template <class Policy>
void train(ls::World& world, const std::string& folder, double rate, double head_rate) {
  const std::int64_t at_start = bench::status_bytes("VmRSS");
  const auto load = [&] { return ls::Exported(folder + "/model.lockstep"); };
  ls::Exported net = std::same_as<Policy, ls::FullySharded> ? ls::build_paged(load) : load();
  const Tensors weights = net->parameters();
  torch::optim::AdamW optimizer(Tensors(weights.begin(), weights.end() - 2), rate);
  ls::add_group(optimizer, Tensors(weights.end() - 2, weights.end()), torch::optim::AdamWOptions(head_rate));
  ls::Trainer<ls::Exported, Policy> trainer(world, net, optimizer);
  const auto loss = [](ls::Exported& model, const Tensors& batch) {
    const Tensor logits = model(Tensors(batch.begin(), batch.end() - 1)).flatten(0, -2);
    return ls::LossSum{torch::cross_entropy_loss(logits, batch.back().flatten(), {}, at::Reduction::Sum),
                       logits.size(0)};
  };
  const std::vector<Tensors> batches = read_lists(folder + "/batches.pt");
  torch::manual_seed(world.rank());
  for (std::size_t i = world.rank(); i < batches.size(); i += world.size()) {
    const auto value = trainer.step(batches[i], loss).loss.template item<double>();
    if (world.rank() == 0) std::cout << "loss " << std::setprecision(9) << value << '\n';
  }
  trainer.with_offered_weights([&] {
    if (world.rank() == 0) ls::export_weights(net, folder + "/trained.pt");
  });
  const std::int64_t peak = std::ranges::max(world.gather(bench::status_bytes("VmHWM")));
  if (world.rank() == 0) std::cout << "memory from " << at_start << " to " << peak << '\n';
}

void call(const std::string& folder) {
  ls::Exported net(folder + "/model.lockstep");
  Tensors results;
  for (const Tensors& inputs : read_lists(folder + "/calls.pt")) {
    results.push_back(net(inputs));
    for (const Tensor& gradient : torch::autograd::grad({results.back().square().sum()}, net->parameters()))
      results.push_back(gradient);
  }
  for (Tensor& result : results) result = result.detach();
  const std::vector<char> bytes = torch::pickle_save(c10::ivalue::Tuple::create({results.begin(), results.end()}));
  std::ofstream(folder + "/results.pt", std::ios::binary)
      .write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  std::cout << std::ifstream("/proc/self/status").rdbuf();
}

long mapped_kilobytes() {
  long pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * ::sysconf(_SC_PAGESIZE) / 1024;
}

void reload(const std::string& path) {
  const long before = mapped_kilobytes();
  for (int i = 0; i < 30; ++i) const ls::Exported loaded(path);
  std::cout << mapped_kilobytes() - before << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  return ls::launch(argc, argv, [&](ls::World& world) {
    const std::vector<std::string> words(argv, argv + argc);
    auto* const run = words.back() == "SyncEvery"      ? train<ls::SyncEvery>
                      : words.back() == "FullySharded" ? train<ls::FullySharded>
                                                       : train<ls::Sharded>;
    if (words.at(1) == "train") return run(world, words.at(2), std::stod(words.at(3)), std::stod(words.at(4)));
    if (words.at(1) == "call") return call(words.at(2));
    const ls::Exported loaded(words.at(2));
    if (words.at(1) == "reload") reload(words.at(2));
    if (words.at(1) == "die") std::raise(SIGKILL);
  });
}
