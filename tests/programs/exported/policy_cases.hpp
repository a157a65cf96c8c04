// An exported model under each policy and recipe, against its twin under the same.
#pragma once

#include <lockstep/capture/forward_start.hpp>

#include "twin.hpp"

namespace exported_tests {

using Loss = std::function<Tensor(ls::Exported&, const Batch&)>;

/// Where a policy rounds to 16 bits, a last bit's difference from the twin can tip that rounding.
inline constexpr double after_16_bits = 1e-3;

inline torch::optim::SGD sgd_for(const Tensors& weights) {
  return torch::optim::SGD(weights, torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.1));
}

/// The mean losses of a pass of training and of one of evaluation, over batches of several shapes.
Tensors fit_and_evaluate(auto& trainer, const Loss& loss) {
  const std::vector<Batch> batches{batch_of(0), batch_of(1, 6, 2), batch_of(2), batch_of(3), batch_of(4, 1)};
  const Tensor trained = trainer.fit(batches, loss).loss;
  trainer.synchronize();
  trainer.verify();
  const Tensor evaluated = trainer.evaluate(batches, loss).loss;
  trainer.unshard();
  return {trained, evaluated};
}

template <class... Policies>
void check_policies(double tolerance, const auto&... settings) {
  const auto job = [&](ls::Exported& net, Forward forward) {
    torch::optim::SGD optimizer = sgd_for(net->parameters());
    ls::Trainer<ls::Exported, Policies...> trainer(world(), net, optimizer, settings...);
    INFO(trainer.describe());
    return fit_and_evaluate(trainer, [&](ls::Exported& model, const Batch& b) { return forward.loss(model, b); });
  };
  check_against_eager(job, tolerance);
}

TEST_CASE("exported: policies that share each gradient train it as they train the eager model") {
  check_policies<ls::Sharded, ls::Accumulate<2>, ls::SyncEveryBatch, ls::GlobalSAM, ls::ClipNorm, ls::Ema,
                 ls::Schedule>(1e-5, ls::ClipNorm{0.5}, ls::Ema{0.9}, ls::Schedule{ls::warmup(1, ls::cosine(4))});
  check_policies<ls::SAM, ls::SkipNonFinite, ls::PowerSGD, ls::LocalBuffers>(1e-5, ls::PowerSGD{.warmup = 1},
                                                                             ls::LocalBuffers{.names = {"body.1"}});
}

TEST_CASE("exported: with sharded weights it trains as the eager model does") {
  check_policies<ls::FullySharded, ls::Accumulate<2>>(1e-5, ls::FullySharded{.unit_bytes = 256, .min_bytes = 0});
}

TEST_CASE("exported: sharded weights change nothing of what its kernels compute" * doctest::test_suite("any kernels")) {
  const auto train = []<class Policy>(Policy policy) {
    ls::Exported net = load();
    torch::optim::SGD optimizer = sgd_for(net->parameters());
    ls::Trainer<ls::Exported, Policy> trainer(world(), net, optimizer, policy);
    torch::manual_seed(rank());
    fit_and_evaluate(trainer, [](ls::Exported& model, const Batch& b) { return Forward{true}.loss(model, b); });
    return flat(state_of(net));
  };
  CHECK(distance(train(ls::FullySharded{.unit_bytes = 1, .min_bytes = 0}), train(ls::Sharded{})) < 1e-5);
}

TEST_CASE("exported: gradients that a hook changes, or that have other sources, are not handed over early") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    const auto parameters = net->named_parameters();
    parameters["body.1.bias"].register_hook([](const Tensor& gradient) { return gradient.tanh(); });
    torch::optim::SGD optimizer = sgd_for(net->parameters());
    ls::Trainer<ls::Exported, ls::FullySharded> trainer(world(), net, optimizer, ls::FullySharded{1, 0});
    const Loss penalized = [&](ls::Exported& model, const Batch& b) {
      return parameters["body.0.weight"].square().sum() + forward.loss(model, b);
    };
    const Loss twice = [&](ls::Exported& model, const Batch& b) {
      const Tensor first = forward.loss(model, b);
      return first * forward.loss(model, batch_of(9));
    };
    Tensors losses;
    for (const Loss& loss : {penalized, twice, penalized}) losses.push_back(trainer.step(batch_of(0), loss).loss);
    trainer.unshard();
    return losses;
  });
}

TEST_CASE("exported: local policies train it as they train the eager model") {
  using Wire = ls::Compress<torch::kBFloat16>;
  check_policies<ls::LocalSGD<2>, Wire>(after_16_bits, Wire{.rounds = true});
  check_policies<ls::PostLocalSGD<2, 1>>(1e-5);
  check_policies<ls::HierarchicalSGD>(1e-5, ls::HierarchicalSGD{.levels = {{2, world().size()}}, .warmup = 1});
  check_policies<ls::DiLoCo<2>>(1e-5);
  check_policies<ls::StreamingDiLoCo<4>>(1e-5);
}

TEST_CASE("exported: Muon beside SGD, in shards, with a loss that gathers the ranks' outputs") {
  const auto job = [](ls::Exported& net, Forward forward) {
    Tensors matrices, others;
    for (const Tensor& weight : net->parameters()) (weight.dim() == 2 ? matrices : others).push_back(weight);
    ls::Muon muon(matrices, ls::MuonOptions(0.02));
    torch::optim::SGD sgd = sgd_for(others);
    ls::Trainer<ls::Exported, ls::HybridSharded, ls::CrossRankLoss> trainer(
        world(), net, ls::optimizers(muon, sgd), ls::HybridSharded{.group_size = world().size()});
    return fit_and_evaluate(trainer, [&](ls::Exported& model, const Batch& batch) {
      const Tensor queries = forward(model, batch)[0].mean(1);
      return queries.mm(world().all_gather(queries).rows.t()).logsumexp(1).mean();
    });
  };
  check_against_eager(job, after_16_bits);
}

TEST_CASE("exported: recomputed, it has the gradient and the buffers that the eager model has without") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    Tensors seen;
    for (const Batch& b : {batch_of(0), batch_of(1, 6, 2), batch_of(2)}) {
      seen.push_back(forward.compiled ? ls::recompute(net, b.tokens, b.features) : forward(net, b)[0]);
      seen.back().square().mean().backward();
    }
    return seen;
  });
}

TEST_CASE("exported: recompute keeps copies of its buffers, and of no activation" *
          doctest::test_suite("any kernels")) {
  ls::Exported net = load();
  const Batch batch = batch_of(0);
  ls::detail::ForwardStart start;
  ls::detail::OperatorWatch::run(start, [&] { net->outputs(batch.tokens, batch.features)[2].add_(1); });
  CHECK(start.buffers_written() == net->buffers().size());
}

TEST_CASE("exported: gradients flow through a frozen model into a C++ one") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    nn::Linear before(3, 3);
    net->eval();
    torch::optim::SGD optimizer(before->parameters(), 0.1);
    ls::Trainer<ls::Wrapped<nn::Linear, ls::Frozen<ls::Exported>>> trainer(world(), {before, net}, optimizer);
    trainer.step(batch_of(0), [&](nn::Linear& first, ls::Exported& second, const Batch& batch) {
      return forward.loss(second, {batch.tokens, first(batch.features)});
    });
    return before->parameters();
  });
}

TEST_CASE("exported: under autocast it keeps its precision, and takes 16-bit inputs") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    torch::optim::SGD optimizer(net->parameters(), 0.1);
    ls::Trainer<ls::Exported, ls::Autocast<torch::kBFloat16>> trainer(world(), net, optimizer);
    const auto loss = [&](ls::Exported& model, const Batch& batch) {
      const Tensor narrow = batch.features.to(torch::kBFloat16);
      if (forward.compiled) return forward.loss(model, {batch.tokens, narrow});
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      return forward.loss(model, {batch.tokens, narrow.to(torch::kFloat)});
    };
    return Tensors{trainer.step(batch_of(0), loss).loss};
  });
}

TEST_CASE("exported: a resumed run is bit-identical, dropout included" * doctest::test_suite("any kernels")) {
  const auto run = [](std::int64_t steps, const std::filesystem::path& checkpoint) {
    ls::Exported net = load();
    torch::optim::AdamW optimizer(net->parameters(), 1e-2);
    ls::Trainer<ls::Exported, ls::Sharded> trainer(world(), net, optimizer);
    torch::manual_seed(rank());
    trainer.resume(checkpoint);
    const auto loss = [](ls::Exported& model, const Batch& batch) { return Forward{true}.loss(model, batch); };
    while (trainer.steps() < steps) trainer.step(batch_of(trainer.steps()), loss);
    trainer.save(checkpoint);
    return state_of(net);
  };
  const SharedFolder folder;
  const Tensors unbroken = run(4, folder.path / "unbroken");
  run(2, folder.path / "broken");
  const Tensors resumed = run(4, folder.path / "broken");
  for (std::size_t i = 0; i < unbroken.size(); ++i) CHECK(torch::equal(unbroken[i], resumed[i]));
}

// The file is that of a linear layer from 3 to 2 in bf16, whose weights are all 1.
TEST_CASE("exported: master weights add up steps that bf16 would lose" * doctest::test_suite("bf16 layer")) {
  ls::Exported net = load();
  torch::optim::SGD optimizer(net->parameters(), 1.0 / 1024);
  ls::Trainer<ls::Exported, ls::MasterWeights, ls::Sharded> trainer(world(), net, optimizer);
  const Tensor x = torch::full({1, 3}, 1 - rank(), torch::kBFloat16);
  for (int i = 0; i < 32; ++i) trainer.step(x, [](ls::Exported& model, const Tensor& in) { return model(in).sum(); });
  // On two ranks, each step's gradient is 1/2 for a weight and 1 for a bias.
  CHECK(net->named_parameters()["weight"].eq(1 - 16.0 / 1024).all().item<bool>());
  CHECK(net->named_parameters()["bias"].eq(1 - 32.0 / 1024).all().item<bool>());
}

}  // namespace exported_tests
