// ls::recompute gives the bits of the plain forward, and keeps none of its activations.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/jit.h>

#include <thread>

#include "cudnn_stand_in.hpp"

namespace recomputing {

using Function = std::function<Tensor(const Tensor&)>;

/// Through `recompute`, or plainly.
inline Tensor call(bool on, const Function& function, const Tensor& x) {
  return on ? ls::recompute(function, x) : function(x);
}

/// It reads a buffer that it also changes, as spectral normalisation does.
struct DriftImpl : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor before = level.clone();
    level.mul_(0.5).add_(x.detach().sum());
    return (x * before).sin();
  }
  Tensor level = register_buffer("level", torch::ones({}));
};
TORCH_MODULE(Drift);

inline nn::Sequential block(bool synchronized) {
  nn::Sequential layers(nn::Linear(4, 4));
  if (synchronized) {
    layers->push_back(ls::SyncBatchNorm(world(), 4));
  } else {
    layers->push_back(nn::BatchNorm1d(4));
  }
  layers->push_back(nn::ReLU(nn::ReLUOptions(true)));
  layers->push_back(nn::Dropout(0.3));
  layers->push_back(Drift());
  return layers;
}

/// The weights, the buffers and the next random number after some steps. One block runs twice, the first time on an
/// input that needs no gradient; the second is nested, and captures a tensor that is used outside too.
template <class... Policies>
Tensor trained(bool on, bool synchronized = false) {
  torch::manual_seed(1);
  nn::Sequential net = block(synchronized), teacher = block(false);
  ls::seed(world(), 2);
  torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  ls::Trainer<ls::Wrapped<nn::Sequential, ls::Frozen<nn::Sequential>>, ls::Accumulate<2>, Policies...> trainer(
      world(), {net, teacher}, optimizer);
  std::vector<Batch> batches;
  for (int i = 0; i < 4 - rank() % 2; ++i) batches.push_back(batch_of(rank(), i, torch::kFloat32, 3 + rank()));
  trainer.fit(batches, [on](nn::Sequential& n, nn::Sequential& t, const Batch& b) {
    const Function once = [&n](const Tensor& x) { return n->forward(x); };
    const Tensor first = on ? ls::recompute(n, b.x) : n->forward(b.x), gate = first.sigmoid();
    const Function nested = [=](const Tensor& x) { return x + gate * call(on, once, x * x) + gate.square() * x; };
    const Tensor second = call(on, nested, first);
    const Tensor judged = on ? ls::recompute(t, second) : t->forward(second);
    return (judged * first + gate).to(torch::kFloat32).square().mean();
  });
  return flat({weights_of(net), flat(net->buffers()), flat(teacher->buffers()), torch::rand({})});
}

}  // namespace recomputing

TEST_CASE("recompute changes no bit of the weights, the buffers or the generator") {
  using recomputing::trained;
  CHECK(trained<>(true).equal(trained<>(false)));
  using Bf16 = ls::Autocast<torch::kBFloat16>;
  CHECK(trained<Bf16, ls::SAM, ls::Sharded>(true).equal(trained<Bf16, ls::SAM, ls::Sharded>(false)));
  CHECK(trained<ls::CrossRankLoss>(true, true).equal(trained<ls::CrossRankLoss>(false, true)));
}

TEST_CASE("recompute keeps no activation, and runs again only in backward") {
  nn::Linear linear(4, 4);
  int runs = 0, arrivals = 0;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  const auto function = [&](const Tensor& x) {
    ++runs;
    const Tensor hidden = linear(x).tanh();
    activations.push_back(hidden.storage().getWeakStorageImpl());
    return linear(hidden);
  };
  linear->weight.register_hook([&](const Tensor&) { ++arrivals; });
  const Tensor x = torch::ones({2, 4});
  const Tensor y = ls::recompute(function, ls::recompute(function, x)).sum();
  CHECK((runs == 2 && activations[0].expired() && activations[1].expired()));
  y.backward({}, /*retain_graph=*/true);
  CHECK((runs == 4 && arrivals == 1 && activations[3].expired()));
  const Tensor once = linear->weight.grad().clone();
  y.backward();
  CHECK(linear->weight.grad().equal(2 * once));

  const torch::NoGradGuard no_grad;
  CHECK_FALSE(ls::recompute(function, x).requires_grad());
  CHECK(runs == 7);
}

TEST_CASE("recompute takes several inputs and outputs, and differentiates twice") {
  const Tensor w = torch::randn({3}).requires_grad_(), unused = torch::ones({3}).requires_grad_();
  const Tensor x = torch::randn({2, 3}).requires_grad_();
  const auto function = [&](const std::vector<Tensor>& parts, double power, const Tensor& passed) {
    const Tensor a = parts[0] * parts[1];
    a.select(0, 1).add_(w);
    return std::tuple(a, std::vector{(a * w).pow(power), a.argmax(), a * unused}, passed, 7);
  };
  const auto slopes = [&](const auto& result, bool twice) {
    const auto& [a, more, passed, number] = result;
    CHECK((passed.is_same(x) && number == 7 && !more[1].requires_grad()));
    std::vector<Tensor> found =
        torch::autograd::grad({(a * more[0]).sum()}, {x, w, unused}, {}, twice, twice, /*allow_unused=*/true);
    CHECK_FALSE(found[2].defined());
    found.pop_back();
    return flat(twice ? torch::autograd::grad({found[1].square().sum()}, {x, w}) : found);
  };
  CHECK(slopes(ls::recompute(function, std::vector{x, x}, 3.0, x), false).equal(slopes(function({x, x}, 3, x), false)));
  CHECK(slopes(ls::recompute(function, std::vector{x, x}, 3.0, x), true)
            .allclose(slopes(function({x, x}, 3, x), true), 1e-4, 1e-4));
}

TEST_CASE("recompute leaves alone a cache that its first run made") {
  const Tensor w = torch::ones({2, 2}).requires_grad_();
  Tensor mask;
  ls::recompute([&] {
    if (!mask.defined()) mask = torch::ones({2, 2}).triu_();
    return (w * mask).sum();
  }).backward();
  CHECK(w.grad().equal(torch::ones({2, 2}).triu()));
}

TEST_CASE("recompute refuses a second run that differs only in what has no gradient") {
  const Tensor x = torch::arange(9.0).view({3, 3}).requires_grad_(), masks = torch::stack({x.gt(1), x.lt(7)});
  const auto refuses = [](const std::function<Tensor()>& function, const std::function<void()>& change) {
    const Tensor result = ls::recompute(function);
    change();
    CHECK_ERROR(result.sum().backward(), "gave other values");
  };
  Tensor mask = x.gt(4);
  refuses([&] { return x * mask; }, [&] { mask = masks[0]; });
  refuses([&] { return x.masked_fill(mask, -INFINITY); }, [&] { mask = masks[1]; });
  double limit = 2;
  refuses([&] { return x * x.gt(limit); }, [&] { limit = 5; });
  Tensor order = torch::tensor({0, 1, 2});
  refuses([&] { return x.index_select(0, order); }, [&] { order = order.flip(0); });

  Tensor table = torch::arange(3.0);
  const Tensor scaled = ls::recompute([&] { return x * table.slice(0, 0, 3); });
  table = torch::arange(6.0);
  scaled.sum().backward();
  CHECK(x.grad().equal(torch::arange(3.0).expand({3, 3})));
}

TEST_CASE("recompute keeps no hold on memory that a function only borrows") {
  const Tensor w = torch::ones({}).requires_grad_();
  std::array<float, 2> scratch{};
  std::size_t run = 0;
  const Tensor y = ls::recompute([&] {
    CHECK(scratch[0] == (run == 0 ? 0 : 3));
    return w * torch::from_blob(&scratch.at(run++), {}).fill_(3).clone();
  });
  y.backward();
  CHECK(w.grad().item<float>() == 3);
}

TEST_CASE("recompute watches what a function does with gradients off") {
  const Tensor w = torch::full({2}, 4.0).requires_grad_(), bias = torch::tensor({1.0, 0.0});
  const Tensor routed = ls::recompute([&] {
    Tensor choice;
    {
      const torch::NoGradGuard no_grad;
      choice = bias.argmax(0, true);
    }
    return w.gather(0, choice).sum();
  });
  bias.neg_();
  CHECK_ERROR(routed.backward(), "was changed in place");

  ls::recompute([&] {
    {
      const torch::NoGradGuard no_grad;
      w.div_(w.max().sqrt());
    }
    return w.square().sum();
  }).backward();
  CHECK(w.equal(torch::full({2}, 2.0)));
  CHECK(w.grad().equal(2 * w));
}

TEST_CASE("recompute puts back the whole of a buffer of which a function writes one slice") {
  const auto gradient_and_queue = [](bool on) {
    const Tensor w = torch::ones({3}).requires_grad_(), queue = torch::arange(3.0);
    Tensor sum = torch::zeros({});
    for (int slot = 0; slot < 2; ++slot) {
      const auto enqueue = [=](const Tensor& x) {
        Tensor score = (x * queue.clone()).sum();
        queue[slot].fill_(7);
        return score;
      };
      sum = sum + recomputing::call(on, enqueue, w);
    }
    sum.backward();
    return flat({w.grad(), queue});
  };
  CHECK(gradient_and_queue(true).equal(gradient_and_queue(false)));
}

TEST_CASE("recompute watches borrowed and sparse tensors") {
  const Tensor w = torch::ones({2}).requires_grad_();
  std::array<float, 2> memory{1, 2};
  const Tensor borrowed = torch::from_blob(memory.data(), {2});
  const auto weigh = [&](const Tensor& x) { return (x.clone().to_dense() * w).sum(); };
  for (const Tensor& input : {borrowed, borrowed.to_sparse()}) {
    const Tensor sum = ls::recompute(weigh, input);
    input.mul_(2);
    CHECK_ERROR(sum.backward(), "was changed in place");
  }

  ls::recompute([&](const Tensor& x) { return weigh(x.mul_(2).to_sparse().mul_(3)); }, borrowed).backward();
  CHECK(memory == std::array<float, 2>{4, 8});
  CHECK(w.grad().equal(3 * borrowed));
}

TEST_CASE("recompute refuses what it could not repeat") {
  const Tensor w = torch::ones({2}).requires_grad_();
  CHECK_ERROR(ls::recompute([](const Tensor& x) { return x.relu_().exp(); }, w * 2), "was changed in place");
  const Tensor input = torch::ones({2});
  const Tensor product = ls::recompute([&](const Tensor& x) { return (x * w).sum(); }, input);
  input.add_(1);
  CHECK_ERROR(product.backward(), "was changed in place");

  const Tensor shifted = ls::recompute([&] { return (w + input).exp().sum(); });
  input.add_(1);
  CHECK_ERROR(shifted.backward(), "was changed in place");
  const Tensor place = torch::tensor({0});
  const Tensor chosen = ls::recompute([&] { return w.index({place}).sum(); });
  place.fill_(1);
  CHECK_ERROR(chosen.backward(), "was changed in place");
  double power = 2;
  const Tensor raised = ls::recompute([&] { return w.pow(power).sum(); });
  power = 3;
  CHECK_ERROR(raised.backward(), "with other numbers");

  Tensor hidden = w * 2;
  hidden = ls::recompute([&] { return hidden.exp(); });
  CHECK_ERROR(hidden.sum().backward(), "used other tensors");
  hidden.reset();

  bool started = false;
  const auto starts_once = [&] {
    if (!std::exchange(started, true)) input.fill_(3);
    return (w * input).sum();
  };
  CHECK_ERROR(ls::recompute(starts_once).backward(), "changed other buffers");

  const Tensor sum = ls::recompute([&] { return w.exp().sum(); });
  sum.backward();
  CHECK_ERROR(sum.backward(), "pass retain_graph");
}

TEST_CASE("recompute runs a module again in the mode that it had") {
  const auto gradient = [](bool training, const auto& call) {
    torch::manual_seed(1);
    nn::Sequential net(nn::Linear(4, 4), nn::BatchNorm1d(4), nn::Dropout(0.5), nn::Tanh());
    const Tensor x = torch::randn({8, 4});
    net->train(training);
    const Tensor y = call(net, x);
    net->train(!training);
    y.square().sum().backward();
    CHECK(net[2]->is_training() == !training);
    return flat({net->parameters()[0].grad(), flat(net->buffers())});
  };
  const auto plainly = [](const nn::Sequential& net, const Tensor& x) { return net.ptr()->forward(x); };
  for (const bool training : {false, true}) {
    const Tensor expected = gradient(training, plainly);
    CHECK(gradient(training, [](auto& net, auto& x) { return ls::recompute(net, x); }).equal(expected));
    CHECK(gradient(training, [](auto& net, auto& x) { return ls::recompute(net.get(), x); }).equal(expected));
    CHECK(gradient(training, [&](auto& net, auto& x) { return ls::recompute(plainly, net, x); }).equal(expected));
    const auto hidden = [](auto& net, auto& x) { return ls::recompute([&] { return net->forward(x); }); };
    CHECK_ERROR(gradient(training, hidden), "as the function or as an input");
  }
}

TEST_CASE("recompute rewinds the generators that it draws from, and no other") {
  const Tensor w = torch::ones({16}).requires_grad_();
  const at::Generator own = at::detail::createCPUGenerator(1);
  std::vector<float> drawn;
  const auto draw_in_a_thread = [&] { std::thread([&] { drawn.push_back(torch::rand({}).item<float>()); }).join(); };
  const Tensor y = ls::recompute([&] { return draw_in_a_thread(), w * torch::rand({16}, own); });
  y.sum().backward();
  CHECK(w.grad().equal(y));
  CHECK(drawn.at(0) != drawn.at(1));

  const auto shares_the_generator = [&] {
    const Tensor first = torch::rand({16});
    if (drawn.size() == 2) draw_in_a_thread();
    return w * first * torch::rand({16});
  };
  CHECK_ERROR(ls::recompute(shares_the_generator).sum().backward(), "drew other random numbers");
}

TEST_CASE("recompute keeps the activations of a call with cuDNN's RNN dropout") {
  const StandInForCudnn cudnn;
  for (const double rate : {0.0, 0.5}) {
    const Tensor w = torch::ones({}).requires_grad_();
    int runs = 0;
    const Tensor y = ls::recompute([&] { return ++runs, w * StandInForCudnn::rnn(torch::ones({}), rate); });
    y.backward();
    CHECK((w.grad().equal(y) && runs == (rate == 0 ? 2 : 1)));
  }
}

TEST_CASE("recompute takes TorchScript, whose operators change as it is optimized, and returns a struct") {
  struct Result {
    Tensor y;
    std::optional<Tensor> absent;
  };
  const auto script = torch::jit::compile("def f(x):\n  return (x * 2).tanh() + (x * 2).tanh()\n");
  for (int i = 0; i < 3; ++i) {
    const Tensor x = torch::zeros({2}).requires_grad_();
    ls::recompute([&] { return Result{script->run_method("f", x).toTensor(), {}}; }).y.sum().backward();
    CHECK(x.grad().equal(torch::full({2}, 4.0)));
  }
}

TEST_CASE("a rank with nothing to differentiate still repeats its exchanges") {
  Probe<ls::CrossRankLoss> probe;
  probe.trainer.step(rank() + 1.0, [](Pair& pair, double x) {
    const Tensor own = torch::full({}, x, torch::kFloat64);
    const Tensor weight = rank() == 0 ? pair->w : pair->w.detach();
    return ls::recompute([weight](const Tensor& v) { return weight * world().all_reduce(v); }, own);
  });
  CHECK(probe.applied() == near((world().size() + 1) / 2.0));
}
