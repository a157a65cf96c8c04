// Drawn policies, settings and data, step by step against the plain loop.
#include <random>

#include "reference.hpp"
#include "support.hpp"

namespace property {

using reference::Recipe;
using Net = std::shared_ptr<reference::Net>;
using Window = ls::Accumulate<ls::dynamic>;
using Local = ls::LocalSGD<ls::dynamic>;
using Post = ls::PostLocalSGD<ls::dynamic, ls::dynamic>;
using Outer = ls::DiLoCo<ls::dynamic>;

template <class P, class... Ps>
constexpr bool among = (std::is_same_v<P, Ps> || ...);

template <class... Ps>
Recipe draw(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](std::int64_t limit) { return static_cast<std::int64_t>(random() % limit); };
  Recipe recipe{.tiny = below(5) == 0,
                .optimizer = static_cast<int>(below(5)),
                .batches = 1 + below(3),
                .period = among<Local, Ps...> || among<Post, Ps...> || among<Outer, Ps...> ? 1 + below(3) : 0,
                .warmup = among<Post, Ps...> ? below(3) : 0,
                .post_local = among<Post, Ps...>,
                .diloco = among<Outer, Ps...>,
                .global_sam = among<ls::GlobalSAM, Ps...>,
                .adaptive = below(2) == 0,
                .extras = among<ls::ClipNorm, Ps...>,
                .max_norm = 0.5 + static_cast<double>(below(8))};
  if (among<ls::SAM, Ps...> || recipe.global_sam) recipe.rho = 0.1;
  do recipe.group_size = 1 + below(world().size());
  while (world().size() % recipe.group_size != 0);

  torch::manual_seed(seed);
  recipe.data.resize(world().size());
  for (auto& samples : recipe.data) {
    for (std::int64_t count = below(6 * recipe.batches); count > 0; --count) {
      const std::int64_t rows = below(6) == 0 ? 0 : 2 + below(3);
      samples.push_back({torch::randn({rows, 3}, torch::kFloat64), torch::randint(4, {rows}), below(4) == 0});
      if (recipe.extras && below(15) == 0) samples.back().x.fill_(NAN);
    }
  }
  return recipe;
}

template <class P>
P settings_for(const Recipe& r) {
  if constexpr (among<P, Local, Outer>)
    return {.period = r.period, .group_size = r.group_size};
  else if constexpr (among<P, Post>)
    return {.period = r.period, .warmup = r.warmup, .group_size = r.group_size};
  else if constexpr (among<P, ls::SAM, ls::GlobalSAM>)
    return {.rho = *r.rho, .adaptive = r.adaptive};
  else if constexpr (among<P, ls::ClipNorm>)
    return {r.max_norm};
  else if constexpr (among<P, ls::Schedule>)
    return {reference::rate_factor};
  else if constexpr (among<P, ls::Ema>)
    return {0.9};
  else
    return {};
}

void compare(const ls::StepResult& result, const Net& net, const reference::Loop::Replica& expected) {
  CHECK(result.skipped == expected.skipped);
  if (!result.skipped) CHECK(result.loss.item<double>() == near(expected.loss, 1e-9));
  CHECK(distance(weights_of(net), weights_of(expected.net)) < 1e-9);
  CHECK(distance(flat(net->buffers()), flat(expected.net->buffers())) < 1e-9);
}

template <class... Ps>
void check(unsigned& seed) {
  for (const unsigned last = seed + 4; seed < last; ++seed) {
    const Recipe recipe = draw<Ps...>(seed);
    reference::Loop loop(recipe);
    const Net net = std::make_shared<reference::Net>(recipe.tiny, /*sparse=*/true);
    const auto optimizer = reference::make_optimizer(recipe.optimizer, net->parameters());
    ls::Trainer<Net, Window, Ps...> trainer(world(), net, *optimizer, Window{recipe.batches},
                                            settings_for<Ps>(recipe)...);
    INFO("seed ", seed, ", rank ", rank(), ": ", trainer.describe());

    const auto loss = [](Net& n, const reference::Sample& s) { return ls::LossSum{n->total(s), s.x.size(0)}; };
    for (auto&& window : trainer.windows(recipe.data[rank()])) {
      loop.step();
      compare(trainer.step(window, loss), net, loop.replicas[rank()]);
      if (trainer.in_sync()) trainer.verify();
    }
    std::int64_t longest = 0;
    for (const auto& samples : recipe.data) longest = std::max(longest, std::ssize(samples));
    CHECK(trainer.steps() == (longest + recipe.batches - 1) / recipe.batches);
    if constexpr (among<ls::Ema, Ps...>) {
      CHECK(distance(flat(trainer.template policy<ls::Ema>().state.averages), flat(loop.replicas[rank()].ema)) < 1e-9);
    }
  }
}

template <class... Ps>
void check_with_extras(unsigned& seed) {
  check<ls::ClipNorm, ls::SkipNonFinite, ls::Schedule, ls::Ema, Ps...>(seed);
}

}  // namespace property

// Every two policies that can meet, of different slots, do so in one of these.
TEST_CASE("drawn trainers match the plain loop") {
  using namespace property;
  unsigned seed = 1000 * world().size();
  check<ls::SyncEvery>(seed);
  check<ls::SyncEvery, ls::Sharded, ls::GlobalSAM>(seed);
  check_with_extras<ls::SyncEvery, ls::Sharded, ls::SAM>(seed);
  check<ls::SyncEveryBatch, ls::SAM>(seed);
  check<ls::SyncEveryBatch, ls::Sharded>(seed);
  check_with_extras<ls::SyncEveryBatch, ls::Sharded, ls::GlobalSAM>(seed);
  check<Local, ls::GlobalSAM>(seed);
  check_with_extras<Local, ls::SAM>(seed);
  check<Post, ls::SAM>(seed);
  check_with_extras<Post, ls::GlobalSAM>(seed);
  check<Outer, ls::SAM>(seed);
  check<Outer, ls::GlobalSAM>(seed);
  check_with_extras<Outer>(seed);
}
