// Sharpness-aware minimisation (Foret et al., 2021), and its adaptive form (Kwon et al., 2021).
#pragma once

#include <concepts>
#include <vector>

#include "lockstep/engine/generators.hpp"
#include "lockstep/policies/traits.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

class Perturbation {
 public:
  /// Moves the weights by `rho` along the gradient that the first sweep left in the buckets.
  void apply(Engine& engine, double rho, bool adaptive) {
    const PlainMath plain;
    if (engine.step.count == 0) return;
    std::vector<at::Tensor> directions;
    NamedTensors weights;
    Sum squares;
    for (const Place& place : engine.buckets->places) {
      if (!place.used) continue;
      const at::Tensor gradient = Buckets::whole(place);
      directions.push_back(adaptive ? gradient * place.weight : gradient);
      weights.push_back({"", place.weight});
      squares.add(at::linalg_vector_norm(directions.back()).to(at::kDouble).square(), "a norm");
    }
    // The second sweep's reduction tells the other ranks.
    if (engine.settings.skips_overflow && !std::isfinite(squares.read())) {
      engine.step.tainted = true;
      return;
    }

    const at::Tensor scale = rho / (squares.tensor(engine.results.device()).sqrt() + 1e-12);
    originals_.take(weights);
    moved_ = std::move(weights);
    for (std::size_t i = 0; i < moved_.size(); ++i) {
      const at::Tensor& weight = moved_[i].tensor;
      if (adaptive) directions[i].mul_(weight);
      weight.add_(directions[i].mul_(scale.to(weight.device())));
    }
  }

  /// From a copy, since subtracting the perturbation again would round differently on each rank.
  void undo() {
    if (!moved_.empty()) originals_.restore(moved_);
    moved_.clear();
  }

  Generators generators;  // As the first sweep found them.

 private:
  NamedTensors moved_;
  Snapshot originals_;
};

}  // namespace detail

/// Two sweeps a step: the gradient is taken at weights moved uphill. Each rank moves along its own gradient.
struct SAM {
  double rho = 0.05;
  bool adaptive = false;

  using State = detail::Perturbation;
  State state = {};
};

/// As `SAM`, but the first sweep is reduced too, so the sharing ranks move alike.
struct GlobalSAM {
  double rho = 0.05;
  bool adaptive = false;

  using State = detail::Perturbation;
  State state = {};
};

namespace detail {

template <class P>
  requires std::same_as<P, SAM> || std::same_as<P, GlobalSAM>
struct Traits<P> {
  static constexpr Slot slot = Slot::sweeps;
  static constexpr bool global = std::same_as<P, GlobalSAM>;
  static constexpr void contribute(Spec& spec) { spec.sweeps = global ? Sweeps::global_sam : Sweeps::sam; }

  static void configure(const P& policy, Settings& settings) {
    settings.policy(global ? "GlobalSAM" : "SAM");
    settings.field("rho", policy.rho, policy.rho >= 0 && std::isfinite(policy.rho), "0 or more");
    settings.field("adaptive", policy.adaptive ? 1 : 0);
  }

  static void run(Do<Op::probe>, P& policy, Engine& engine, Communicator& group) {
    policy.state.generators = Generators::read(engine.results.device());
    Sweep(engine, Op::probe, group).run();
  }

  static void run(Do<Op::perturb>, P& policy, Engine& engine, Communicator&) {
    policy.state.apply(engine, policy.rho, policy.adaptive);
    policy.state.generators.write(engine.results.device());
  }

  static void run(Do<Op::restore>, P& policy, Engine&, Communicator&) { policy.state.undo(); }
  static void unwind(P& policy, Engine&) { policy.state.undo(); }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
