// The optimizers' formulas, and the rules that adapt a rate or a loss scale.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "recipe.hpp"

namespace reference {

inline constexpr double momentum = 0.6;
inline constexpr double dampening = 0.1;
inline constexpr double weight_decay = 0.1;
inline constexpr double beta1 = 0.7;
inline constexpr double beta2 = 0.9;
inline constexpr double epsilon = 0.5;  // Large, so that the rounding of a gradient near zero is not magnified.

inline constexpr std::int64_t newton_schulz_steps = 2;  // Few, since each magnifies the rounding to bf16.

/// Muon's iteration, without its rounding.
inline Tensor orthogonalised(Tensor x) {
  x = x / x.norm().clamp_min(1e-7);
  for (std::int64_t step = 0; step < newton_schulz_steps; ++step) {
    const Tensor gram = x.mm(x.t());
    x = 3.4445 * x + (2.0315 * gram.mm(gram) - 4.775 * gram).mm(x);
  }
  return x;
}

/// One weight's optimizer state.
struct Moments {
  double steps = 0;
  Tensor first, second, largest_second;

  /// The weight after one step.
  Tensor step(OptimizerKind kind, double rate, const Tensor& weight, Tensor gradient) {
    if (steps++ == 0) first = second = largest_second = torch::zeros_like(weight);
    if (kind.form == Form::subclassed) gradient = gradient / 2;
    if (kind.formula == Formula::sgd || kind.formula == Formula::adam) gradient = gradient + weight_decay * weight;

    if (kind.formula == Formula::sgd) {
      first = steps == 1 ? gradient : momentum * first + (1 - dampening) * gradient;
      return weight - rate * first;
    }
    if (kind.formula == Formula::nesterov) {
      first = momentum * first + gradient;
      return weight - rate * (gradient + momentum * first);
    }
    if (kind.formula == Formula::muon) {
      first = momentum * first + (1 - momentum) * gradient;
      return weight * (1 - rate * weight_decay) - rate * orthogonalised(momentum * first + (1 - momentum) * gradient);
    }
    second = beta2 * second + (1 - beta2) * gradient.square();
    if (kind.formula == Formula::rmsprop) {
      first = momentum * first + gradient / (second.sqrt() + epsilon);
      return weight - rate * first;
    }
    const bool adamw = kind.formula == Formula::adamw;  // Which runs with amsgrad.
    first = beta1 * first + (1 - beta1) * gradient;
    largest_second = torch::maximum(largest_second, second);
    const Tensor spread = ((adamw ? largest_second : second) / (1 - std::pow(beta2, steps))).sqrt() + epsilon;
    return weight * (adamw ? 1 - rate * weight_decay : 1) - rate * first / (1 - std::pow(beta1, steps)) / spread;
  }
};

/// PyTorch's ReduceLROnPlateau, with its default threshold.
struct Plateau {
  double best = std::numeric_limits<double>::infinity();
  std::int64_t bad = 0;
  std::int64_t cooling = 0;

  bool reduces(double value, const Settings& settings) {
    const bool better = value < best * (1 - 1e-4);
    best = better ? value : best;
    bad = better || cooling > 0 ? 0 : bad + 1;
    cooling = std::max<std::int64_t>(cooling - 1, 0);
    if (bad <= settings.patience) return false;
    bad = 0;
    cooling = settings.cooldown;
    return true;
  }
};

struct LossScale {
  double scale = initial_loss_scale;
  std::int64_t good_steps = 0;

  void adapt(bool finite, const Settings& settings) {
    if (!finite) {
      *this = {scale / 2};
    } else if (++good_steps >= settings.growth_interval) {
      *this = {scale * 2};
    }
  }
};

}  // namespace reference
