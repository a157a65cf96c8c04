// What the update rules of LibTorch's optimizers have in common: the state stays where the optimizer keeps it.
#pragma once

#include <array>
#include <typeinfo>

#include "lockstep/extend/update_rule.hpp"
#include "lockstep/optim/options.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// All tensors of one parameter must have the same order in memory: the fused kernels walk it raw, and for the others
/// it decides how they round.
inline bool same_memory_order(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.device() == b.device() &&
         (a.is_contiguous() ? b.is_contiguous() : a.strides() == b.strides());
}

class StockRule : public UpdateRule {
 public:
  enum class Kind : std::uint8_t { none, sgd, adam, adamw, rmsprop, adagrad };

  /// A subclass may override `step`, so only the exact types count.
  static Kind kind_of(const torch::optim::Optimizer& optimizer) {
    if (typeid(optimizer) == typeid(torch::optim::SGD)) return Kind::sgd;
    if (typeid(optimizer) == typeid(torch::optim::Adam)) return Kind::adam;
    if (typeid(optimizer) == typeid(torch::optim::AdamW)) return Kind::adamw;
    if (typeid(optimizer) == typeid(torch::optim::RMSprop)) return Kind::rmsprop;
    return typeid(optimizer) == typeid(torch::optim::Adagrad) ? Kind::adagrad : Kind::none;
  }

  explicit StockRule(torch::optim::Optimizer& optimizer) : optimizer_(optimizer), kind_(kind_of(optimizer)) {}

  void visit_options(std::size_t group, OptionVisitor visit) final {
    visit_known_options(optimizer_.param_groups()[group].options(), visit);
  }

  [[gnu::cold]] Values state_of(const at::Tensor& parameter) const final {
    const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
    if (found == optimizer_.state().end() || !found->second) return {};
    const State state = fields_of(*found->second);
    Values values;
    if (state.step) values["step"] = *state.step;
    for (std::size_t k = 0; k < state.moments.size() && state.moments[k]; ++k) {
      if (state.moments[k]->defined()) values[state.names[k]] = *state.moments[k];
    }
    return values;
  }

  [[gnu::cold]] void set_state(const at::Tensor& parameter, const Values& values) final {
    if (values.empty()) {
      optimizer_.state().erase(parameter.unsafeGetTensorImpl());
      return;
    }
    const State state = state_for(parameter);
    if (state.step) *state.step = values.contains("step") ? values.at("step").toInt() : 0;
    for (std::size_t k = 0; k < state.moments.size() && state.moments[k]; ++k)
      *state.moments[k] = values.contains(state.names[k]) ? values.at(state.names[k]).toTensor() : at::Tensor();
  }

 protected:
  /// Points into a parameter's state, whichever optimizer has it.
  struct State {
    std::array<const char*, 3> names{};
    std::array<at::Tensor*, 3> moments{};  // Null past the last.
    std::int64_t* step = nullptr;          // SGD has none.
  };

  State state_for(const at::Tensor& parameter) {
    auto& kept = optimizer_.state()[parameter.unsafeGetTensorImpl()];
    if (!kept) kept.reset(new_state());
    return fields_of(*kept);
  }

  /// Returns the moment, made like the weight. A load or the user may have put another there since the last step.
  static const at::Tensor& prepare(at::Tensor& moment, const at::Tensor& weight, double start = 0) {
    if (!moment.defined()) moment = at::full_like(weight, start);
    if (moment.sizes() != weight.sizes())
      fail({"the optimizer has state of ", shape_of(moment), " for weights of ", shape_of(weight)});
    if (!same_memory_order(weight, moment)) moment = at::empty_like(weight).copy_(moment);
    return moment;
  }

  template <class Options>
  const Options& options_as(std::size_t group) const {
    return static_cast<const Options&>(optimizer_.param_groups()[group].options());
  }

  torch::optim::Optimizer& optimizer_;
  Kind kind_;

 private:
  torch::optim::OptimizerParamState* new_state() const {
    if (kind_ == Kind::sgd) return new torch::optim::SGDParamState();
    if (kind_ == Kind::adam) return new torch::optim::AdamParamState();
    if (kind_ == Kind::adamw) return new torch::optim::AdamWParamState();
    if (kind_ == Kind::rmsprop) return new torch::optim::RMSpropParamState();
    return new torch::optim::AdagradParamState();
  }

  State fields_of(torch::optim::OptimizerParamState& state) const {
    const auto of_adam = [](auto& adam) {
      return State{{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
                   {&adam.exp_avg(), &adam.exp_avg_sq(), &adam.max_exp_avg_sq()},
                   &adam.step()};
    };
    if (kind_ == Kind::adam) return of_adam(static_cast<torch::optim::AdamParamState&>(state));
    if (kind_ == Kind::adamw) return of_adam(static_cast<torch::optim::AdamWParamState&>(state));
    if (kind_ == Kind::sgd)
      return {{"momentum_buffer"}, {&static_cast<torch::optim::SGDParamState&>(state).momentum_buffer()}};
    if (kind_ == Kind::adagrad) {
      auto& adagrad = static_cast<torch::optim::AdagradParamState&>(state);
      return {{"sum"}, {&adagrad.sum()}, &adagrad.step()};
    }
    auto& rmsprop = static_cast<torch::optim::RMSpropParamState&>(state);
    return {{"square_avg", "momentum_buffer", "grad_avg"},
            {&rmsprop.square_avg(), &rmsprop.momentum_buffer(), &rmsprop.grad_avg()},
            &rmsprop.step()};
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
