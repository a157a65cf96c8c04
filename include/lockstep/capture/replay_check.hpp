// Compares a replay with a plain pass, since a graph holds the host's values as they were when it was recorded.
#pragma once

#include <array>
#include <cmath>
#include <string>

#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/step/loss_totals.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Which replays of one shape are checked: all in its first 32 steps, and then one after each gap. A gap is prime and
/// is used 32 times running, so a loss that does something else on every nth step, for n up to 32, is met within n
/// checks.
class CheckCalendar {
 public:
  explicit CheckCalendar(std::int64_t first_step = 0) : first_step_(first_step) {}

  /// Call it once for each replay.
  bool due(std::int64_t step) {
    if (step - first_step_ < run_length) return true;
    if (++since_check_ < gaps[checks_ / run_length % gaps.size()]) return false;
    since_check_ = 0;
    ++checks_;
    return true;
  }

 private:
  static constexpr std::int64_t run_length = 32;
  static constexpr std::array<std::int64_t, 4> gaps{53, 97, 79, 89};

  std::int64_t first_step_;
  std::int64_t since_check_ = 0;
  std::int64_t checks_ = 0;
};

/// Empties each `.grad`, and later puts it back with its values, since it may lie in memory that a replay reuses.
class GradientsAside : Immovable {
 public:
  explicit GradientsAside(const NamedTensors& parameters) : parameters_(parameters) {
    for (const NamedTensor& each : parameters) {
      const at::Tensor& gradient = gradients_.emplace_back(std::exchange(each.tensor.mutable_grad(), at::Tensor()));
      values_.push_back(gradient.defined() ? gradient.clone() : gradient);
    }
  }
  ~GradientsAside() {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (gradients_[i].defined()) gradients_[i].variable_data().copy_(values_[i]);
      parameters_[i].tensor.mutable_grad() = gradients_[i];
    }
  }

 private:
  const NamedTensors& parameters_;
  Tensors gradients_;
  Tensors values_;
};

/// A pass in a few numbers, by name. One that the host computed is a double, and must come out the same. One that the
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
