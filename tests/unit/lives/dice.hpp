// Draws settings, optimizers and data. All ranks throw the same dice, so each knows what the others hold.
#pragma once

#include <random>

#include "../reference/model.hpp"

namespace lives {

class Dice {
 public:
  Dice(std::uint64_t seed, at::Device device)
      : random_(seed), generator_(at::make_generator<at::CPUGeneratorImpl>(seed)), device_(device) {}

  /// Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % (high - low + 1));
  }
  bool one_in(std::int64_t cases) { return between(1, cases) == 1; }
  double one_of(std::initializer_list<double> values) { return values.begin()[random_() % values.size()]; }

  reference::Optimizers optimizers() {
    const auto kind = [&] {
      return reference::OptimizerKind{static_cast<reference::Formula>(between(0, 4)),
                                      one_in(2) ? reference::Form::stock : static_cast<reference::Form>(between(1, 2))};
    };
    const reference::OptimizerKind first = kind();
    const bool separate = one_in(3);
    return {{first, separate ? kind() : first}, separate};
  }

  reference::Settings settings(const reference::Policies& policies, int ranks, bool tiny) {
    reference::Settings s;
    const bool needs_peers = policies.sharding == reference::Sharding::hybrid || policies.power_sgd;
    s.warmup = between(0, 3);
    s.group_size = divisor(ranks, needs_peers ? 2 : 1);
    if (!needs_peers && s.group_size == ranks && !one_in(4)) s.group_size = 1;
    s.shard_group_size = divisor(s.group_size, 2);
    s.levels = {{between(1, 3), divisor(ranks, 2)}};
    if (s.levels[0].group_size < ranks || one_in(2)) s.levels.push_back({s.levels[0].period + between(1, 3), ranks});
    s.fragments = between(1, tiny ? 2 : 3);
    s.streaming_period = between(s.fragments, 6);
    s.delay = between(0, s.streaming_period / s.fragments - 1);
    s.power_rank = between(1, 2);
    s.min_ratio = s.power_rank == 1 ? between(1, 2) : 1;
    s.growth_interval = between(4, 6);
    s.patience = between(0, 1);
    s.cooldown = between(0, 1);
    s.compress_rounds = !one_in(4);
    s.average_buffers = one_in(2);
    change(s);
    return s;
  }

  /// Draws anew the settings that may change between steps.
  void change(reference::Settings& s) {
    s.batches = between(1, 3);
    s.period = between(1, 4);
    s.outer_lr = one_of({0.4, 0.7, 1});
    s.outer_momentum = one_of({0, 0.3, 0.6});
    s.mix = one_of({0, 0.25, 0.6});
    s.rho = one_of({0.05, 0.2});
    s.adaptive = one_in(2);
    s.max_norm = one_of({0.5, 1.5, 5});
    s.decay = one_of({0.5, 0.8});
    s.schedule_slope = one_of({0.05, 0.2});
  }

  reference::Sample sample(std::int64_t rows) {
    return {torch::randn({rows, reference::features}, generator_, torch::kFloat64).to(device_),
            torch::randint(reference::vocabulary, {rows}, generator_, torch::kInt64).to(device_)};
  }

  /// By rank. Some ranks are idle and some batches empty, and some are not finite if the policies can survive that.
  std::vector<reference::Window> windows(int ranks, std::int64_t most, const reference::Policies& policies) {
    std::vector<reference::Window> all(ranks);
    for (reference::Window& window : all) {
      for (std::int64_t left = one_in(5) ? 0 : between(1, most); left > 0; --left) {
        window.push_back(sample(one_in(8) ? 0 : between(2, 5)));
        window.back().takes_branch = one_in(4);
        if (!one_in(8 * ranks)) continue;
        if (policies.skip_non_finite && one_in(2)) {
          window.back().x.fill_(NAN);
        } else {
          window.back().spoils_gradient = policies.skip_non_finite || policies.scales_loss();
        }
      }
    }
    return all;
  }

 private:
  /// At least `least`, unless the number itself is less.
  std::int64_t divisor(std::int64_t number, std::int64_t least) {
    for (;;) {
      const std::int64_t drawn = between(std::min(least, number), number);
      if (number % drawn == 0) return drawn;
    }
  }

  std::mt19937_64 random_;
  at::Generator generator_;
  at::Device device_;
};

}  // namespace lives
