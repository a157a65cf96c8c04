// PowerSGD, with a residual on each rank.
#pragma once

#include "replica.hpp"

namespace reference {

inline void start_power_sgd(Replica& replica, const Settings& settings) {
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(0);
  replica.residuals.clear();
  replica.projections.clear();
  for (const Tensor& weight : replica.exact) {
    const Tensor q = weight.dim() < 2
                         ? Tensor()
                         : torch::randn({weight[0].numel(), settings.power_rank}, generator, torch::kFloat64);
    replica.residuals.push_back(torch::zeros_like(weight));
    replica.projections.push_back(q.defined() ? q.to(weight.device()) : q);
  }
}

/// Replaces the large matrices of `gradients` with their approximations. `own` has each rank's part of the sums.
inline void apply_power_sgd(Group group, std::span<const Sums> own, double count, const Settings& settings,
                            Tensors& gradients) {
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined() || gradients[i].dim() < 2) continue;
    const std::int64_t n = gradients[i].size(0), m = gradients[i].numel() / n;
    if ((n + m) * settings.power_rank * settings.min_ratio >= n * m) continue;

    const Tensor matrix = (gradients[i] + mean_of(group, &Replica::residuals, i)).reshape({n, m});
    const Tensor p = std::get<0>(torch::linalg_qr(matrix.mm(group[0].projections[i])));
    const Tensor q = matrix.t().mm(p);
    gradients[i] = p.mm(q.t()).view(gradients[i].sizes());
    for (std::size_t rank = 0; rank < group.size(); ++rank) {
      Tensor& residual = group[rank].residuals[i];
      if (own[rank].gradients[i].defined()) residual = residual + own[rank].gradients[i] * std::ssize(group) / count;
      residual = residual - gradients[i];
      group[rank].projections[i] = q;
    }
  }
}

}  // namespace reference
