// DiLoCo (Douillard et al., 2023).
#pragma once

#include <vector>

#include "lockstep/policies/local_sgd.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// The outer optimizer. Its tensors are by parameter, and the same on all ranks.
class Outer {
 public:
  /// Anchors are taken anew for each round, so weights that the user sets between rounds are honoured.
  void anchor(Engine& engine) {
    if (!anchors_.empty()) return;
    if (std::find(engine.drift.updated.begin(), engine.drift.updated.end(), true) != engine.drift.updated.end()) {
      fail({"DiLoCo cannot take over in the middle of another policy's round; call synchronize() before save()"});
    }
    for (const NamedTensor& parameter : engine.registry.parameters()) anchors_.push_back(wide_copy(parameter.tensor));
  }

  void step(Engine& engine, double lr, double momentum) {
    const PlainMath plain;
    const NamedTensors& parameters = engine.registry.parameters();
    velocities_.resize(parameters.size());
    for (std::size_t i = 0; i < anchors_.size(); ++i) {
      if (!engine.averaged[i]) continue;
      const at::Tensor& weight = parameters[i].tensor;
      const at::Tensor change = follow(anchors_[i], weight) - weight;
      velocities_[i] =
          velocities_[i].defined() ? follow(velocities_[i], weight).mul_(momentum).add_(change) : change.clone();
      anchors_[i].sub_(change.add_(velocities_[i], momentum), lr);
    }
    // Only now, since parameters may share memory.
    for (std::size_t i = 0; i < anchors_.size(); ++i) {
      if (engine.averaged[i]) parameters[i].tensor.copy_(anchors_[i]);
    }
    anchors_.clear();
  }

  [[gnu::cold]] Values save(const NamedTensors& parameters) const {
    Values values;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (i < anchors_.size()) values["anchor/" + parameters[i].name] = anchors_[i];
      if (i < velocities_.size() && velocities_[i].defined()) values["velocity/" + parameters[i].name] = velocities_[i];
    }
    return values;
  }

  [[gnu::cold]] void load(const NamedTensors& parameters, const Values& values) {
    *this = {};
    for (const NamedTensor& parameter : parameters) {
      if (at::Tensor anchor = saved_for(values, "anchor/", parameter); anchor.defined())
        anchors_.push_back(std::move(anchor));
      velocities_.push_back(saved_for(values, "velocity/", parameter));
    }
    if (!anchors_.empty() && anchors_.size() != parameters.size()) fail({"DiLoCo's saved anchors are incomplete"});
  }

 private:
  std::vector<at::Tensor> anchors_;  // Empty between rounds.
  std::vector<at::Tensor> velocities_;
};

}  // namespace detail

/// As `LocalSGD<K>`, but the averaged change of the weights is the gradient of an outer SGD with Nesterov momentum.
template <std::int64_t K>
struct DiLoCo {
  static constexpr std::int64_t period = K;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using State = detail::Outer;
  State state = {};
};

template <>
struct DiLoCo<dynamic> {
  std::int64_t period = 0;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using State = detail::Outer;
  State state = {};
};

template <std::int64_t K>
struct detail::Traits<DiLoCo<K>> {
  static constexpr Slot slot = Slot::sync;
  static const char* title() { return "DiLoCo"; }
  static constexpr bool needs_settings = K == dynamic;

  static constexpr void contribute(Spec& spec) {
    spec.sync = Sync::diloco;
    spec.period = K;
  }

  static void configure(const DiLoCo<K>& policy, Settings& settings) {
    settings.policy(title());
    configure_rounds(settings, policy.period, policy.group_size);
    settings.field("lr", policy.lr, policy.lr > 0 && std::isfinite(policy.lr), "above 0");
    settings.field("momentum", policy.momentum, policy.momentum >= 0 && policy.momentum < 1, "at least 0 and below 1");
  }

  static void run(Do<Op::anchor>, DiLoCo<K>& policy, Engine& engine, Communicator&) { policy.state.anchor(engine); }
  static void run(Do<Op::outer_step>, DiLoCo<K>& policy, Engine& engine, Communicator&) {
    policy.state.step(engine, policy.lr, policy.momentum);
  }

  static Values save(DiLoCo<K>& policy, Engine& engine) { return policy.state.save(engine.registry.parameters()); }
  static void load(DiLoCo<K>& policy, Engine& engine, const Values& values) {
    policy.state.load(engine.registry.parameters(), values);
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
