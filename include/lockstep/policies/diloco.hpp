// DiLoCo (Douillard et al., 2023): the rounds of local SGD, whose averaged change is the gradient of an outer SGD with
// Nesterov momentum.
//
//     d = anchor - the mean of the weights;   v = momentum * v + d;   weights = anchor - lr * (d + momentum * v)
#pragma once

#include "lockstep/policies/periodic.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

/// Its tensors have at least 32 bits, and are the same on all ranks.
struct OuterOptimizer {
  ParameterState anchors = {};
  ParameterState velocities = {};

  static void fields(Fields& field, double& lr, double& momentum) {
    field("lr", lr).above(0).finite();
    field("momentum", momentum).must(momentum >= 0 && momentum < 1, "at least 0 and below 1");
  }

  /// Moves the anchors of `weights` along `changes`, which it uses up, and returns them.
  Tensors step(const NamedTensors& weights, const Tensors& changes, double lr, double momentum) {
    Tensors moved = anchors.of(weights);
    if (weights.empty()) return moved;
    const Tensors velocity = velocities.of(weights);
    at::_foreach_mul_(velocity, momentum);
    at::_foreach_add_(velocity, changes);
    at::_foreach_add_(changes, velocity, momentum);
    at::_foreach_sub_(moved, changes, lr);
    return moved;
  }

  /// A collective that ends a round: all ranks get the moved anchors as these weights.
  void end_round(const Step& in, const NamedTensors& weights, double lr, double momentum) {
    copy_into(weights,
              step(weights, in.mean_change(in.all_ranks(), anchors.of(weights), weights).wait(), lr, momentum));
    anchors.clear();
  }

  Values save() const {
    Values values;
    anchors.save(values, "anchor/");
    velocities.save(values, "velocity/");
    return values;
  }

  void load(const Values& values) {
    anchors.load_copies(values, "anchor/");
    velocities.load(values, "velocity/");
  }
};

template <class Settings, std::int64_t K>
class DiLoCo : public Periodic<Settings, K> {
  using Base = Periodic<Settings, K>;
  using Base::settings_;

 public:
  using Base::Base;

  static constexpr Declaration declaration{.name = "DiLoCo",
                                           .slot = Slot::sync,
                                           .needs_settings = K == dynamic,
                                           .valid = Base::valid_period,
                                           .hooks = {.save = true, .load = true},
                                           .ops = {{.op = "anchor",
                                                    .stage = Stage::prepare,
                                                    .scope = Scope::shards,
                                                    .meaning = "remember the weights that the round starts from"}}};

  void fields(Fields& field) {
    Base::list_period(field);
    Base::list_group_size(field);
    OuterOptimizer::fields(field, settings_.lr, settings_.momentum);
  }

  /// Anchors are taken anew for each round, so weights that the user sets between rounds are honoured.
  void run(At<Stage::prepare>, const Step& step) {
    if (step.in_sync()) return outer_.anchors.set(step.weights(), wide_copies(step.weights()));
    if (!outer_.anchors.empty()) return;
    throw Error("DiLoCo cannot take over in the middle of another policy's round; call synchronize() before save()");
  }

  bool average(const Step& step) {
    synchronize(step);
    return true;
  }

  void synchronize(const Step& step) {
    if (outer_.anchors.empty()) return Round().average(step, step.all_ranks());  // The round was another policy's.
    outer_.end_round(step, step.meet(step.all_ranks()), settings_.lr, settings_.momentum);
  }

  Values save(const Step&) const { return outer_.save(); }
  void load(const Step&, const Values& values) { outer_.load(values); }

 private:
  OuterOptimizer outer_;
};

}  // namespace algorithms

template <std::int64_t K>
struct DiLoCo {
  static constexpr std::int64_t period = K;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::DiLoCo<DiLoCo, K>;
};

template <>
struct DiLoCo<dynamic> {
  std::int64_t period = 0;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::DiLoCo<DiLoCo, dynamic>;
};

}}  // namespace lockstep::LOCKSTEP_ABI
