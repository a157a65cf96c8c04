// Sharpness-aware minimisation (Foret et al., 2021), and its adaptive form (Kwon et al., 2021).
//
// With g the gradient of a first sweep, the step's gradient is taken at w + rho * g / |g|, or if adaptive at
// w + rho * w^2 g / |w g|.
#pragma once

#include <cmath>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

/// `Probe` is the ranks that share the first sweep.
template <class Settings, Scope Probe>
class SAM {
 public:
  explicit SAM(Settings& settings) : settings_(settings) {}

  static constexpr Declaration declaration{
      .name = Probe == Scope::rank ? "SAM" : "GlobalSAM",
      .slot = Slot::sweeps,
      .hooks = {.unwind = true},
      .ops = {
          {.op = "probe",
           .stage = Stage::probe,
           .scope = Probe,
           .needs = Fact::true_weights,
           .gives = Fact::first_gradient,
           .meaning = "a first sweep, from the same random state"},
          {.op = "perturb",
           .stage = Stage::perturb,
           .needs = Fact::first_gradient,
           .takes = Fact::true_weights,
           .meaning = "move the weights uphill"},
          {.op = "restore", .stage = Stage::restore, .gives = Fact::true_weights, .meaning = "put the weights back"}}};

  void fields(Fields& field) {
    field("rho", settings_.rho).at_least(0).finite();
    field("adaptive", settings_.adaptive);
  }

  void run(At<Stage::perturb>, const Step& step) {
    refuse_narrow_parameters(step);
    NamedTensors used = step.used_parameters();
    if (used.empty()) return;
    const Tensors weights = tensors_of(used);
    const Tensors directions = tensors_of(step.gradients());
    if (settings_.adaptive) at::_foreach_mul_(directions, weights);
    const at::Tensor norm = total_norm(directions);
    // The second sweep's reduction tells the other ranks.
    if (step.skips_non_finite() && !std::isfinite(norm.item<double>())) return step.mark_non_finite();

    originals_.take(used);
    moved_ = std::move(used);
    if (settings_.adaptive) at::_foreach_mul_(directions, weights);
    scale_in_place(directions, settings_.rho / (norm + 1e-12));
    at::_foreach_add_(weights, directions);
  }

  void run(At<Stage::restore>, const Step&) { unwind(); }

  /// From a copy, since subtracting the perturbation again would round differently on each rank.
  void unwind() {
    if (!moved_.empty()) originals_.restore(std::exchange(moved_, {}));
  }

 private:
  static void refuse_narrow_parameters(const Step& step) {
    for (const auto& [name, weight] : step.parameters()) {
      if (!weight.requires_grad() || weight.element_size() >= 4) continue;
      throw Error("parameter " + name + " has 16 bits, in which most of SAM's move would round away; " +
                  "keep the weights in 32 bits, and add Autocast");
    }
  }

  Settings& settings_;
  NamedTensors moved_;
  Snapshot originals_;
};

}  // namespace algorithms

/// Two sweeps a step: the gradient is taken at weights moved uphill. Each rank moves along its own gradient.
struct SAM {
  double rho = 0.05;
  bool adaptive = false;

  using Algorithm = algorithms::SAM<SAM, Scope::rank>;
};

/// As `SAM`, but the first sweep is reduced too, so the sharing ranks move alike.
struct GlobalSAM {
  double rho = 0.05;
  bool adaptive = false;

  using Algorithm = algorithms::SAM<GlobalSAM, Scope::sharing>;
};

}}  // namespace lockstep::LOCKSTEP_ABI
