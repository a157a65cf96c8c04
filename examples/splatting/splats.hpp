// A picture as a sum of coloured 2D Gaussians (Zhang et al., 2024).
#pragma once

#include <torch/torch.h>

#include <vector>

struct SplatsImpl : torch::nn::Module {
  /// The rows of each parameter for small, round splats of these colours.
  static std::vector<torch::Tensor> at(const torch::Tensor& points, const torch::Tensor& colours) {
    return {points.clone(), torch::full_like(points, -3), torch::zeros_like(points.select(1, 0)), colours.clone()};
  }

  explicit SplatsImpl(const std::vector<torch::Tensor>& rows)
      : centres(register_parameter("centres", rows[0])),
        log_sizes(register_parameter("log_sizes", rows[1])),
        angles(register_parameter("angles", rows[2])),
        colours(register_parameter("colours", rows[3])) {}

  /// The colour at each of `points`.
  torch::Tensor forward(const torch::Tensor& points) const {
    const std::vector<torch::Tensor> offset = (points.unsqueeze(1) - centres).unbind(2);
    const torch::Tensor along = offset[0] * angles.cos() + offset[1] * angles.sin();
    const torch::Tensor across = offset[1] * angles.cos() - offset[0] * angles.sin();
    const std::vector<torch::Tensor> sizes = log_sizes.exp().unbind(1);
    return torch::exp(-0.5 * ((along / sizes[0]).square() + (across / sizes[1]).square())).mm(colours);
  }

  /// How much colour each splat adds to the picture.
  torch::Tensor masses() const { return (log_sizes.sum(1).exp() * colours.abs().sum(1)).detach(); }

  torch::Tensor centres, log_sizes, angles, colours;
};
TORCH_MODULE(Splats);
