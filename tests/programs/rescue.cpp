// A call of fit() with dropout and BatchNorm, in which ranks can come to grief. Each rank prints its process, every
// step that it takes, and at the end a checksum of its state.
//
//   rescue POLICY FOLDER STEPS [WORD...]
//
// A word is one of the variants below, or a mishap "WHAT:PLACE:RANK:STEP", which happens once however often the job
// starts. WHAT is kill, stop or throw. PLACE is loss, before_update, after_step, evaluation, callback or fsync.
//
//   callback     steps a scheduler, draws random numbers and sums over the ranks
//   target       moves a joined module after the model, past autograd's count of writes
//   stream       trains on a generator with state of each rank's own
//   hoard        that state is large
//   series       keeps the last two checkpoints, and the best
//   background   saves in the background
//   elastic      has a global batch and draws no random numbers
//   slow         rank 0 takes 8 s over the pass in which another is lost
//   off          rescues nothing
#include <sys/syscall.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <lockstep/lockstep.hpp>
#include <lockstep/support/tensors.hpp>

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;

namespace {

constexpr std::int64_t save_every = 10;

std::string folder;
std::vector<std::string> words;
int own_rank = 0;
std::atomic<std::int64_t> step_number = 0;

bool has(const std::string& word) { return std::ranges::find(words, word) != words.end(); }
void print(const std::string& line) { std::cout << line + "\n" << std::flush; }

void pass_by(const std::string& place, std::int64_t step = step_number) {
  for (const std::string what : {"kill", "stop", "throw"}) {
    const std::string mishap = ls::detail::text({what, ":", place, ":", own_rank, ":", step});
    if (!has(mishap) || std::filesystem::exists(folder + "." + mishap)) continue;
    const std::ofstream happened(folder + "." + mishap);
    if (what == "throw") throw std::runtime_error("the " + place + " broke");
    std::raise(what == "kill" ? SIGKILL : SIGSTOP);
  }
}

struct Witness {
  static constexpr ls::Hooks hooks{.before_update = true, .after_step = true};
  static bool before_update(const ls::Step&) {
    pass_by("before_update");
    return true;
  }
  static void after_step(const ls::Step&) {
    print("step " + std::to_string(step_number));
    pass_by("after_step");
  }
};

struct Cursor {
  ls::Values save() const { return {{"drawn", drawn}, {"recent", recent}}; }
  void load(const ls::Values& values) {
    drawn = values.at("drawn").toInt();
    recent = values.at("recent").toTensor();
  }

  std::int64_t drawn = 0;
  Tensor recent = torch::zeros({has("hoard") ? 20000 : 3});
};

nn::Sequential make_net(at::Device device) {
  nn::Sequential net(nn::Linear(3, 6));
  if (!has("elastic")) net->extend(*nn::Sequential(nn::BatchNorm1d(6), nn::Dropout(0.2)));
  net->extend(*nn::Sequential(nn::Tanh(), nn::Linear(6, 1)));
  net->to(device);
  return net;
}

void print_state(ls::World& world, const std::vector<std::vector<Tensor>>& lists) {
  ls::detail::Hash state;
  for (const auto& tensors : lists) {
    for (const Tensor& tensor : tensors) state.word(ls::detail::checksum(tensor));
  }
  const std::string line = "state " + c10::Join(" ", world.gather(state.value()));
  const auto sum = nn::utils::parameters_to_vector(lists[0]).sum().item<double>();
  if (world.rank() == 0) print(line + "\nsum " + ls::detail::text({sum}));
}

template <class... Policies>
void train(ls::World& world, std::int64_t steps, auto... settings) {
  ls::seed(world, 1);
  const at::Device device = world.device();
  nn::Sequential net = make_net(device), target = make_net(device);
  torch::optim::AdamW optimizer(net->parameters(), 0.01);
  torch::optim::StepLR scheduler(optimizer, 3, 0.9);
  ls::Trainer<nn::Sequential, ls::Ema, ls::Schedule, ls::ReduceOnPlateau, Witness, Policies...> trainer(
      world, net, optimizer, ls::Ema{0.9}, ls::Schedule{ls::warmup(20)},
      ls::ReduceOnPlateau{.factor = 0.9, .patience = 0, .min_lr = 1e-3}, settings...);
  Cursor cursor;
  if (has("callback")) trainer.checkpoint_with("scheduler", scheduler);
  if (has("target")) trainer.checkpoint_with("target", target);
  if (has("stream")) trainer.checkpoint_with("cursor", cursor);
  for (const Tensor& weight : target->parameters()) weight.detach().zero_();

  const Tensor rows = torch::arange(600.0).view({200, 3}).mul(0.37).sin();
  const auto loss = [&](nn::Sequential& model, const std::array<Tensor, 1>& batch) {
    if (model->is_training()) step_number = trainer.steps() + 1;
    const Tensor x = batch[0].to(device);
    const Tensor errors = model->forward(x).flatten() - x.prod(1);
    pass_by(model->is_training() ? "loss" : "evaluation");
    if (has("slow") && own_rank == 0 && has("kill:loss:1:" + std::to_string(step_number))) ::sleep(8);
    return ls::LossSum{errors.square().sum(), x.size(0), {{"error", errors.abs().sum(), x.size(0)}}};
  };
  ls::Sampler order(world, 192, has("elastic") ? ls::SamplerOptions{.global_batch_size = 12} : ls::SamplerOptions{4});
  ls::Sampler in_order(world, 12, {.batch_size = 12, .shuffle = false});

  ls::FitOptions options{.checkpoint = folder, .save_every = save_every, .log = folder + ".jsonl", .progress = false};
  options.steps = steps;
  options.evaluate_every = 4;
  options.evaluate = [&] {
    // On a GPU the swap counts as a change of the weights.
    std::optional<ls::Ema::Guard> averages;
    if (device.is_cpu()) averages.emplace(trainer.template policy<ls::Ema>().state);
    const ls::StepResult result = trainer.evaluate(in_order.batches(rows.slice(0, 0, 12)), loss);
    trainer.template policy<ls::ReduceOnPlateau>().observe(result.loss.item<double>());
    return result;
  };
  options.save.background = has("background");
  options.keep_last = has("series") ? 2 : 0;
  options.keep_best = has("series");
  options.rescue = !has("off");
  if (has("callback") || has("target")) {
    options.on_step = [&](ls::FitStep&) {
      if (has("callback") && trainer.steps() < 30) scheduler.step();
      const Tensor noise = torch::rand({own_rank + 1});
      for (std::size_t i = 0; has("target") && i < target->parameters().size(); ++i)
        target->parameters()[i].data().lerp_(net->parameters()[i].data(), 0.1);
      pass_by("callback");
      if (has("callback")) world.sum(noise.sum());
    };
  }

  print("process " + std::to_string(::getpid()) + " of rank " + std::to_string(own_rank));
  const auto next_batch = [&] {
    cursor.recent = cursor.recent * 0.5 + torch::rand_like(cursor.recent);
    return std::array{rows.narrow(0, (++cursor.drawn * 7 + own_rank) % 190, 5) + cursor.recent.slice(0, 0, 3)};
  };
  has("stream") ? trainer.fit(next_batch, loss, options) : trainer.fit(order, rows.slice(0, 0, 192), loss, options);
  print_state(world, {net->parameters(),
                      net->buffers(),
                      target->parameters(),
                      trainer.template policy<ls::Ema>().state.averages,
                      {torch::rand({2}), cursor.recent}});
}

}  // namespace

extern "C" int fsync(int descriptor) {  // NOLINT(readability-inconsistent-declaration-parameter-name)
  // A background save may get here some steps after its own.
  pass_by("fsync", has("background") ? step_number / save_every * save_every : step_number.load());
  return static_cast<int>(::syscall(SYS_fsync, descriptor));
}

int main(int argc, char** argv) {
  return ls::launch(argc, argv, [&](ls::World& world) {
    if (argc < 4) throw std::invalid_argument("usage: rescue POLICY FOLDER STEPS [WORD...]");
    const std::string policy = argv[1];
    const std::int64_t steps = std::stoll(argv[3]);
    folder = argv[2];
    words.assign(argv + 4, argv + argc);
    own_rank = world.rank();
    if (policy == "plain") return train<>(world, steps);
    if (policy == "sam")
      return train<ls::SAM, ls::Accumulate<2>, ls::SkipNonFinite, ls::LocalBuffers>(world, steps,
                                                                                    ls::LocalBuffers{{"1"}});
    if (policy == "hybrid")
      return train<ls::HybridSharded, ls::ClipNorm>(world, steps, ls::HybridSharded{2}, ls::ClipNorm{1});
    if (policy == "local") return train<ls::PostLocalSGD<3, 15>>(world, steps);
    throw std::invalid_argument("unknown policy " + policy);
  });
}
