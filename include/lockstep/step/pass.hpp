// A pass: a forward and its backward, under one set of guards. There is no other way to either.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <optional>

#include "lockstep/comm/joint_pass.hpp"
#include "lockstep/replicas/spot_checks.hpp"
#include "lockstep/step/labels.hpp"
#include "lockstep/step/loss_totals.hpp"
#include "lockstep/step/passes.hpp"
#include "lockstep/step/timing.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Gradients flow through frozen models, but none is computed for their weights.
class FrozenGuard : Immovable {
 public:
  explicit FrozenGuard(const Registry& registry) {
    for (const NamedTensor& frozen : registry.frozen()) {
      if (frozen.tensor.requires_grad()) thawed_.push_back(frozen.tensor.set_requires_grad(false));
    }
  }
  ~FrozenGuard() {
    for (const at::Tensor& tensor : thawed_) tensor.set_requires_grad(true);
  }

 private:
  Tensors thawed_;
};

/// Autocast keeps the casts of weights, which go stale when the weights change, so none outlives a forward.
class AutocastGuard : Immovable {
 public:
  AutocastGuard(std::optional<at::ScalarType> type, at::DeviceType device)
      : device_(device), active_(type.has_value()) {
    at::autocast::clear_cache();
    if (!type) return;
    was_enabled_ = at::autocast::is_autocast_enabled(device);
    was_type_ = at::autocast::get_autocast_dtype(device);
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::set_autocast_dtype(device, *type);
  }
  ~AutocastGuard() {
    at::autocast::clear_cache();
    if (!active_) return;
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, was_type_);
  }

 private:
  at::DeviceType device_;
  bool active_;
  bool was_enabled_ = false;
  at::ScalarType was_type_ = at::kFloat;
};

/// Seeded like a mean, a large total does not overflow 16-bit paths. A power of two changes no digit.
inline double seed_for(double count, double loss_scale) {
  return loss_scale * (count > 1 ? std::exp2(-std::ceil(std::log2(count))) : 1);
}

inline void seeded_backward(const at::Tensor& total, double seed) {
  total.backward(seed == 1 ? at::Tensor() : at::ones_like(total).mul_(seed));
}

/// Those of a trainer's parts that its passes use.
struct PassParts {
  const PolicySet& policies;
  Registry& registry;
  const Weights& weights;
  Gradients& gradients;
  const Topology& topology;
  const Labels& labels;
  SpotChecks& spot_checks;
  Timing& timing;
};

class Pass : Immovable {
 public:
  /// The buckets receive the total's gradient over `unit`. The ranks in `together`, if given, run this pass jointly.
  Pass(const PassParts& parts, const Passes& window, double unit, Communicator* together)
      : parts_(parts), window_(window), unit_(unit), frozen_(parts.registry), in_loss_(parts.topology.job().in_loss) {
    if (together) joint_.emplace(*together, parts.labels.of("the end of the loss"));
  }

  /// Returns the loss's count.
  double forward(std::size_t batch) {
    const Phase phase("lockstep::forward", parts_.timing.forward);
    const auto guarded = [&](c10::function_ref<LossSum()> loss) {
      const at::AutoGradMode grad_mode(true);
      const AutocastGuard autocast(parts_.policies.settings().autocast, parts_.weights.device().type());
      return loss();
    };
    const std::optional<std::int64_t> rows = window_.rows ? window_.rows(batch) : std::nullopt;
    loss_ =
        window_.capture ? window_.capture->forward(batch, guarded) : guarded([&] { return window_.forward(batch); });
    root_ = loss_.total;
    count_ = count_of(loss_);
    if (window_.rows) weigh_by(rows);
    return count_;
  }

  const LossSum& loss() const { return loss_; }

  /// With `reduces`, full buckets may leave while it runs.
  void backward(bool reduces) {
    const Phase phase("lockstep::backward", parts_.timing.backward);
    Collector& collector = parts_.gradients.collector();
    collector.gather(weight_ / unit_);  // From any backward that the loss ran itself.
    if (joint_) return backward_jointly(*joint_);
    const double seed = seed_for(count_, parts_.policies.settings().loss_scale);
    const double factor = 1 / (seed * unit_);
    const bool send_early = reduces && parts_.gradients.reducer().sends_early(parts_.weights.device());
    if (window_.capture) {
      collector.collect_given(factor, send_early, window_.capture->backward(seed * weight_));
    } else if (root_.requires_grad()) {
      collector.collect(factor, send_early, [&] { seeded_backward(root_, seed * weight_); });
    }
  }

 private:
  [[gnu::cold]] void weigh_by(std::optional<std::int64_t> rows) {
    if (rows) {
      if (!loss_.count.stated) count_ = weight_ = static_cast<double>(*rows);
      loss_ = weigh_means(loss_, *rows);
    } else if (!loss_.count.stated) {
      fail({"a global_batch_size weighs a mean loss by its batch's rows, which are unclear here; return a LossSum"});
    }
  }

  /// The ranks' gradients mix on the way, so all take one seed. No bucket leaves, since it could cross an exchange.
  void backward_jointly(JointPass& joint) {
    std::vector<double> means{count_, parts_.policies.settings().loss_scale};
    joint.end_forward(means);
    const double seed = seed_for(means[0], means[1]);
    Tensors roots, seeds;
    for (const at::Tensor& root : {root_, joint.token}) {
      if (!root.defined() || !root.requires_grad()) continue;
      roots.push_back(root);
      seeds.push_back(at::ones_like(root).mul_(root.is_same(root_) ? seed * weight_ : seed));
    }
    if (roots.empty()) return;
    parts_.gradients.collector().collect(1 / (seed * unit_), /*send_early=*/false,
                                         [&] { torch::autograd::backward(roots, seeds); });
  }

  const PassParts& parts_;
  const Passes& window_;
  double unit_;
  FrozenGuard frozen_;
  FlagGuard in_loss_;
  std::optional<JointPass> joint_;
  LossSum loss_;
  at::Tensor root_;    // Where backward starts.
  double weight_ = 1;  // The loss's total is so many times the root.
  double count_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
