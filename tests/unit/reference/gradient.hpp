// A window's gradient by plain autograd, and SAM's move along it.
#pragma once

#include <ATen/autocast_mode.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "model.hpp"

namespace reference {

/// Totals and counts, which add up over batches and ranks.
struct Sums {
  Tensors gradients;  // By weight, in double; undefined for a weight that nothing used.
  double total = 0;
  double count = 0;
  double branch_rows = 0;
  double branch_batches = 0;

  void add_gradient(std::size_t i, const Tensor& part) {
    if (part.defined()) gradients[i] = gradients[i].defined() ? gradients[i] + part : part;
  }

  void add_batch(const Sample& sample, const Tensor& its_total) {
    total += its_total.item<double>();
    count += static_cast<double>(sample.rows());
    branch_rows += sample.takes_branch ? static_cast<double>(sample.rows()) : 0;
    branch_batches += sample.takes_branch ? 1 : 0;
  }

  void take_gradients(const Model& model) {
    for (std::size_t i = 0; i < model.weights.size(); ++i) {
      const Tensor gradient = std::exchange(model.weights[i].mutable_grad(), Tensor());
      if (gradient.defined()) add_gradient(i, in_double(gradient).to_dense());
    }
  }

  double norm() const {
    double squares = 0;
    for (const Tensor& gradient : gradients) squares += gradient.defined() ? gradient.square().sum().item<double>() : 0;
    return std::sqrt(squares);
  }
};

inline Sums add_up(std::span<const Sums> parts) {
  Sums sum{Tensors(parts[0].gradients.size())};
  for (const Sums& part : parts) {
    for (std::size_t i = 0; i < sum.gradients.size(); ++i) sum.add_gradient(i, part.gradients[i]);
    sum.total += part.total;
    sum.count += part.count;
    sum.branch_rows += part.branch_rows;
    sum.branch_batches += part.branch_batches;
  }
  return sum;
}

/// Calls `forward` under autocast to `type`, or plainly if that is `Undefined`.
inline Tensor under_autocast(at::Device device, torch::Dtype type, c10::function_ref<Tensor()> forward) {
  if (type == torch::Dtype::Undefined) return forward();
  const torch::Dtype before = at::autocast::get_autocast_dtype(device.type());
  at::autocast::set_autocast_dtype(device.type(), type);
  at::autocast::set_autocast_enabled(device.type(), true);
  Tensor result = forward();
  at::autocast::set_autocast_enabled(device.type(), false);
  at::autocast::set_autocast_dtype(device.type(), before);
  at::autocast::clear_cache();
  return result;
}

/// Runs the batches of a window. In training, that moves the model's buffers.
inline Sums sweep(const Model& model, const Window& window, torch::Dtype autocast, bool training = true) {
  Sums sums{Tensors(model.weights.size())};
  for (const Sample& sample : window) {
    const Tensor total = under_autocast(sample.x.device(), autocast, [&] { return model.total(sample, training); });
    sums.add_batch(sample, total);
    if (!training || !total.requires_grad()) continue;
    total.backward();
    sums.take_gradients(model);
  }
  return sums;
}

/// Adds the i-th batches, as one graph through all the ranks that have one.
inline void add_joint_pass(std::span<const Model> models, std::span<const Window> windows, std::size_t i,
                           std::span<Sums> sums) {
  Tensors layers;
  for (std::size_t rank = 0; rank < models.size(); ++rank) {
    if (i < windows[rank].size()) layers.push_back(models[rank].first_layer(windows[rank][i]));
  }
  const Tensor all = torch::cat(layers);
  Tensor together = torch::zeros({}, all.options());
  std::int64_t offset = 0;
  for (std::size_t rank = 0; rank < models.size(); ++rank) {
    if (i >= windows[rank].size()) continue;
    const Sample& sample = windows[rank][i];
    const Tensor own = models[rank].normalise(all, /*training=*/true).narrow(0, offset, sample.rows());
    const Tensor total = models[rank].total(sample, /*training=*/true, own + Model::context(all));
    sums[rank].add_batch(sample, total);
    together = together + total;
    offset += sample.rows();
  }
  if (together.requires_grad()) together.backward();
  for (std::size_t rank = 0; rank < models.size(); ++rank) sums[rank].take_gradients(models[rank]);
}

/// The lowest of the ranks that have the most batches.
inline std::size_t busiest(std::span<const Window> windows) {
  return std::ranges::max_element(windows, {}, &Window::size) - windows.begin();
}

/// A sweep of each of the ranks that share a gradient.
inline std::vector<Sums> sweep_all(std::span<const Model> models, std::span<const Window> windows,
                                   const Policies& policies) {
  const bool joint = policies.cross_rank && !models[0].tiny();
  std::vector<Sums> sums;
  for (std::size_t rank = 0; rank < models.size(); ++rank)
    sums.push_back(sweep(models[rank], joint ? Window() : windows[rank], policies.autocast));
  for (std::size_t i = 0; joint && i < windows[busiest(windows)].size(); ++i) add_joint_pass(models, windows, i, sums);
  return sums;
}

/// A copy of the model at `w + rho * g / |g|`, or if adaptive at `w + rho * w² g / |w g|`.
inline Model perturbed(const Model& model, const Sums& along, const Settings& settings) {
  Model moved = model.clone();
  Sums scaled = along;
  const auto size = [&](std::size_t i) {
    return settings.adaptive ? in_double(model.weights[i]).abs() : torch::ones_like(along.gradients[i]);
  };
  for (std::size_t i = 0; i < model.weights.size(); ++i) {
    if (along.gradients[i].defined()) scaled.gradients[i] = size(i) * along.gradients[i] / along.count;
  }
  const double length = settings.rho / (scaled.norm() + 1e-12);
  for (std::size_t i = 0; i < model.weights.size(); ++i) {
    if (along.gradients[i].defined()) moved.weights[i].detach().add_(size(i) * scaled.gradients[i] * length);
  }
  return moved;
}

}  // namespace reference
