// Prodigy (Mishchenko and Defazio, 2023): AdamW that finds its own rate d, an estimate of how far the weights have to
// go from their start. That takes two sums over all parameters. It has one group, whose rate is a factor of about 1.
#pragma once

#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

class Prodigy : public torch::optim::Optimizer, public lockstep::UpdateRule {
 public:
  Prodigy(lockstep::Tensors parameters, const torch::optim::AdamWOptions& options)
      : Optimizer(std::move(parameters), std::make_unique<torch::optim::AdamWOptions>(options)) {}

  torch::Tensor step(LossClosure = nullptr) override { throw lockstep::Error("Prodigy needs a trainer"); }

  bool is_elementwise() const override { return true; }

  void apply(const std::vector<lockstep::Update>& updates) override {
    const auto [beta1, beta2] = options().betas();
    const double rate = distance_ * options().lr(), weight = rate * distance_ / first_distance;
    const torch::Tensor own = torch::zeros({2}, param_groups()[0].params()[0].options().dtype(torch::kFloat64));
    for (const auto& [parameter, group, x, gradient, offset] : updates) {
      lockstep::Values& state = states_[parameter.unsafeGetTensorImpl()];
      if (state.empty()) {
        state["start"] = x.clone();
        for (const char* name : {"mean", "variance", "gradients"}) state[name] = torch::zeros_like(x);
      }
      state["mean"].toTensor().lerp_(distance_ * gradient, 1 - beta1);
      state["variance"].toTensor().lerp_((distance_ * gradient).square(), 1 - beta2);
      own[0] += (gradient * (state["start"].toTensor() - x)).sum();
      own[1] += state["gradients"].toTensor().mul_(std::sqrt(beta2)).add_(gradient, weight).abs().sum();
    }
    const torch::Tensor sums = sum_over_shards(own).cpu();
    if (sums[1].item<double>() == 0) return;
    progress_ = std::sqrt(beta2) * progress_ + weight * sums[0].item<double>();
    distance_ = std::max(distance_, progress_ / sums[1].item<double>());

    for (const lockstep::Update& update : updates) {
      lockstep::Values& state = states_[update.parameter.unsafeGetTensorImpl()];
      const torch::Tensor spread = state["variance"].toTensor().sqrt() + distance_ * options().eps();
      update.weight.mul_(1 - rate * options().weight_decay()).addcdiv_(state["mean"].toTensor(), spread, -rate);
    }
  }

  void visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) override {
    if (group > 0) throw lockstep::Error("Prodigy takes one group of parameters");
    visit("lr", options().lr());
    visit("weight_decay", options().weight_decay());
  }

  lockstep::Values state_of(const torch::Tensor& parameter) const override {
    const auto found = states_.find(parameter.unsafeGetTensorImpl());
    return found == states_.end() ? lockstep::Values{} : found->second;
  }
  void set_state(const torch::Tensor& parameter, const lockstep::Values& state) override {
    states_[parameter.unsafeGetTensorImpl()] = state;
  }
  bool is_copy_of_weights(const std::string& name) const override { return name == "start"; }

  lockstep::Values shared_state() const override { return {{"distance", distance_}, {"progress", progress_}}; }
  void set_shared_state(const lockstep::Values& state) override {
    distance_ = state.at("distance").toDouble();
    progress_ = state.at("progress").toDouble();
  }

 private:
  static constexpr double first_distance = 1e-6;

  torch::optim::AdamWOptions& options() {
    return static_cast<torch::optim::AdamWOptions&>(param_groups()[0].options());
  }

  std::map<const void*, lockstep::Values> states_;
  double distance_ = first_distance;
  double progress_ = 0;
};
