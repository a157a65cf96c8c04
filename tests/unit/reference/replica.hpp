// All that one rank holds. Only the model's tensors ever change in place, so a copy needs to clone nothing else.
#pragma once

#include <span>

#include "gradient.hpp"
#include "update.hpp"

namespace reference {

struct Outcome {
  Sums sums;  // The first sweep's, over the sharing ranks.
  double grad_norm = 0;
  std::int64_t ranks = 1;
  bool skipped = false;
};

struct Replica {
  Model model;
  Tensors exact = {};  // The weights in double, before they are rounded to the model's type.
  std::vector<Moments> moments = {};
  Tensors averages = {};  // Ema's: the weights, and then the buffers.
  Tensors residuals = {};
  Tensors projections = {};
  LossScale loss_scale = {};
  bool ran = false;  // Whether it has run a batch since its buffers were last copied to all ranks.
  Outcome outcome = {};

  Replica clone() const {
    Replica copy = *this;
    copy.model = model.clone();
    return copy;
  }

  void set_weight(std::size_t i, const Tensor& value) {
    exact[i] = value;
    model.weights[i].detach().copy_(value);
  }

  void forget_low_bits() {
    exact.clear();
    for (const Tensor& weight : model.weights) exact.push_back(in_double(weight));
  }

  /// What Ema averages.
  Tensors weights_and_buffers() const {
    Tensors all = exact;
    for (const Tensor& buffer : model.buffers) all.push_back(in_double(buffer));
    return all;
  }

  void take_buffers(const Model& from, const Policies& policies) {
    for (std::size_t i = 0; i < model.buffers.size(); ++i) {
      if (i != cache_buffer || !policies.local_buffers) model.buffers[i].copy_(from.buffers[i]);
    }
  }
};

using Group = std::span<Replica>;

/// The mean over a group of element `i` of one of the replicas' lists.
inline Tensor mean_of(Group group, Tensors Replica::* list, std::size_t i) {
  Tensor sum = torch::zeros_like((group[0].*list)[i]);
  for (const Replica& replica : group) sum += (replica.*list)[i];
  return sum / std::ssize(group);
}

}  // namespace reference
