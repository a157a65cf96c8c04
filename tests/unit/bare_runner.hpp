// A trainer without its public class, for what only `fit` and `save` call.
#pragma once

#include "support.hpp"

template <class... Policies>
struct BareRunner {
  explicit BareRunner(auto... settings) : policies(settings...) {}

  void step() {
    runner.step({1, [&](std::size_t) { return ls::LossSum{(pair->w + pair->v) * (1.0 + rank())}; }});
  }

  using Composition = ls::detail::Composition<Pair, Policies...>;
  Pair pair;
  torch::optim::Adam optimizer{pair->parameters(), 0.1};
  typename Composition::Objects policies;
  ls::detail::Runner runner{world(),
                            {{ls::detail::Model(pair)}},
                            ls::Optimizers(optimizer),
                            {&Composition::plan, &ls::detail::code_for<Composition::plan>, policies.handles()}};
};
