// A pass: a forward and its backward, under one set of guards. There is no other way to either.
#pragma once

#include <cmath>

#include "lockstep/step/parts.hpp"
#include "lockstep/step/pass_guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Pass : Immovable {
 public:
  /// The buckets receive the total's gradient over `unit`.
  Pass(TrainerParts& parts, Reducer& reducer, double unit)
      : parts_(parts), reducer_(reducer), unit_(unit), frozen_(parts.registry), in_loss_(parts.job.in_loss) {}

  /// Returns the loss's count.
  double forward(std::size_t batch) {
    const Phase phase("lockstep::forward", parts_.timing.forward);
    const at::AutoGradMode grad_mode(true);
    const AutocastGuard autocast(parts_.policies.settings().autocast, parts_.layout.device().type());
    const auto run = [&] { loss_ = parts_.step.passes.forward(batch); };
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
    if (!loss_.total.requires_grad()) return;
    // Seeded like a mean, a large total does not overflow 16-bit paths. A power of two changes no digit.
    const double seed =
        parts_.policies.settings().loss_scale * (count_ > 1 ? std::exp2(-std::ceil(std::log2(count_))) : 1);
    collector.collect(reducer_, 1 / (seed * unit_), reduces && reducer_.sends_early(parts_.layout.device()),
                      [&] { loss_.total.backward(seed == 1 ? at::Tensor() : at::ones_like(loss_.total).mul_(seed)); });
  }

 private:
  TrainerParts& parts_;
  Reducer& reducer_;
  double unit_;
  FrozenGuard frozen_;
  FlagGuard in_loss_;
  LossSum loss_;
  double count_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
