// Judges a plan without the builder, by following the gradient and the weights through every regime.
#pragma once

#include <string_view>

#include "lockstep/plan/plan.hpp"
#include "lockstep/plan/spec.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Checker {
 public:
  constexpr Checker(const Spec& spec, Regime regime)
      : spec_(spec), regime_(regime), sharing_(spec.local() && !regime.warmup ? Scope::group : Scope::world) {}

  /// The first flaw, or nothing.
  constexpr std::string_view follow(const Plan& plan) {
    for (const Entry& entry : plan) {
      if (!regime_.runs(entry.when)) continue;
      need(entry.op == Op::normalise || !done(entry.op), "an op runs twice");
      need(entry.when != When::unless_skipped || settled(), "an op depends on a skip that is not yet decided");
      apply(entry);
      done_[static_cast<std::size_t>(entry.op)] = true;
    }
    conclude();
    return flaw_;
  }

 private:
  enum class Gradient : std::uint8_t { none, raw, normalised, clipped };
  enum class Weights : std::uint8_t { clean, perturbed, stale };

  constexpr void apply(const Entry& entry) {
    switch (entry.op) {
      case Op::set_rate:
      case Op::anchor:
        return need(weights_ == Weights::clean && !done(Op::update), "an update is prepared for too late");
      case Op::keep_buffers:
        return need(!done(Op::probe) && !swept(), "buffers are kept after they have moved");
      case Op::probe:
        need(!swept(), "the first sweep comes second");
        return sweep(entry, spec_.sweeps == Sweeps::global_sam ? sharing_ : Scope::rank, Weights::clean);
      case Op::sweep:
      case Op::sweep_each:
        need((entry.op == Op::sweep_each) == (spec_.sync == Sync::every_batch), "a sweep reduces at the wrong passes");
        return sweep(entry, sharing_, spec_.sweeps == Sweeps::one ? Weights::clean : Weights::perturbed);
      case Op::normalise:
        need(gradient_ == Gradient::raw, "only a raw gradient can be normalised");
        gradient_ = Gradient::normalised;
        return;
      case Op::perturb:
        need(gradient_ == Gradient::normalised && !swept(), "perturbing needs the first sweep's normalised gradient");
        gradient_ = Gradient::none;
        weights_ = Weights::perturbed;
        return;
      case Op::restore:
        need(weights_ == Weights::perturbed && swept(), "weights are restored that no sweep saw perturbed");
        weights_ = Weights::clean;
        return;
      case Op::measure:
        need(gradient_ == Gradient::normalised && reduced(), "the norm is not that of the reduced gradient");
        return need((entry.scope == Scope::world) == spec_.sharded, "the norm must cover all shards, once");
      case Op::adapt_scale:
        return need(done(Op::measure), "overflow is judged before the norm is known");
      case Op::skip_non_finite:
        need(done(Op::measure) && done(Op::keep_buffers), "a skip needs the norm and the old buffers");
        return need(done(Op::adapt_scale) == spec_.scales_loss(), "the loss scaler's own skips would count");
      case Op::clip:
        need(gradient_ == Gradient::normalised && done(Op::measure), "clipping needs the norm");
        gradient_ = Gradient::clipped;
        return;
      case Op::before_update:
        return need(final_gradient() && weights_ == Weights::clean, "a hook sees an unfinished gradient");
      case Op::vote:
        return need(done(Op::before_update) && entry.scope == Scope::sharing, "a veto must reach all sharing ranks");
      case Op::update:
        return update();
      case Op::hand_out:
        need(weights_ == Weights::stale && entry.scope == Scope::world, "only an updated share can be handed out");
        weights_ = Weights::clean;
        return;
      case Op::average:
        return need(updated() && entry.scope == Scope::world, "averaging follows the update, over all ranks");
      case Op::outer_step:
        return need(done(Op::average) && done(Op::anchor), "the outer step needs the average and the anchor");
      case Op::tick:
        return need(updated() && averaged(), "the clock moves before the step is over");
      case Op::next_rate:
      case Op::after_step:
        return need(done(Op::tick), "an op that follows the step sees the old clock");
    }
  }

  constexpr void sweep(const Entry& entry, Scope scope, Weights weights) {
    need(gradient_ == Gradient::none, "a sweep overwrites a gradient");
    need(weights_ == weights, "a sweep runs at the wrong weights");
    need(entry.scope == scope, "a sweep reduces over the wrong ranks");
    gradient_ = Gradient::raw;
    reach_ = entry.scope;
  }

  constexpr void update() {
    need(!regime_.skipped, "a skipped step updates");
    need(final_gradient(), "the update uses an unfinished gradient");
    need(weights_ == Weights::clean, "the update starts from perturbed weights");
    need(done(Op::set_rate) == spec_.schedule, "the update uses a stale rate");
    need(done(Op::before_update) == spec_.before_update && done(Op::vote) == spec_.veto, "the update ignores a hook");
    gradient_ = Gradient::none;
    weights_ = spec_.sharded ? Weights::stale : Weights::clean;
  }

  constexpr void conclude() {
    need(weights_ == Weights::clean, "the step leaves weights perturbed or stale");
    need(settled(), "the step never decides whether to skip");
    need(done(Op::tick), "the clock stands still");
    need(done(Op::next_rate) == spec_.schedule, "the optimizer shows a stale rate");
    need(done(Op::after_step) == spec_.after_step, "a hook is not called");
    need(done(Op::anchor) == (spec_.sync == Sync::diloco), "the anchor is missing or needless");
  }

  constexpr bool done(Op op) const { return done_[static_cast<std::size_t>(op)]; }
  constexpr bool swept() const { return done(Op::sweep) || done(Op::sweep_each); }
  constexpr bool reduced() const { return swept() && reach_ == sharing_; }
  constexpr bool updated() const { return regime_.skipped ? settled() : done(Op::update); }
  constexpr bool settled() const {
    return reduced() && done(Op::adapt_scale) == spec_.scales_loss() &&
           done(Op::skip_non_finite) == spec_.skip_non_finite;
  }
  constexpr bool final_gradient() const {
    return settled() && gradient_ == (spec_.clip ? Gradient::clipped : Gradient::normalised);
  }
  constexpr bool averaged() const {
    return done(Op::average) == regime_.round_end &&
           done(Op::outer_step) == (regime_.round_end && spec_.sync == Sync::diloco);
  }

  constexpr void need(bool holds, std::string_view otherwise) {
    if (!holds && flaw_.empty()) flaw_ = otherwise;
  }

  Spec spec_;
  Regime regime_;
  Scope sharing_;
  Gradient gradient_ = Gradient::none;
  Scope reach_ = Scope::rank;
  Weights weights_ = Weights::clean;
  std::array<bool, op_count> done_{};
  std::string_view flaw_;
};

/// The first flaw of `plan` in any regime that `spec` can meet, or nothing.
constexpr std::string_view first_flaw(const Spec& spec, const Plan& plan) {
  for (unsigned bits = 0; bits < 8; ++bits) {
    const Regime regime{.warmup = (bits & 1U) != 0, .skipped = (bits & 2U) != 0, .round_end = (bits & 4U) != 0};
    if (regime.warmup && spec.sync != Sync::post_local) continue;
    if (regime.round_end && (regime.warmup || !spec.local())) continue;
    if (const std::string_view flaw = Checker(spec, regime).follow(plan); !flaw.empty()) return flaw;
  }
  return {};
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
