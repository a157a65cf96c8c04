// A pass in a few numbers, and how far those of two passes may differ.
#pragma once

#include <cmath>
#include <string>

#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/step/loss_totals.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// By name. A figure that the host computed is a double, and must come out the same. One that the
/// device computed is a tensor, and may differ by rounding, since some kernels add up in no fixed order.
[[gnu::cold]] inline Values figures_of_forward(const LossSum& loss, const NamedTensors& buffers) {
  const PlainMath plain;
  Values figures;
  const auto add = [&](const std::string& name, const Amount& amount) {
    const double value = sum_of(amount, name.c_str()).read();
    figures[name] = amount.tensor.defined() ? c10::IValue(at::scalar_tensor(value, at::kDouble)) : c10::IValue(value);
  };
  add("the loss", loss.total);
  add("the loss's count", loss.count);
  for (std::size_t i = 0; i < loss.metrics.size(); ++i) {
    const std::string name = text({"the metric ", loss.metrics[i].name, " (number ", i, ")"});
    add(name, loss.metrics[i].total);
    add(name + "'s count", loss.metrics[i].count);
  }
  for (const NamedTensor& buffer : buffers) {
    const at::Tensor real = buffer.tensor.is_complex() ? buffer.tensor.abs() : buffer.tensor;
    add("the sum of magnitudes in the buffer " + buffer.name, real.to(at::kDouble).abs().sum());
  }
  return figures;
}

[[gnu::cold]] inline Values figures_of_backward(const Tensors& gradients, double seed) {
  const PlainMath plain;
  Tensors used;
  for (const at::Tensor& gradient : gradients) {
    if (gradient.defined()) used.push_back(gradient);
  }
  Values figures{{"the number of parameters in use", static_cast<double>(used.size())}};
  figures["the norm of the gradient"] = total_norm(used).cpu() / seed;
  return figures;
}

/// How far, relative to their size, rounding may part two results of a pass that computes in `type`.
inline double rounding_allowance(at::ScalarType type) {
  if (type == at::kDouble) return 1e-9;
  return type == at::kFloat ? 1e-4 : 1e-2;
}

/// Empty if there is none.
[[gnu::cold]] inline std::string difference_in_figures(const Values& replayed, const Values& plain, double allowance) {
  const auto number = [](const c10::IValue& figure) {
    return figure.isTensor() ? figure.toTensor().item<double>() : figure.toDouble();
  };
  for (const auto& [name, figure] : plain) {
    if (!replayed.contains(name)) return text({"Capture's replay lacks ", name});
    const double got = number(replayed.at(name));
    const double wanted = number(figure);
    const bool same = got == wanted || (!std::isfinite(got) && !std::isfinite(wanted));
    const bool close = std::abs(got - wanted) <= allowance * std::min(std::abs(got), std::abs(wanted));
    if (same || (figure.isTensor() && close)) continue;
    return text({"Capture's replay gives ", got, " for ", name, ", but a plain pass gives ", wanted});
  }
  for (const auto& [name, figure] : replayed) {
    if (!plain.contains(name)) return text({"Capture's replay gives ", name, ", but a plain pass does not"});
  }
  return {};
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
