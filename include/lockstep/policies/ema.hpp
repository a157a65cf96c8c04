// An exponential moving average of the weights, built on the public hooks.
#pragma once

#include <vector>

#include "lockstep/policies/hooks.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// After each step that was not skipped, `average = decay * average + (1 - decay) * weights`, in 32 bits or more. The
/// average starts at the weights before the first update. Buffers are not averaged.
struct Ema {
  double decay = -1;

  struct State {
    std::vector<NamedTensor> weights;
    std::vector<at::Tensor> averages;
    bool swapped = false;
  } state = {};

  static constexpr Hooks hooks{.before_update = true, .after_step = true, .save = true, .load = true};
  static constexpr const char* name = "Ema";
  static constexpr bool needs_settings = true;

  /// While the guard lives, the models hold the averages.
  class [[nodiscard]] Guard : detail::Immovable {
   public:
    explicit Guard(State& state) : state_(state) {
      if (state.swapped) detail::fail({"Ema's averages are already swapped in"});
      const at::NoGradGuard no_grad;
      trained_.take(state.weights);
      for (std::size_t i = 0; i < state.weights.size(); ++i) state.weights[i].tensor.copy_(state.averages[i]);
      state.swapped = true;
      at::autocast::clear_cache();
    }

    ~Guard() {
      trained_.restore(state_.weights);
      state_.swapped = false;
      at::autocast::clear_cache();
    }

   private:
    State& state_;
    detail::Snapshot trained_;
  };

  Guard swap_in() { return Guard(state); }

  void before_update(const Step& step) {
    refuse_if_swapped();
    if (!state.averages.empty()) return;
    for (const NamedTensor& weight : step.parameters()) {
      if (weight.tensor.is_floating_point()) state.weights.push_back(weight);
    }
    for (const NamedTensor& weight : state.weights) state.averages.push_back(detail::wide_copy(weight.tensor));
  }

  void after_step(const Step& step) {
    refuse_if_swapped();
    if (step.result().skipped) return;
    for (std::size_t i = 0; i < state.weights.size(); ++i) {
      const at::Tensor& weight = state.weights[i].tensor;
      const at::Tensor& average = detail::follow(state.averages[i], weight);
      average.lerp_(weight.to(average.scalar_type()), 1 - decay);
    }
  }

  Values save(const Step&) const {
    refuse_if_swapped();
    Values values;
    for (std::size_t i = 0; i < state.weights.size(); ++i) values[state.weights[i].name] = state.averages[i];
    return values;
  }

  void load(const Step& step, const Values& values) {
    refuse_if_swapped();
    state = {};
    if (values.empty()) return;
    for (const NamedTensor& weight : step.parameters()) {
      if (!weight.tensor.is_floating_point()) continue;
      at::Tensor average = detail::saved_for(values, "", weight);
      if (!average.defined()) detail::fail({"Ema has no saved average for ", weight.name});
      state.weights.push_back(weight);
      state.averages.push_back(std::move(average));
    }
  }

 private:
  void refuse_if_swapped() const {
    if (state.swapped) detail::fail({"Ema's averages are swapped in; let the guard end before you step, save or load"});
  }

  friend void declare_fields(const Ema& ema, detail::Settings& settings) {
    settings.field("decay", ema.decay, ema.decay >= 0 && ema.decay <= 1, "from 0 to 1");
    settings.weights_swapped = ema.state.swapped;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
