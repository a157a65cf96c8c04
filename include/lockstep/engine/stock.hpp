// One update of stock SGD, Adam or AdamW through ATen's fused kernels, with the state where the optimizer keeps it.
#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <array>
#include <typeinfo>
#include <vector>

#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

enum class Stock : std::uint8_t { none, sgd, adam, adamw };

/// A subclass may override `step`, so only the exact types count.
inline Stock stock_of(const torch::optim::Optimizer& optimizer) {
  if (typeid(optimizer) == typeid(torch::optim::SGD)) return Stock::sgd;
  if (typeid(optimizer) == typeid(torch::optim::Adam)) return Stock::adam;
  return typeid(optimizer) == typeid(torch::optim::AdamW) ? Stock::adamw : Stock::none;
}

/// A group's options, whichever stock optimizer has them.
struct StockOptions {
  Stock stock;
  double lr = 0, weight_decay = 0;
  double momentum = 0, dampening = 0;  // Or Adam's two betas.
  double eps = 0;
  double variant = 0;  // 1 for Nesterov, or for AMSGrad.

  StockOptions(Stock stock, const torch::optim::OptimizerOptions& options) : stock(stock) {
    if (stock == Stock::adam) read_adam(static_cast<const torch::optim::AdamOptions&>(options));
    if (stock == Stock::adamw) read_adam(static_cast<const torch::optim::AdamWOptions&>(options));
    if (stock != Stock::sgd) return;
    const auto& sgd = static_cast<const torch::optim::SGDOptions&>(options);
    lr = sgd.lr(), weight_decay = sgd.weight_decay(), momentum = sgd.momentum(), dampening = sgd.dampening();
    variant = sgd.nesterov() ? 1 : 0;
  }

  void write(torch::optim::OptimizerOptions& options) const {
    if (stock == Stock::adam) write_adam(static_cast<torch::optim::AdamOptions&>(options));
    if (stock == Stock::adamw) write_adam(static_cast<torch::optim::AdamWOptions&>(options));
    if (stock != Stock::sgd) return;
    auto& sgd = static_cast<torch::optim::SGDOptions&>(options);
    sgd.lr(lr).weight_decay(weight_decay).momentum(momentum).dampening(dampening).nesterov(variant != 0);
  }

  /// Calls `visit(name, field)` for each option that this optimizer has.
  void each(c10::function_ref<void(const char*, double&)> visit) {
    const bool sgd = stock == Stock::sgd;
    visit("lr", lr);
    visit("weight_decay", weight_decay);
    visit(sgd ? "momentum" : "beta1", momentum);
    visit(sgd ? "dampening" : "beta2", dampening);
    visit(sgd ? "nesterov" : "amsgrad", variant);
    if (!sgd) visit("eps", eps);
  }

  /// How many of `StockState::tensors` are in use.
  std::size_t moments() const { return stock == Stock::sgd ? (momentum != 0 ? 1 : 0) : (variant != 0 ? 3 : 2); }

 private:
  void read_adam(const auto& adam) {
    lr = adam.lr(), weight_decay = adam.weight_decay(), eps = adam.eps(), variant = adam.amsgrad() ? 1 : 0;
    std::tie(momentum, dampening) = adam.betas();
  }

  void write_adam(auto& adam) const {
    adam.lr(lr).weight_decay(weight_decay).eps(eps).amsgrad(variant != 0).betas(std::tuple(momentum, dampening));
  }
};

/// A parameter's state, whichever stock optimizer has it.
struct StockState {
  std::array<at::Tensor*, 3> tensors{};  // Null past the last.
  std::int64_t* step = nullptr;          // SGD has none.

  StockState(Stock stock, torch::optim::OptimizerParamState& state) {
    if (stock == Stock::sgd) tensors[0] = &static_cast<torch::optim::SGDParamState&>(state).momentum_buffer();
    if (stock == Stock::adam) read_adam(static_cast<torch::optim::AdamParamState&>(state));
    if (stock == Stock::adamw) read_adam(static_cast<torch::optim::AdamWParamState&>(state));
  }

  static std::unique_ptr<torch::optim::OptimizerParamState> make(Stock stock) {
    if (stock == Stock::sgd) return std::make_unique<torch::optim::SGDParamState>();
    if (stock == Stock::adam) return std::make_unique<torch::optim::AdamParamState>();
    return std::make_unique<torch::optim::AdamWParamState>();
  }

  static const char* name(Stock stock, std::size_t index) {
    return stock == Stock::sgd ? "momentum_buffer" : std::array{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}.at(index);
  }

 private:
  void read_adam(auto& adam) {
    tensors = {&adam.exp_avg(), &adam.exp_avg_sq(), &adam.max_exp_avg_sq()};
    step = &adam.step();
  }
};

/// The tensors of one call of a kernel: contiguous, of one device and type, and all new to SGD's momentum or none.
class FusedCall {
 public:
  FusedCall(const at::Tensor& sample, bool first)
      : device_(sample.device()), type_(sample.scalar_type()), first_(first) {}

  bool takes(const at::Tensor& weight, bool first) const {
    return weight.device() == device_ && weight.scalar_type() == type_ && first == first_;
  }

  void add(at::Tensor weight, at::Tensor gradient, const StockState* state, std::size_t moments) {
    weights_.push_back(std::move(weight));
    gradients_.push_back(std::move(gradient));
    for (std::size_t i = 0; i < moments; ++i) moments_[i].push_back(*state->tensors[i]);
    if (!state || !state->step) return;
    // Parameters mostly have the same count, and can then share its tensor.
    const bool same = std::exchange(last_step_, *state->step) == *state->step;
    steps_.push_back(same ? steps_.back() : at::full({}, last_step_, at::dtype(at::kFloat).device(device_)));
  }

  void run(const StockOptions& o) {
    if (o.stock == Stock::adamw) {
      at::_fused_adamw_(weights_, gradients_, moments_[0], moments_[1], moments_[2], steps_, o.lr, o.momentum,
                        o.dampening, o.weight_decay, o.eps, o.variant != 0, /*maximize=*/false);
    } else if (o.stock == Stock::adam) {
      at::_fused_adam_(weights_, gradients_, moments_[0], moments_[1], moments_[2], steps_, o.lr, o.momentum,
                       o.dampening, o.weight_decay, o.eps, o.variant != 0, /*maximize=*/false);
    } else if (device_.is_cpu() && type_ != widened(type_)) {
      plain_sgd(o);  // The CPU's fused kernel is wrong for 16-bit floats in LibTorch 2.12 and 2.13.
    } else {
      at::_fused_sgd_(weights_, gradients_, moments_[0], o.weight_decay, o.momentum, o.lr, o.dampening, o.variant != 0,
                      /*maximize=*/false, first_);
    }
  }

 private:
  [[gnu::cold]] void plain_sgd(const StockOptions& o) {
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      at::Tensor change = o.weight_decay != 0 ? gradients_[i].add(weights_[i], o.weight_decay) : gradients_[i];
      if (o.momentum != 0) {
        const at::Tensor& velocity = moments_[0][i];
        first_ ? velocity.copy_(change) : velocity.mul_(o.momentum).add_(change, 1 - o.dampening);
        change = o.variant != 0 ? change.add(velocity, o.momentum) : velocity;
      }
      weights_[i].add_(change, -o.lr);
    }
  }

  at::Device device_;
  at::ScalarType type_;
  bool first_;
  std::int64_t last_step_ = -1;
  std::vector<at::Tensor> weights_, gradients_, steps_;
  std::array<std::vector<at::Tensor>, 3> moments_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
