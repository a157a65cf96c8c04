// Optimizers as users write them, around one of LibTorch's.
#pragma once

#include <lockstep/lockstep.hpp>

namespace custom {

/// Halves the gradient before it steps, so that a trainer that passes over its `step` gets other weights.
template <class Base>
struct Halving : Base, lockstep::PerParameterStep {
  using Base::Base;

  torch::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    for (auto& group : this->param_groups()) {
      for (const torch::Tensor& weight : group.params()) {
        if (weight.grad().defined()) weight.mutable_grad() = weight.grad() / 2;
      }
    }
    return Base::step(closure);
  }
};

/// Forwards `step`, `save` and `load`. All state is the inner optimizer's, where a trainer cannot see it.
template <class Inner>
struct Delegating : torch::optim::Optimizer, lockstep::PerParameterStep {
  template <class Parameters, class Options>
  Delegating(const Parameters& parameters, const Options& options)
      : Optimizer(parameters, std::make_unique<Options>(options)), inner(parameters, options) {}

  torch::Tensor step(LossClosure closure = nullptr) override {
    copy_rates(*this, inner);
    return inner.step(closure);
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    copy_rates(*this, inner);
    inner.save(archive);
  }

  void load(torch::serialize::InputArchive& archive) override {
    if (forgets_before_loading) inner.state().clear();
    inner.load(archive);
    copy_rates(inner, *this);
  }

  mutable Inner inner;
  bool forgets_before_loading = true;  // LibTorch's `load` keeps the state that the archive does not replace.

 private:
  static void copy_rates(const Optimizer& from, Optimizer& to) {
    for (std::size_t i = 0; i < from.param_groups().size(); ++i)
      to.param_groups()[i].options().set_lr(from.param_groups()[i].options().get_lr());
  }
};

}  // namespace custom
