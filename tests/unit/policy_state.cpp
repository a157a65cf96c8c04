// The state of policies and optimizers, when the user changes settings, swaps weights or resizes a tensor.
#include "late_backend.hpp"

namespace policy_state {

/// Remembers what `gradients()` gives after the update.
struct LateLook {
  static constexpr ls::Hooks hooks{.after_step = true};
  Tensor seen;
  std::string error;
  void after_step(const ls::Step& step) {
    error = error_of([&] { seen = step.gradients().at(0).tensor.clone(); });
  }
};

struct Configures {
  static constexpr ls::Hooks hooks{.configure = true};
  ls::StepSettings wanted;
  void configure(ls::StepSettings& settings) const { settings = wanted; }
};

/// A table of 4 x 6 takes a step, gets these sizes in place, and takes another. Returns that step's error.
template <class... Policies>
std::string error_after_resizing(at::IntArrayRef sizes, bool keeps_moments, auto... settings) {
  late::World on;
  nn::Embedding table(4, 6);
  torch::optim::Adam optimizer(table->parameters(), 0.1);
  ls::Trainer<nn::Embedding, Policies...> trainer(on.world, table, optimizer, settings...);
  const auto loss = [](nn::Embedding& t, double x) { return t->weight.square().sum() * x; };
  trainer.step(1.0, loss);
  table->weight.set_data(torch::ones(sizes));
  if (!keeps_moments) optimizer.state().clear();
  return error_of([&] {
    trainer.step(1.0, loss);
    CHECK(distance(table->weight, torch::full(sizes, 0.9)) < 1e-6);
  });
}

}  // namespace policy_state

TEST_CASE("assigning new settings keeps a policy's state") {
  Probe<ls::DiLoCo<2>> outer(world(), ls::DiLoCo<2>{.lr = 1, .momentum = 0.5});
  outer.trainer.fit(std::vector(3, 1.0), linear_loss);
  outer.trainer.policy<ls::DiLoCo<2>>() = {.lr = 0.5, .momentum = 0.5};
  outer.trainer.step(1.0, linear_loss);
  CHECK(outer.applied() == near(3 + 0.5 * (2 + 0.5 * 3)));

  Probe<ls::Ema> averaged(world(), ls::Ema{.decay = 0.5});
  averaged.trainer.step(4.0, linear_loss);
  averaged.trainer.policy<ls::Ema>() = {.decay = 0.75};
  averaged.trainer.step(4.0, linear_loss);
  const auto guard = averaged.trainer.policy<ls::Ema>().swap_in();
  CHECK(averaged.applied() == near(0.75 * 2 + 0.25 * 8));

  using Half = ls::Autocast<torch::kFloat16>;
  Probe<Half> scaled(world(), Half{.initial_scale = 4, .growth_interval = 2});
  scaled.trainer.fit(std::vector(3, 1.0), linear_loss);
  scaled.trainer.policy<Half>() = {.growth_interval = 3};
  scaled.trainer.fit(std::vector(2, 1.0), linear_loss);
  CHECK(scaled.trainer.policy<Half>().scale() == 16);

  ls::World alone = ls::World::single();
  Probe<ls::SkipNonFinite> skipping(alone);
  skipping.trainer.step(1.0 * NAN, linear_loss);
  skipping.trainer.policy<ls::SkipNonFinite>() = {.max_in_a_row = 1};
  CHECK_ERROR(skipping.trainer.step(1.0 * NAN, linear_loss), "2 steps in a row");
}

TEST_CASE("a policy that is copied from one trainer to another shares no state with it") {
  Probe<ls::Ema> first(world(), ls::Ema{.decay = 0.5});
  first.trainer.step(4.0, linear_loss);
  Probe<ls::Ema> second(world(), first.trainer.policy<ls::Ema>());
  second.trainer.step(16.0, linear_loss);
  const auto one = first.trainer.policy<ls::Ema>().swap_in();
  const auto other = second.trainer.policy<ls::Ema>().swap_in();
  CHECK(first.applied() == near(2));
  CHECK(second.applied() == near(8));
}

TEST_CASE("swap_in works beside an expanded frozen parameter, and however it ends the model is as it was found") {
  nn::Sequential net = mlp(torch::kFloat64, /*batch_norm=*/true);
  const Tensor bias = net->parameters().back();
  bias.requires_grad_(false).set_data(torch::full({1}, 0.3, torch::kFloat64).expand({2}));
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  const ls::Ema settings{.decay = 0.5, .buffers = true, .buffer_names = {"num_batches_tracked"}};
  ls::Trainer<nn::Sequential, ls::Ema> trainer(world(), net, optimizer, settings);
  ls::Ema& ema = trainer.policy<ls::Ema>();
  const auto everything = [&] { return torch::cat({weights_of(net), flat(net->buffers())}); };
  const Tensor start = everything();
  trainer.step(batch_of(rank(), 0), mlp_loss);
  const Tensor trained = everything();

  const std::vector<std::function<void()>> meanwhile{
      [] {},
      [] { throw std::runtime_error("the evaluation broke"); },
      [&] { net->forward(batch_of(rank(), 1).x); },
      [&] { net->parameters()[0].detach().zero_(); },
      [&] { CHECK_ERROR(static_cast<void>(ema.swap_in()), "already swapped in"); },
      [&] { ema = settings; }};
  for (const auto& action : meanwhile) {
    for (const bool inference : {false, true}) {
      INFO("action ", &action - meanwhile.data());
      const c10::InferenceMode mode(inference);
      const std::string error = error_of([&] {
        const auto guard = ema.swap_in();
        CHECK(distance(everything(), (start + trained) / 2) < 1e-12);
        action();
      });
      CHECK(error == (&action == &meanwhile[1] ? "the evaluation broke" : "no error"));
      CHECK(everything().equal(trained));
      CHECK(bias.stride(0) == 0);
    }
  }
  CHECK_FALSE(trainer.step(batch_of(rank(), 1), mlp_loss).skipped);
}

TEST_CASE("Ema keeps the infinities of a mask, after a load too") {
  const SharedFolder folder;
  const Tensor values = torch::tensor({-HUGE_VAL, 0.3, HUGE_VAL});
  for (const double average : {1.0, 2.75}) {
    Pair pair;
    const Tensor mask = pair->register_parameter("mask", values.clone(), false);
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::Trainer<Pair, ls::Ema> trainer(world(), pair, optimizer, ls::Ema{.decay = 0.75});
    trainer.resume(folder.path);
    trainer.step(-4.0, linear_loss);
    trainer.save(folder.path);
    const auto guard = trainer.policy<ls::Ema>().swap_in();
    CHECK(mask.equal(values));
    CHECK(pair->w.item<double>() == near(average));
  }
}

TEST_CASE("the average of a resized buffer starts again") {
  Pair pair;
  const Tensor mean = pair->register_buffer("running_mean", torch::zeros({3}));
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  ls::Trainer<Pair, ls::Ema> trainer(world(), pair, optimizer, ls::Ema{.decay = 0.75, .buffers = true});
  const auto loss = [&](Pair& model, double x) { return mean.add_(4), linear_loss(model, x); };
  trainer.step(1.0, loss);
  mean.set_data(torch::ones({2}));
  trainer.step(1.0, loss);
  trainer.step(1.0, loss);
  const auto guard = trainer.policy<ls::Ema>().swap_in();
  CHECK(mean.equal(torch::full({2}, 0.75 * (0.75 * 1 + 0.25 * 5) + 0.25 * 9)));
}

TEST_CASE("Ema averages the statistics of batch norms and the buffers that it is given, and no others") {
  const auto averaged = [](const ls::Ema& settings) {
    Pair pair;
    const auto layer = pair->register_module("layer", std::make_shared<nn::Module>());
    for (const char* name : {"running_var", "weight_u", "codes"}) layer->register_buffer(name, torch::zeros({}));
    torch::optim::SGD optimizer(pair->parameters(), 1.0);
    ls::Trainer<Pair, ls::Ema> trainer(world(), pair, optimizer, settings);
    trainer.step(1.0, [&](Pair& p, double x) {
      for (const Tensor& buffer : layer->buffers()) buffer.fill_(2);
      return p->w * x;
    });
    const auto guard = trainer.policy<ls::Ema>().swap_in();
    return flat(layer->buffers()).to(torch::kInt64);
  };
  CHECK(averaged({.decay = 0.5}).equal(torch::tensor({2, 2, 2})));
  CHECK(averaged({.decay = 0.5, .buffers = true}).equal(torch::tensor({1, 2, 2})));
  CHECK(averaged({.decay = 0.5, .buffers = true, .buffer_names = {"codes"}}).equal(torch::tensor({1, 2, 1})));
  CHECK(averaged({.decay = 0.5, .buffer_names = {"layer.codes"}}).equal(torch::tensor({2, 2, 1})));
  CHECK_ERROR(averaged({.decay = 0.5, .buffer_names = {"odes"}}), "\"odes\"");
}

TEST_CASE("settings that contradict another policy's, or that lack their trait, are an error") {
  using policy_state::Configures;
  using Brain = ls::Autocast<torch::kBFloat16>;
  using First = Probe<Configures, Brain>;
  using Last = Probe<Brain, Configures>;
  CHECK_ERROR(First(world(), Configures{{.autocast = torch::kFloat16}}), "StepSettings::autocast");
  CHECK_ERROR(Last(world(), Configures{{.autocast = torch::kFloat16}}), "StepSettings::autocast");
  CHECK_NOTHROW(Last(world(), Configures{{.autocast = torch::kBFloat16}}));
  CHECK_ERROR(Last(world(), Configures{{.shard_ranks = 1}}), "Trait::shards");
  CHECK_ERROR(Last(world(), Configures{{.captured_shapes = 1}}), "Trait::captures_passes");
  CHECK_ERROR(Last(world(), Configures{{.unit_bytes = 1}}), "Trait::shards_weights");
  CHECK_ERROR(Last(world(), Configures{{.min_sharded_bytes = 1}}), "Trait::shards_weights");
}

TEST_CASE("Ema copies its averages into another module, chosen by position among several") {
  Pair actor, critic, target(7);
  torch::optim::SGD optimizer(ls::parameters(actor, critic), 1.0);
  ls::Trainer<ls::Wrapped<Pair, Pair>, ls::Ema> trainer(world(), {actor, critic}, optimizer, ls::Ema{.decay = 0.75});
  ls::Ema& ema = trainer.policy<ls::Ema>();
  trainer.step(4.0, [](Pair& a, Pair& c, double x) { return (a->w + 2 * c->v) * x; });
  ema.copy_to(target, 0);
  CHECK(distance(weights_of(target), torch::tensor({-1.0, 0.0})) < 1e-12);
  ema.copy_to(target, 1);
  CHECK(distance(weights_of(target), torch::tensor({0.0, -2.0})) < 1e-12);
  CHECK(actor->w.item<double>() == near(-4));

  CHECK(error_of([&] { ema.copy_to(target, 2); }) != "no error");
  target->v.set_data(torch::zeros({3}, torch::kFloat64));
  CHECK_ERROR(ema.copy_to(target, 0), "[3]");
  CHECK(target->w.item<double>() == 0);
}

TEST_CASE("after the update a hook sees the gradient, or under sharding an error") {
  Probe<policy_state::LateLook> whole;
  whole.pair->w.detach().fill_(10);
  whole.trainer.step(3.0, linear_loss);
  CHECK(whole.trainer.policy<policy_state::LateLook>().seen.item<double>() == near(3));

  Probe<policy_state::LateLook, ls::Sharded> sharded;
  sharded.trainer.step(3.0, linear_loss);
  const auto& look = sharded.trainer.policy<policy_state::LateLook>();
  if (world().size() == 1 && look.seen.defined()) {
    CHECK(look.seen.item<double>() == near(3));
  } else {
    CHECK_MESSAGE(look.error.find("before_update") != std::string::npos, look.error);
  }
}

TEST_CASE("state that no longer fits a resized tensor is an error that names the tensor and both shapes") {
  using policy_state::error_after_resizing;
  for (const auto& [rows, columns] : {std::pair{5, 6}, std::pair{6, 4}, std::pair{2, 6}}) {
    const std::vector<std::int64_t> sizes{rows, columns};
    const std::vector<std::string> errors{
        error_after_resizing<>(sizes, true), error_after_resizing<ls::Sharded>(sizes, true),
        error_after_resizing<ls::Ema>(sizes, true, ls::Ema{0.5}),
        error_after_resizing<ls::Ema>(sizes, false, ls::Ema{0.5}), error_after_resizing<ls::DiLoCo<2>>(sizes, false)};
    for (const std::string& error : errors) {
      INFO("case ", &error - errors.data(), ": ", error);
      for (const std::string& words : {std::string("weight"), std::string("[4, 6]"), c10::str(at::IntArrayRef(sizes))})
        CHECK(error.find(words) != std::string::npos);
    }
    CHECK(errors[0].find("shard") == std::string::npos);
    CHECK(error_after_resizing<>(sizes, false) == "no error");
    CHECK(error_after_resizing<ls::Sharded>(sizes, false) == "no error");
  }
}

TEST_SUITE("two ranks") {
  TEST_CASE("the outer step takes a change that is too small for 16 bits") {
    const auto weight_after_round = [](auto sync) {
      Pair pair(1, torch::kBFloat16);
      torch::optim::SGD optimizer(pair->parameters(), 1.0);
      ls::Trainer<Pair, decltype(sync), ls::MasterWeights> trainer(world(), pair, optimizer, sync,
                                                                   ls::MasterWeights{.enabled = false});
      trainer.step(by_rank(0x1p-8, 0.0), linear_loss);
      trainer.synchronize();
      return pair->w.template item<double>();
    };
    // The mean of the weights, 1 - 2^-9, rounds to 1.
    CHECK(weight_after_round(ls::DiLoCo<2>{.lr = 4, .momentum = 0}) == 1 - 0x1p-7);
    CHECK(weight_after_round(ls::StreamingDiLoCo<8>{.lr = 4, .momentum = 0}) == 1 - 0x1p-7);
  }
}
