// Schedule-Free AdamW (Defazio et al., 2024). AdamW without momentum moves z, x is a weighted mean of all z so far, and
// gradients are taken at y = beta1 x + (1 - beta1) z. The model holds y, and x is offered for evaluation.
#pragma once

#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

class ScheduleFreeAdamW : public torch::optim::Optimizer, public lockstep::UpdateRule {
 public:
  ScheduleFreeAdamW(lockstep::Tensors parameters, const torch::optim::AdamWOptions& options, double warmup = 0)
      : Optimizer(std::move(parameters), std::make_unique<torch::optim::AdamWOptions>(options)), warmup_(warmup) {}

  torch::Tensor step(LossClosure = nullptr) override { throw lockstep::Error("ScheduleFreeAdamW needs a trainer"); }

  bool is_elementwise() const override { return true; }

  void apply(const std::vector<lockstep::Update>& updates) override {
    const double steps = ++numbers_["steps"];
    std::vector<std::pair<double, double>> rates_and_shares;
    for (std::size_t group = 0; group < param_groups().size(); ++group) {
      const double rate = options_of(group).lr() * std::min(1.0, steps / warmup_);
      double& highest = numbers_["highest rate " + std::to_string(group)];
      highest = std::max(highest, rate);
      const double total = numbers_["total weight " + std::to_string(group)] += highest * highest;
      rates_and_shares.emplace_back(rate, total > 0 ? highest * highest / total : 0);
    }
    for (const auto& [parameter, group, y, gradient, offset] : updates) {
      const torch::optim::AdamWOptions& options = options_of(group);
      const auto [beta1, beta2] = options.betas();
      const auto [rate, share] = rates_and_shares[group];
      lockstep::Values& state = states_[parameter.unsafeGetTensorImpl()];
      if (state.empty()) state = {{"z", y.clone()}, {"variance", torch::zeros_like(y)}};
      const torch::Tensor z = state["z"].toTensor();
      const torch::Tensor variance = state["variance"].toTensor().lerp_(gradient.square(), 1 - beta2);
      const torch::Tensor spread = (variance / (1 - std::pow(beta2, steps))).sqrt() + options.eps();
      const torch::Tensor move = -rate * (gradient / spread + options.weight_decay() * y);
      y.lerp_(z, share).add_(move, 1 - beta1 * (1 - share));
      z.add_(move);
    }
  }

  bool offers_weights() const override { return true; }

  torch::Tensor offered_weight(const lockstep::Update& piece) const override {
    const lockstep::Values state = state_of(piece.parameter);
    if (state.empty()) return piece.weight;
    return piece.weight.lerp(state.at("z").toTensor(), 1 - 1 / std::get<0>(options_of(piece.group).betas()));
  }

  void visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) override {
    auto& options = static_cast<torch::optim::AdamWOptions&>(param_groups()[group].options());
    visit("lr", options.lr());
    visit("weight_decay", options.weight_decay());
  }

  lockstep::Values state_of(const torch::Tensor& parameter) const override {
    const auto found = states_.find(parameter.unsafeGetTensorImpl());
    return found == states_.end() ? lockstep::Values{} : found->second;
  }
  void set_state(const torch::Tensor& parameter, const lockstep::Values& state) override {
    states_[parameter.unsafeGetTensorImpl()] = state;
  }
  bool is_copy_of_weights(const std::string& name) const override { return name == "z"; }

  lockstep::Values shared_state() const override { return {numbers_.begin(), numbers_.end()}; }
  void set_shared_state(const lockstep::Values& state) override {
    numbers_.clear();
    for (const auto& [name, value] : state) numbers_[name] = value.toDouble();
  }

 private:
  const torch::optim::AdamWOptions& options_of(std::size_t group) const {
    return static_cast<const torch::optim::AdamWOptions&>(param_groups()[group].options());
  }

  double warmup_;
  std::map<const void*, lockstep::Values> states_;
  std::map<std::string, double> numbers_;
};
