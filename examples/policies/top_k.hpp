// A Codec of one's own: each rank sends only the largest part of its gradient, and keeps the rest for later.
#pragma once

#include <cmath>
#include <lockstep/lockstep.hpp>

struct TopK {
  double density = 0.01;  // The fraction of each tensor that is sent.
  lockstep::RunState<lockstep::ErrorFeedback> feedback = {};

  static constexpr lockstep::Declaration declaration{
      .name = "TopK", .slot = lockstep::Slot::wire, .hooks = {.save = true, .load = true}};

  void fields(lockstep::Fields& field) { field("density", density).above(0).between(0, 1); }

  void reduce(const lockstep::Step& step, const lockstep::NamedTensors& gradients) {
    const lockstep::Group group = step.sharing_ranks();
    const lockstep::Tensors unsent = feedback.corrected(step, gradients);
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const torch::Tensor flat = unsent[i].view(-1);
      const auto k = static_cast<std::int64_t>(std::ceil(density * static_cast<double>(flat.numel())));
      const torch::Tensor largest = std::get<1>(flat.abs().topk(k));
      const torch::Tensor indices = largest.repeat({group.size(), 1});  // A row for each rank.
      const torch::Tensor values = flat.index_select(0, largest).repeat({group.size(), 1});
      flat.index_fill_(0, largest, 0);

      group.all_gather(indices.view(-1), "top-k's indices").wait();
      group.all_gather(values.view(-1), "top-k's values").wait();
      const torch::Tensor sum = gradients[i].tensor.view(-1).zero_();
      for (int member = 0; member < group.size(); ++member) sum.index_add_(0, indices[member], values[member]);
    }
  }

  void conclude(bool applied) { feedback.conclude(applied); }
  lockstep::Values save(const lockstep::Step&) const { return feedback.save(); }
  void load(const lockstep::Step&, const lockstep::Values& values) { feedback.load(values); }
};
