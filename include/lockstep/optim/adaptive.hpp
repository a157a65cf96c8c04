// The update rules of stock RMSprop and Adagrad. Without a rule their state would pass through LibTorch's archives,
// whose time grows with the square of the number of tensors.
#pragma once

#include <vector>

#include "lockstep/optim/stock_rule.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class AdaptiveRule final : public StockRule {
 public:
  using StockRule::StockRule;

  /// Their checkpoints may hold archives, which have whole parameters.
  bool is_elementwise() const override { return false; }

  void apply(const std::vector<Update>& updates) override {
    for (const Update& update : updates) {
      if (kind_ == Kind::rmsprop) {
        step(update, options_as<torch::optim::RMSpropOptions>(update.group), state_for(update.parameter));
      } else {
        step(update, options_as<torch::optim::AdagradOptions>(update.group), state_for(update.parameter));
      }
    }
  }

 private:
  static at::Tensor decayed_gradient(const Update& update, double weight_decay) {
    return weight_decay != 0 ? update.gradient.add(update.weight, weight_decay) : update.gradient;
  }

  static void step(const Update& update, const torch::optim::RMSpropOptions& options, const State& state) {
    const auto& [square_avg, momentum_buffer, grad_avg] = state.moments;
    const at::Tensor& weight = update.weight;
    const at::Tensor gradient = decayed_gradient(update, options.weight_decay());
    const double alpha = options.alpha();
    ++*state.step;
    at::Tensor variance = prepare(*square_avg, weight).mul_(alpha).addcmul_(gradient, gradient, 1 - alpha);
    if (options.centered()) {
      const at::Tensor mean = prepare(*grad_avg, weight).mul_(alpha).add_(gradient, 1 - alpha);
      variance = variance.addcmul(mean, mean, -1);
    }
    const at::Tensor spread = variance.sqrt().add_(options.eps());
    if (options.momentum() > 0) {
      const at::Tensor velocity = prepare(*momentum_buffer, weight).mul_(options.momentum());
      weight.add_(velocity.addcdiv_(gradient, spread), -options.lr());
    } else {
      weight.addcdiv_(gradient, spread, -options.lr());
    }
  }

  static void step(const Update& update, const torch::optim::AdagradOptions& options, const State& state) {
    const at::Tensor gradient = decayed_gradient(update, options.weight_decay());
    const double rate = options.lr() / (1 + static_cast<double>((*state.step)++) * options.lr_decay());
    const at::Tensor sum = prepare(*state.moments[0], update.weight, options.initial_accumulator_value());
    update.weight.addcdiv_(gradient, sum.addcmul_(gradient, gradient).sqrt().add_(options.eps()), -rate);
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
