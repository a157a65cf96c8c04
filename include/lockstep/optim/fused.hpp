// The update rules of stock SGD, Adam and AdamW: ATen's fused kernels, with the state where the optimizer keeps it.
#pragma once

#include <array>
#include <memory>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include "lockstep/extend/update_rule.hpp"
#include "lockstep/optim/options.hpp"
#include "lockstep/parameters/tensor_lists.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The kernels walk raw memory, so all tensors of one parameter must have the same order there.
inline bool same_memory_order(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.device() == b.device() &&
         (a.is_contiguous() ? b.is_contiguous() : a.strides() == b.strides());
}

class FusedRule final : public UpdateRule {
 public:
  enum class Kind : std::uint8_t { none, sgd, adam, adamw };

  /// A subclass may override `step`, so only the exact types count.
  static Kind kind_of(const torch::optim::Optimizer& optimizer) {
    if (typeid(optimizer) == typeid(torch::optim::SGD)) return Kind::sgd;
    if (typeid(optimizer) == typeid(torch::optim::Adam)) return Kind::adam;
    return typeid(optimizer) == typeid(torch::optim::AdamW) ? Kind::adamw : Kind::none;
  }

  explicit FusedRule(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer), kind_(kind_of(optimizer)) {}

  Kind kind() const { return kind_; }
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
      for (std::size_t k = 0; k < moments; ++k) conform(*state.moments[k], update.weight);
      if (state.step) ++*state.step;
      if (update.weight.numel() == 0) continue;

      if (!call.takes(update.weight, options, first))
        run(std::exchange(call, Call{.options = options, .first = first}));
      call.add(update, state, moments);
    }
    run(call);
  }

  void visit_options(std::size_t group, OptionVisitor visit) override {
    visit_known_options(optimizer_->param_groups()[group].options(), visit);
  }

  [[gnu::cold]] Values state_of(const at::Tensor& parameter) const override {
    const auto found = optimizer_->state().find(parameter.unsafeGetTensorImpl());
    if (found == optimizer_->state().end() || !found->second) return {};
    const State state = fields_of(*found->second);
    Values values;
    if (state.step) values["step"] = *state.step;
    for (std::size_t k = 0; k < state.moments.size(); ++k) {
      if (state.moments[k] && state.moments[k]->defined()) values[moment_name(k)] = *state.moments[k];
    }
    return values;
  }

  [[gnu::cold]] void set_state(const at::Tensor& parameter, const Values& values) override {
    if (values.empty()) {
      optimizer_->state().erase(parameter.unsafeGetTensorImpl());
      return;
    }
    const State state = state_for(parameter);
    if (state.step) *state.step = values.contains("step") ? values.at("step").toInt() : 0;
    for (std::size_t k = 0; k < state.moments.size() && state.moments[k]; ++k) {
      *state.moments[k] = values.contains(moment_name(k)) ? values.at(moment_name(k)).toTensor() : at::Tensor();
    }
  }

 private:
  struct Options {
    double lr = 0, weight_decay = 0;
    double momentum = 0, dampening = 0;
    double beta1 = 0, beta2 = 0, eps = 0;
    bool nesterov = false, amsgrad = false;

    bool operator==(const Options&) const = default;
  };

  /// Points into a parameter's state, whichever optimizer has it.
  struct State {
    std::array<at::Tensor*, 3> moments{};  // Null past the last.
    std::int64_t* step = nullptr;          // SGD has none.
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
    const torch::optim::OptimizerOptions& options = optimizer_->param_groups()[group].options();
    if (kind_ == Kind::adam) return of_adam(static_cast<const torch::optim::AdamOptions&>(options));
    if (kind_ == Kind::adamw) return of_adam(static_cast<const torch::optim::AdamWOptions&>(options));
    const auto& sgd = static_cast<const torch::optim::SGDOptions&>(options);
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

  const char* moment_name(std::size_t index) const {
    return kind_ == Kind::sgd ? "momentum_buffer" : std::array{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}.at(index);
  }

  State fields_of(torch::optim::OptimizerParamState& state) const {
    const auto of_adam = [](auto& adam) {
      return State{{&adam.exp_avg(), &adam.exp_avg_sq(), &adam.max_exp_avg_sq()}, &adam.step()};
    };
    if (kind_ == Kind::adam) return of_adam(static_cast<torch::optim::AdamParamState&>(state));
    if (kind_ == Kind::adamw) return of_adam(static_cast<torch::optim::AdamWParamState&>(state));
    return {{&static_cast<torch::optim::SGDParamState&>(state).momentum_buffer()}};
  }

  State state_for(const at::Tensor& parameter) {
    auto& kept = optimizer_->state()[parameter.unsafeGetTensorImpl()];
    if (!kept && kind_ == Kind::sgd) kept.reset(new torch::optim::SGDParamState());
    if (!kept && kind_ == Kind::adam) kept.reset(new torch::optim::AdamParamState());
    if (!kept) kept.reset(new torch::optim::AdamWParamState());
    return fields_of(*kept);
  }

  /// The user may have put another tensor there since the last step.
  static void conform(at::Tensor& moment, const at::Tensor& weight) {
    if (!moment.defined()) moment = at::zeros_like(weight);
    if (moment.sizes() != weight.sizes()) {
      fail({"the optimizer has state of ", shape_of(moment), " for weights of ", shape_of(weight)});
    }
    if (!same_memory_order(weight, moment)) moment = at::empty_like(weight).copy_(moment);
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

  torch::optim::Optimizer* optimizer_;
  Kind kind_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
