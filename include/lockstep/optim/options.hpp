// The options of LibTorch's optimizers, as named numbers.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using OptionVisitor = c10::function_ref<void(const char*, double&)>;

inline void visit_flag(const char* name, bool& flag, OptionVisitor visit) {
  double number = flag ? 1 : 0;
  visit(name, number);
  flag = number != 0;
}

template <class AdamOptions>
void visit_adam_options(AdamOptions& adam, OptionVisitor visit) {
  visit("lr", adam.lr());
  visit("weight_decay", adam.weight_decay());
  visit("beta1", std::get<0>(adam.betas()));
  visit("beta2", std::get<1>(adam.betas()));
  visit_flag("amsgrad", adam.amsgrad(), visit);
  visit("eps", adam.eps());
}

/// Calls `visit(name, value)` for each option, and keeps what it leaves there. Returns false, having visited nothing,
/// for options of a type that is not LibTorch's.
inline bool visit_known_options(torch::optim::OptimizerOptions& options, OptionVisitor visit) {
  if (auto* adamw = dynamic_cast<torch::optim::AdamWOptions*>(&options)) {
    visit_adam_options(*adamw, visit);
  } else if (auto* adam = dynamic_cast<torch::optim::AdamOptions*>(&options)) {
    visit_adam_options(*adam, visit);
  } else if (auto* sgd = dynamic_cast<torch::optim::SGDOptions*>(&options)) {
    visit("lr", sgd->lr());
    visit("weight_decay", sgd->weight_decay());
    visit("momentum", sgd->momentum());
    visit("dampening", sgd->dampening());
    visit_flag("nesterov", sgd->nesterov(), visit);
  } else if (auto* rmsprop = dynamic_cast<torch::optim::RMSpropOptions*>(&options)) {
    visit("lr", rmsprop->lr());
    visit("weight_decay", rmsprop->weight_decay());
    visit("alpha", rmsprop->alpha());
    visit("eps", rmsprop->eps());
    visit("momentum", rmsprop->momentum());
    visit_flag("centered", rmsprop->centered(), visit);
  } else if (auto* adagrad = dynamic_cast<torch::optim::AdagradOptions*>(&options)) {
    visit("lr", adagrad->lr());
    visit("weight_decay", adagrad->weight_decay());
    visit("lr_decay", adagrad->lr_decay());
    visit("initial_accumulator_value", adagrad->initial_accumulator_value());
    visit("eps", adagrad->eps());
  } else {
    return false;
  }
  return true;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
