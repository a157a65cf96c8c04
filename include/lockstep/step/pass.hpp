// A pass: a forward and its backward, under one set of guards. There is no other way to either.
#pragma once

#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <optional>

#include "lockstep/comm/joint_pass.hpp"
#include "lockstep/step/parts.hpp"
#include "lockstep/step/pass_guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Seeded like a mean, a large total does not overflow 16-bit paths. A power of two changes no digit.
inline double seed_for(double count, double loss_scale) {
  return loss_scale * (count > 1 ? std::exp2(-std::ceil(std::log2(count))) : 1);
}

inline void seeded_backward(const at::Tensor& total, double seed) {
  total.backward(seed == 1 ? at::Tensor() : at::ones_like(total).mul_(seed));
}

class Pass : Immovable {
 public:
  /// The buckets receive the total's gradient over `unit`. The ranks in `together`, if given, run this pass jointly.
  Pass(TrainerParts& parts, Reducer& reducer, double unit, Communicator* together)
      : parts_(parts), reducer_(reducer), unit_(unit), frozen_(parts.registry), in_loss_(parts.job.in_loss) {
    if (together) joint_.emplace(*together, parts.labels.of("the end of the loss"));
  }

  /// Returns the loss's count.
  double forward(std::size_t batch) {
    const Phase phase("lockstep::forward", parts_.timing.forward);
    const Passes& passes = parts_.step.passes;
    const auto guarded = [&](c10::function_ref<LossSum()> loss) {
      const at::AutoGradMode grad_mode(true);
      const AutocastGuard autocast(parts_.policies.settings().autocast, parts_.layout.device().type());
      return loss();
    };
    const auto run = [&] {
      loss_ = passes.capture ? passes.capture->forward(batch, guarded) : guarded([&] { return passes.forward(batch); });
    };
    if (batch == 0 && parts_.job.size() > 1) {
      parts_.spot_checks.watch_forward(parts_.layout.device(), run);
    } else {
      run();
    }
    return count_ = count_of(loss_);
  }

  const LossSum& loss() const { return loss_; }

  /// With `reduces`, full buckets may leave while it runs.
  void backward(bool reduces) {
    const Phase phase("lockstep::backward", parts_.timing.backward);
    Collector& collector = parts_.gradients.collector();
    collector.gather(reducer_, 1 / unit_);  // From any backward that the loss ran itself.
    if (joint_) return backward_jointly(*joint_);
    const double seed = seed_for(count_, parts_.policies.settings().loss_scale);
    const double factor = 1 / (seed * unit_);
    const bool send_early = reduces && reducer_.sends_early(parts_.layout.device());
    if (PassCapture* const capture = parts_.step.passes.capture) {
      collector.collect_given(reducer_, factor, send_early, capture->backward(seed));
    } else if (loss_.total.requires_grad()) {
      collector.collect(reducer_, factor, send_early, [&] { seeded_backward(loss_.total, seed); });
    }
  }

 private:
  /// The ranks' gradients mix on the way, so all take one seed. No bucket leaves, since it could cross an exchange.
  void backward_jointly(JointPass& joint) {
    std::vector<double> means{count_, parts_.policies.settings().loss_scale};
    joint.end_forward(means);
    const double seed = seed_for(means[0], means[1]);
    Tensors roots, seeds;
    for (const at::Tensor& root : {loss_.total, joint.token}) {
      if (!root.defined() || !root.requires_grad()) continue;
      roots.push_back(root);
      seeds.push_back(at::ones_like(root).mul_(seed));
    }
    if (roots.empty()) return;
    parts_.gradients.collector().collect(reducer_, 1 / (seed * unit_), /*send_early=*/false,
                                         [&] { torch::autograd::backward(roots, seeds); });
  }

  TrainerParts& parts_;
  Reducer& reducer_;
  double unit_;
  FrozenGuard frozen_;
  FlagGuard in_loss_;
  std::optional<JointPass> joint_;
  LossSum loss_;
  double count_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
