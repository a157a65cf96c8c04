// The update rules of stock SGD, Adam and AdamW: ATen's fused kernels.
#pragma once

#include <array>
#include <vector>

#include "lockstep/optim/stock_rule.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class FusedRule final : public StockRule {
 public:
  using StockRule::StockRule;

  bool is_elementwise() const override { return true; }

  /// One call of a kernel serves neighbouring updates with equal options, device and type.
  void apply(const std::vector<Update>& updates) override {
    Call call;
    Options options;
    for (std::size_t i = 0; i < updates.size(); ++i) {
      const Update& update = updates[i];
      if (i == 0 || update.group != updates[i - 1].group) options = options_of(update.group);
      const std::size_t moments = moments_in_use(options);
      const State state = moments > 0 ? state_for(update.parameter) : State{};
      const bool first = kind_ == Kind::sgd && moments > 0 && !state.moments[0]->defined();
      for (std::size_t k = 0; k < moments; ++k) prepare(*state.moments[k], update.weight);
      if (state.step) ++*state.step;
      if (update.weight.numel() == 0) continue;

      if (!call.takes(update.weight, options, first))
        run(std::exchange(call, Call{.options = options, .first = first}));
      call.add(update, state, moments);
    }
    run(call);
  }

 private:
  struct Options {
    double lr = 0, weight_decay = 0;
    double momentum = 0, dampening = 0;
    double beta1 = 0, beta2 = 0, eps = 0;
    bool nesterov = false, amsgrad = false;

    bool operator==(const Options&) const = default;
  };

  /// The arguments of one call of a kernel.
  struct Call {
    Options options = {};
    bool first = false;  // Whether SGD's momentum is new.
    Tensors weights = {}, gradients = {}, steps = {};
    std::array<Tensors, 3> moments = {};
    std::int64_t last_step = -1;

    bool takes(const at::Tensor& weight, const Options& wanted, bool wanted_first) const {
      return !weights.empty() && weight.device() == weights[0].device() && weight.dtype() == weights[0].dtype() &&
             wanted == options && wanted_first == first;
    }

    void add(const Update& update, const State& state, std::size_t moments_in_use) {
      weights.push_back(update.weight);
      gradients.push_back(update.gradient);
      for (std::size_t k = 0; k < moments_in_use; ++k) moments[k].push_back(*state.moments[k]);
      if (!state.step) return;
      // Parameters mostly have the same count, and can then share its tensor.
      const bool same = std::exchange(last_step, *state.step) == *state.step;
      steps.push_back(same ? steps.back()
                           : at::full({}, last_step, at::dtype(at::kFloat).device(update.weight.device())));
    }
  };

  Options options_of(std::size_t group) const {
    const auto of_adam = [](const auto& adam) {
      return Options{.lr = adam.lr(),
                     .weight_decay = adam.weight_decay(),
                     .beta1 = std::get<0>(adam.betas()),
                     .beta2 = std::get<1>(adam.betas()),
                     .eps = adam.eps(),
                     .amsgrad = adam.amsgrad()};
    };
    if (kind_ == Kind::adam) return of_adam(options_as<torch::optim::AdamOptions>(group));
    if (kind_ == Kind::adamw) return of_adam(options_as<torch::optim::AdamWOptions>(group));
    const auto& sgd = options_as<torch::optim::SGDOptions>(group);
    return {.lr = sgd.lr(),
            .weight_decay = sgd.weight_decay(),
            .momentum = sgd.momentum(),
            .dampening = sgd.dampening(),
            .nesterov = sgd.nesterov()};
  }

  std::size_t moments_in_use(const Options& options) const {
    if (kind_ == Kind::sgd) return options.momentum != 0 ? 1 : 0;
    return options.amsgrad ? 3 : 2;
  }

  void run(const Call& call) const {
    if (call.weights.empty()) return;
    const Options& o = call.options;
    const auto& [first_moments, second_moments, largest_second_moments] = call.moments;
    if (kind_ == Kind::adamw) {
      at::_fused_adamw_(call.weights, call.gradients, first_moments, second_moments, largest_second_moments, call.steps,
                        o.lr, o.beta1, o.beta2, o.weight_decay, o.eps, o.amsgrad, /*maximize=*/false);
    } else if (kind_ == Kind::adam) {
      at::_fused_adam_(call.weights, call.gradients, first_moments, second_moments, largest_second_moments, call.steps,
                       o.lr, o.beta1, o.beta2, o.weight_decay, o.eps, o.amsgrad, /*maximize=*/false);
    } else if (call.weights[0].is_cpu() && call.weights[0].element_size() == 2) {
      plain_sgd(call);  // The CPU's fused kernel is wrong for 16-bit floats in LibTorch 2.12 and 2.13.
    } else {
      at::_fused_sgd_(call.weights, call.gradients, first_moments, o.weight_decay, o.momentum, o.lr, o.dampening,
                      o.nesterov, /*maximize=*/false, call.first);
    }
  }

  [[gnu::cold]] static void plain_sgd(const Call& call) {
    const Options& o = call.options;
    for (std::size_t i = 0; i < call.weights.size(); ++i) {
      at::Tensor change =
          o.weight_decay != 0 ? call.gradients[i].add(call.weights[i], o.weight_decay) : call.gradients[i];
      if (o.momentum != 0) {
        const at::Tensor& velocity = call.moments[0][i];
        if (call.first) {
          velocity.copy_(change);
        } else {
          velocity.mul_(o.momentum).add_(change, 1 - o.dampening);
        }
        change = o.nesterov ? change.add(velocity, o.momentum) : velocity;
      }
      call.weights[i].add_(change, -o.lr);
    }
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
