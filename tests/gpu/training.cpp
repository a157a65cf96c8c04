// What needs a GPU. `./dev gpu` runs these over NCCL on one rank, and over Gloo on two ranks that share a GPU.
#include <c10/cuda/CUDAFunctions.h>

#include "unit/support.hpp"

namespace {

at::Device gpu() {
  REQUIRE(world().device().is_cuda());
  return world().device();
}

Batch on(at::Device device, std::int64_t index) {
  const Batch batch = batch_of(rank(), index, torch::kFloat32, 3 + rank());
  return {batch.x.to(device), batch.y.to(device)};
}

constexpr auto summed_loss = [](nn::Sequential& net, const Batch& b) {
  const Tensor errors = net->forward(b.x).to(torch::kFloat32) - b.y;
  return ls::LossSum{errors.square().sum(), b.x.size(0), {{"error", errors.abs().sum(), b.x.size(0)}}};
};

/// The weights after six steps, of which the first `cpu_steps` run before the model moves to the GPU.
template <class... Policies>
Tensor trained(int cpu_steps, auto... settings) {
  nn::Sequential net = mlp(torch::kFloat32);
  torch::optim::AdamW optimizer(net->parameters(), torch::optim::AdamWOptions(0.01).eps(1e-3));
  ls::Trainer<nn::Sequential, ls::Accumulate<2>, Policies...> trainer(world(), net, optimizer, settings...);
  for (int step = 0; step < 6; ++step) {
    if (step == cpu_steps) trainer.unshard();
    if (step == cpu_steps) net->to(gpu());
    const at::Device device = step < cpu_steps ? torch::kCPU : gpu();
    trainer.step(ls::Window{on(device, 2 * step), on(device, 2 * step + 1)}, summed_loss);
  }
  trainer.synchronize();
  trainer.verify();
  trainer.unshard();
  return weights_of(net);
}

template <class... Policies>
void check_against_the_cpu(auto... settings) {
  const Tensor expected = trained<Policies...>(6, settings...);
  CHECK(distance(trained<Policies...>(0, settings...), expected) < 1e-4);
  CHECK(distance(trained<Policies...>(3, settings...), expected) < 1e-4);
}

}  // namespace

TEST_CASE("the GPU matches the CPU, from the start and after a move in mid-run") {
  check_against_the_cpu<>();
  check_against_the_cpu<ls::Sharded, ls::SyncEveryBatch, ls::ClipNorm, ls::GlobalSAM>(ls::ClipNorm{0.5});
  check_against_the_cpu<ls::DiLoCo<2>, ls::SAM, ls::Ema>(ls::Ema{0.9});
}

TEST_CASE("sharded weights on the GPU match the CPU, and under autocast whole weights") {
  using Brain = ls::Autocast<torch::kBFloat16>;
  const ls::FullySharded each_alone{.unit_bytes = 1, .min_bytes = 0};
  check_against_the_cpu<ls::FullySharded, ls::ClipNorm, ls::Ema>(each_alone, ls::ClipNorm{0.5}, ls::Ema{0.9});
  CHECK(distance(trained<ls::FullySharded, Brain>(0, each_alone), trained<Brain>(0)) < 1e-3);
}

TEST_CASE("both 16-bit types stay close to 32 bits") {
  using Half = ls::Autocast<torch::kFloat16>;
  const Tensor expected = trained<>(0);
  const double half = distance(trained<Half, ls::Compress<torch::kFloat16>>(0, Half{.initial_scale = 256}), expected);
  const double brain = distance(trained<ls::Autocast<torch::kBFloat16>, ls::Compress<torch::kBFloat16>>(0), expected);
  CHECK((half > 0 && half < 5e-3));
  CHECK((brain > 0 && brain < 3e-2));
}

TEST_CASE("the usual step never waits for the GPU") {
  nn::Sequential net = mlp(torch::kFloat32, /*batch_norm=*/true);
  net->to(gpu());
  torch::optim::AdamW optimizer(net->parameters(), 0.01);
  ls::Trainer<nn::Sequential, ls::ClipNorm, ls::Autocast<torch::kBFloat16>> trainer(world(), net, optimizer,
                                                                                    ls::ClipNorm{1});
  const Batch batch = on(gpu(), 0);
  for (int i = 0; i < 2; ++i) trainer.step(batch, summed_loss);  // These also compare the replicas.

  auto& warnings = c10::cuda::warning_state();
  // Gloo's threads copy through the host, and wait for that.
  if (world().backend() == "nccl") warnings.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
  const std::string error = error_of([&] { CHECK(trainer.step(batch, summed_loss).loss.is_cuda()); });
  if (world().backend() == "nccl") CHECK_ERROR(batch.x.sum().item<float>(), "synchronizing");
  warnings.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
  CHECK(error == "no error");
}

TEST_CASE("a checkpoint restores the GPU's generator and state") {
  const SharedFolder folder;
  nn::Sequential net = mlp(torch::kFloat32);
  net->push_back(nn::Dropout(0.5));
  net->to(gpu());
  torch::optim::AdamW optimizer(net->parameters(), 0.01);
  ls::Trainer<nn::Sequential, ls::Sharded> trainer(world(), net, optimizer);
  const auto step = [&] { return trainer.step(on(gpu(), trainer.steps()), summed_loss), weights_of(net); };
  step();
  trainer.save(folder.path);
  const Tensor expected = step();
  trainer.load(folder.path);
  CHECK(step().equal(expected));
}

TEST_CASE("buckets leave from autograd's own thread, and fused SGD takes them") {
  nn::Sequential net(nn::Linear(2048, 2048), nn::Linear(2048, 2048), nn::Linear(2048, 2048));
  net->to(gpu());
  torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  ls::Trainer<nn::Sequential> trainer(world(), net, optimizer);
  const auto loss = [](nn::Sequential& n, int r) { return n->forward(torch::full({2048}, 1.0 + r, gpu())).mean(); };
  for (int r = 0; r < world().size(); ++r) (loss(net, r) / world().size()).backward();
  std::vector<Tensor> expected;
  for (const Tensor& weight : net->parameters()) expected.push_back(weight - 0.1 * weight.grad());
  CHECK(traffic_of([&] { trainer.step(rank(), loss); }).collectives > 3);
  CHECK(distance(weights_of(net), flat(expected)) < 1e-6);
}

// Every element differs by rank and position, so with two ranks or more no collective can be left out or misplaced.
TEST_CASE("reduce-scatter and all-gather, with equal and unequal parts") {
  const ls::Group group = world().group();
  const int ranks = world().size();
  for (const int growth : {0, 3}) {
    std::vector<std::int64_t> bounds{0};
    for (int r = 0; r < ranks; ++r) bounds.push_back(bounds.back() + 8 + growth * r);
    const Tensor ramp = torch::arange(bounds.back(), at::dtype(torch::kFloat32).device(gpu())) + 1;
    const Tensor sum = ramp * (ranks * (ranks + 1) / 2);
    const auto own = [&](const Tensor& whole) { return whole.slice(0, bounds[rank()], bounds[rank() + 1]); };

    const Tensor scattered = ramp * (rank() + 1);
    group.reduce_scatter(scattered, bounds, "a test").wait();
    CHECK(own(scattered).equal(own(sum)));

    const Tensor gathered = torch::full_like(ramp, -1);
    own(gathered).copy_(own(ramp));
    group.all_gather(gathered, bounds, "a test").wait();
    CHECK(gathered.equal(ramp));
  }
}
