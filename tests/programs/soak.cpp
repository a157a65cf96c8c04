// A run that saves all the time and resumes when started again. It ends by printing a checksum of every rank's state.
//
//   soak POLICY FOLDER STEPS [MODE]   MODE is one of:
//     background   saves in the background, and never waits
//     exit         the same, and ends with std::exit()
//     joined       has a frozen bias that it leaves out, and a second module in its checkpoint
//     load         only loads, STEPS times
#include <iostream>
#include <lockstep/lockstep.hpp>
#include <lockstep/support/tensors.hpp>

#include "failing_close.hpp"

namespace ls = lockstep;
namespace nn = torch::nn;

namespace {

std::string mode;

template <class Optimizer, class... Policies>
void train(ls::World& world, const std::string& folder, std::int64_t steps, auto... settings) {
  torch::manual_seed(world.rank());
  nn::Sequential net(nn::Linear(3, 6), nn::BatchNorm1d(6), nn::Dropout(0.2), nn::Tanh(), nn::Linear(6, 1));
  if (mode == "joined") net->parameters()[1].set_requires_grad(false).fill_(0.25);
  Optimizer optimizer(net->parameters(), 0.01);
  ls::Trainer<nn::Sequential, ls::Accumulate<2>, ls::Ema, Policies...> trainer(world, net, optimizer, ls::Ema{0.9},
                                                                               settings...);
  const auto loss = [](nn::Sequential& model, const torch::Tensor& x) {
    const torch::Tensor errors = model->forward(x).to(torch::kFloat32).flatten() - x.prod(1);
    return ls::LossSum{errors.square().sum(), x.size(0), {{"error", errors.abs().sum(), x.size(0)}}};
  };

  const auto counter = std::make_shared<nn::Module>();
  const torch::Tensor count = counter->register_buffer("count", torch::zeros({}));
  if (mode == "joined") trainer.checkpoint_with("counter", counter);
  const ls::SaveOptions options{.background = mode == "background" || mode == "exit", .omit_frozen = mode == "joined"};

  if (mode == "load") {
    for (std::int64_t i = 0; i < steps; ++i) {
      const std::int64_t saved = trainer.load(folder).at("steps").toInt();
      if (saved != trainer.steps()) throw std::runtime_error("the extra is another save's");
      ls::import_weights(net, folder);
      std::cout << "loaded step " + std::to_string(saved) + "\n";
    }
    return;
  }
  const auto extra = trainer.resume(folder);
  if (mode == "joined" && count.item<std::int64_t>() != trainer.steps()) throw std::runtime_error("the count is lost");
  if (extra && extra->at("steps").toInt() != trainer.steps()) throw std::runtime_error("the extra is another save's");
  std::cout << "process " + std::to_string(::getpid()) + " starts at step " + std::to_string(trainer.steps()) + "\n"
            << std::flush;
  while (trainer.steps() < steps) {
    trainer.step(ls::Window{torch::randn({4 + world.rank(), 3}), torch::randn({3, 3})}, loss);
    count.add_(1);
    if (trainer.steps() == 1) trainer.prepare_save(options);
    if (trainer.steps() % 2 == 0) trainer.save(folder, {{"steps", trainer.steps()}}, options);
  }
  if (mode == "exit") {
    world.barrier();
    std::exit(0);
  }

  trainer.unshard();
  ls::detail::Hash state;
  for (const auto& tensors : {net->parameters(), net->buffers(), trainer.template policy<ls::Ema>().state.averages}) {
    for (const torch::Tensor& tensor : tensors) state.word(ls::detail::checksum(tensor));
  }
  std::string line = "state";
  for (const std::uint64_t theirs : world.gather(state.value())) line += " " + ls::detail::hex(theirs);
  const auto sum = nn::utils::parameters_to_vector(net->parameters()).sum().item<double>();
  // The batch norm cancels the first bias. Its gradient is rounding error, which the optimizer scales up to whole
  // steps, so only the other weights are alike on every processor.
  const double portable_sum = sum - net->parameters()[1].sum().item<double>();
  if (world.rank() == 0)
    std::cout << line + "\nsum " + std::to_string(sum) + "\nportable sum " + std::to_string(portable_sum) + "\n";
}

}  // namespace

int main(int argc, char** argv) {
  return ls::launch(argc, argv, [&](ls::World& world) {
    using torch::optim::AdamW, torch::optim::RMSprop;
    if (argc != 4 && argc != 5) throw std::invalid_argument("usage: soak POLICY FOLDER STEPS [MODE]");
    if (argc == 5) mode = argv[4];
    const std::string policy = argv[1], folder = argv[2];
    const std::int64_t steps = std::stoll(argv[3]);
    if (policy == "sync") return train<AdamW, ls::GlobalSAM, ls::Compress<torch::kBFloat16>>(world, folder, steps);
    if (policy == "sharded") {
      return train<AdamW, ls::Sharded, ls::ClipNorm, ls::Schedule>(world, folder, steps, ls::ClipNorm{1},
                                                                   ls::Schedule{ls::cosine(500)});
    }
    if (policy == "each") return train<RMSprop, ls::Sharded, ls::SyncEveryBatch>(world, folder, steps);
    if (policy == "local") return train<AdamW, ls::LocalSGD<3>, ls::SAM>(world, folder, steps);
    if (policy == "post-local") {
      using Half = ls::Autocast<torch::kFloat16>;
      return train<AdamW, ls::PostLocalSGD<3, 9>, Half, ls::SkipNonFinite>(world, folder, steps,
                                                                           Half{.growth_interval = 5});
    }
    if (policy == "diloco") return train<AdamW, ls::DiLoCo<5>>(world, folder, steps);
    if (policy == "power")
      return train<AdamW, ls::PowerSGD, ls::LocalBuffers>(world, folder, steps, ls::PowerSGD{.warmup = 0},
                                                          ls::LocalBuffers{.names = {"1"}});
    if (policy == "pieces")
      return train<AdamW, ls::FullySharded>(world, folder, steps, ls::FullySharded{.unit_bytes = 64, .min_bytes = 0});
    if (policy == "hybrid") return train<AdamW, ls::HybridSharded>(world, folder, steps, ls::HybridSharded{2});
    throw std::invalid_argument("unknown policy " + policy);
  });
}
