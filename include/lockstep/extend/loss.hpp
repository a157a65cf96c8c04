// What a loss returns, and what a step does.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// A number, or a tensor of one element.
struct Amount {
  Amount(at::Tensor value) : tensor(std::move(value)) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Amount(Number value) : number(static_cast<double>(value)) {}

  /// The count of a bare mean: 1 in a step, and the batch's rows in an evaluation.
  static Amount of_a_mean() {
    Amount one = 1;
    one.stated = false;
    return one;
  }

  at::Tensor tensor;
  double number = 0;
  bool stated = true;
};

}  // namespace detail

/// A named total and its count, as in `{"accuracy", correct, rows}`. Each is a number or a tensor of one element.
struct Metric {
  /// A mean over the batch, which counts as a bare loss does.
  Metric(std::string name, detail::Amount mean)
      : Metric(std::move(name), std::move(mean), detail::Amount::of_a_mean()) {}
  Metric(std::string name, detail::Amount total, detail::Amount count)
      : name(std::move(name)), total(std::move(total)), count(std::move(count)) {}
  Metric(std::string name, std::pair<detail::Amount, detail::Amount> sum)
      : Metric(std::move(name), std::move(sum.first), std::move(sum.second)) {}

  std::string name;
  detail::Amount total;
  detail::Amount count;
};

/// A batch's summed loss, and how many things it sums. The step divides once, by the counts of all batches and ranks.
struct LossSum {
  at::Tensor total;
  detail::Amount count = detail::Amount::of_a_mean();
  std::vector<Metric> metrics = {};
};

/// Tensors are scalars on the models' device, and cover the sharing ranks.
struct StepResult {
  at::Tensor loss;  // NaN if the counts sum to zero.
  std::map<std::string, at::Tensor> metrics;
  at::Tensor grad_norm;  // Before clipping. Undefined unless a policy needs it.
  double count = 0;
  int ranks = 1;  // How many ranks all this covers.
  bool skipped = false;
  bool averaged = false;
};

}}  // namespace lockstep::LOCKSTEP_ABI
