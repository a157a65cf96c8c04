// The update rules of stock RMSprop and Adagrad, with the state where the optimizer keeps it. Without a rule that state
// would pass through LibTorch's archives, whose time grows with the square of the number of tensors.
#pragma once

#include <memory>
#include <typeinfo>
#include <utility>
#include <vector>

#include "lockstep/extend/update_rule.hpp"
#include "lockstep/optim/options.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class AdaptiveRule final : public UpdateRule {
 public:
  explicit AdaptiveRule(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {}

  /// A subclass may override `step`, so only the exact types count.
  bool applies() const { return is_rmsprop() || typeid(*optimizer_) == typeid(torch::optim::Adagrad); }

  /// Their checkpoints may hold archives, which have whole parameters.
  bool is_elementwise() const override { return false; }

  void apply(const std::vector<Update>& updates) override {
    for (const Update& update : updates) {
      const torch::optim::OptimizerOptions& options = optimizer_->param_groups()[update.group].options();
      torch::optim::OptimizerParamState& state = state_for(update.parameter);
      if (is_rmsprop()) {
        step(update, static_cast<const torch::optim::RMSpropOptions&>(options), static_cast<RMSpropState&>(state));
      } else {
        step(update, static_cast<const torch::optim::AdagradOptions&>(options), static_cast<AdagradState&>(state));
      }
    }
  }

  void visit_options(std::size_t group, OptionVisitor visit) override {
    visit_known_options(optimizer_->param_groups()[group].options(), visit);
  }

  [[gnu::cold]] Values state_of(const at::Tensor& parameter) const override {
    const auto found = optimizer_->state().find(parameter.unsafeGetTensorImpl());
    if (found == optimizer_->state().end() || !found->second) return {};
    const StateFields fields = fields_of(*found->second);
    Values values{{"step", *fields.step}};
    for (const auto& [name, tensor] : fields.tensors) {
      if (tensor->defined()) values[name] = *tensor;
    }
    return values;
  }

  [[gnu::cold]] void set_state(const at::Tensor& parameter, const Values& values) override {
    if (values.empty()) {
      optimizer_->state().erase(parameter.unsafeGetTensorImpl());
      return;
    }
    const StateFields fields = fields_of(state_for(parameter));
    *fields.step = values.at("step").toInt();
    for (const auto& [name, tensor] : fields.tensors)
      *tensor = values.contains(name) ? values.at(name).toTensor() : at::Tensor();
  }

 private:
  using RMSpropState = torch::optim::RMSpropParamState;
  using AdagradState = torch::optim::AdagradParamState;

  /// Points into a parameter's state.
  struct StateFields {
    std::int64_t* step;
    std::vector<std::pair<const char*, at::Tensor*>> tensors;
  };

  bool is_rmsprop() const { return typeid(*optimizer_) == typeid(torch::optim::RMSprop); }

  StateFields fields_of(torch::optim::OptimizerParamState& state) const {
    if (!is_rmsprop()) {
      auto& adagrad = static_cast<AdagradState&>(state);
      return {&adagrad.step(), {{"sum", &adagrad.sum()}}};
    }
    auto& rmsprop = static_cast<RMSpropState&>(state);
    return {&rmsprop.step(),
            {{"square_avg", &rmsprop.square_avg()},
             {"momentum_buffer", &rmsprop.momentum_buffer()},
             {"grad_avg", &rmsprop.grad_avg()}}};
  }

  torch::optim::OptimizerParamState& state_for(const at::Tensor& parameter) {
    auto& kept = optimizer_->state()[parameter.unsafeGetTensorImpl()];
    if (!kept && is_rmsprop()) kept.reset(new RMSpropState());
    if (!kept) kept.reset(new AdagradState());
    return *kept;
  }

  /// The order in memory decides how a vectorised kernel rounds, so a loaded tensor takes up the weight's.
  static const at::Tensor& prepared(at::Tensor& moment, const at::Tensor& weight, double start = 0) {
    if (!moment.defined()) moment = at::full_like(weight, start);
    if (moment.strides() != weight.strides()) moment = at::empty_like(weight).copy_(moment);
    return moment;
  }

  static at::Tensor decayed_gradient(const Update& update, double weight_decay) {
    return weight_decay != 0 ? update.gradient.add(update.weight, weight_decay) : update.gradient;
  }

  static void step(const Update& update, const torch::optim::RMSpropOptions& options, RMSpropState& state) {
    const at::Tensor& weight = update.weight;
    const at::Tensor gradient = decayed_gradient(update, options.weight_decay());
    const double alpha = options.alpha();
    ++state.step();
    at::Tensor variance = prepared(state.square_avg(), weight).mul_(alpha).addcmul_(gradient, gradient, 1 - alpha);
    if (options.centered()) {
      const at::Tensor mean = prepared(state.grad_avg(), weight).mul_(alpha).add_(gradient, 1 - alpha);
      variance = variance.addcmul(mean, mean, -1);
    }
    const at::Tensor spread = variance.sqrt().add_(options.eps());
    if (options.momentum() > 0) {
      const at::Tensor velocity = prepared(state.momentum_buffer(), weight).mul_(options.momentum());
      weight.add_(velocity.addcdiv_(gradient, spread), -options.lr());
    } else {
      weight.addcdiv_(gradient, spread, -options.lr());
    }
  }

  static void step(const Update& update, const torch::optim::AdagradOptions& options, AdagradState& state) {
    const at::Tensor gradient = decayed_gradient(update, options.weight_decay());
    const double rate = options.lr() / (1 + static_cast<double>(state.step()++) * options.lr_decay());
    const at::Tensor sum = prepared(state.sum(), update.weight, options.initial_accumulator_value());
    update.weight.addcdiv_(gradient, sum.addcmul_(gradient, gradient).sqrt().add_(options.eps()), -rate);
  }

  torch::optim::Optimizer* optimizer_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
