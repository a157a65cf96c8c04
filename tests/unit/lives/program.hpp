// A user's program on one rank: a model, its optimizers and a trainer.
#pragma once

#include "../optimizers.hpp"
#include "../reference/update.hpp"
#include "mixes.hpp"

namespace lives {

using ParameterGroups = std::vector<torch::optim::OptimizerParamGroup>;

template <class Stock, class Options>
std::unique_ptr<torch::optim::Optimizer> in_form(reference::Form form, const ParameterGroups& groups,
                                                 const Options& options) {
  torch::optim::Optimizer* made = nullptr;
  if (form == reference::Form::stock) made = new Stock(groups, options);
  if (form == reference::Form::subclassed) made = new custom::Halving<Stock>(groups, options);
  if (form == reference::Form::delegating) made = new custom::Delegating<Stock>(groups, options);
  return std::unique_ptr<torch::optim::Optimizer>(made);
}

inline std::unique_ptr<torch::optim::Optimizer> make_optimizer(reference::OptimizerKind kind,
                                                               const ParameterGroups& groups) {
  using namespace torch::optim;
  using namespace reference;
  const std::tuple betas{beta1, beta2};
  switch (kind.formula) {
    case Formula::sgd:
      return in_form<SGD>(kind.form, groups,
                          SGDOptions(1).momentum(momentum).dampening(dampening).weight_decay(weight_decay));
    case Formula::nesterov:
      return in_form<SGD>(kind.form, groups, SGDOptions(1).momentum(momentum).nesterov(true));
    case Formula::adam:
      return in_form<Adam>(kind.form, groups, AdamOptions(1).betas(betas).eps(epsilon).weight_decay(weight_decay));
    case Formula::adamw:
      return in_form<AdamW>(kind.form, groups,
                            AdamWOptions(1).betas(betas).eps(epsilon).weight_decay(weight_decay).amsgrad(true));
    default:
      return in_form<RMSprop>(kind.form, groups, RMSpropOptions(1).alpha(beta2).eps(epsilon).momentum(momentum));
  }
}

/// What a program is built with, and may change between steps.
struct Setup {
  Settings settings;
  torch::Dtype type = torch::kFloat64;
  unsigned frozen = 0;  // A bit for each weight.
  bool recomputes = false;

  void apply_to(reference::Model& model) const {
    model.move(world().device(), type);
    for (std::size_t i = 0; i < model.weights.size(); ++i) model.weights[i].requires_grad_((frozen >> i & 1U) == 0);
  }
};

struct Program {
  /// The trainer comes later.
  Program(const reference::Model& start, const reference::Optimizers& kinds, const Setup& setup) : net(start) {
    net->recomputes = setup.recomputes;
    setup.apply_to(net->model);
    std::array<std::vector<Tensor>, 2> weights;
    for (std::size_t i = 0; i < start.weights.size(); ++i) weights[i % 2].push_back(start.weights[i]);
    // `parameters()` lists a tied weight twice. An inner optimizer would step it twice, whatever the trainer does.
    if (!start.tiny() && kinds.kinds[0].form != reference::Form::delegating) weights[0].push_back(start.weights[2]);

    if (kinds.muon) {
      const Tensor& matrix = start.weights[reference::muon_weight];
      std::erase_if(weights[0], [&](const Tensor& weight) { return weight.is_same(matrix); });
      const auto settings = ls::MuonOptions().momentum(reference::momentum).ns_steps(reference::newton_schulz_steps);
      muon = new ls::Muon({matrix, matrix}, settings);
      optimizers.emplace_back(muon);
    }

    const torch::optim::OptimizerParamGroup even(weights[0]), odd(weights[1]);
    optimizers.push_back(
        make_optimizer(kinds.kinds[0], kinds.separate ? ParameterGroups{even} : ParameterGroups{even, odd}));
    if (kinds.separate) optimizers.push_back(make_optimizer(kinds.kinds[1], {odd}));
    for (std::size_t group = 0; group < 2; ++group) set_rate(group, reference::initial_rates[group]);
  }

  void set_rate(std::size_t group, double rate) const {
    options(group).set_lr(rate);
    if (muon && group == 0) muon->param_groups()[0].options().set_lr(rate);
  }

  torch::optim::OptimizerOptions& options(std::size_t group) const {
    return group == 0 ? optimizers[muon ? 1 : 0]->param_groups().front().options()
                      : optimizers.back()->param_groups().back().options();
  }

  /// Programs share a process, so each has the default generator to itself only while it runs.
  void run(c10::function_ref<void()> work) {
    at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
    generator.set_state(random_state);
    work();
    random_state = generator.get_state();
  }

  Tensor random_state;
  Net net;
  OptimizerList optimizers;
  ls::Muon* muon = nullptr;  // The first of them, if there is one.
  std::unique_ptr<AnyTrainer> trainer;
};

}  // namespace lives
