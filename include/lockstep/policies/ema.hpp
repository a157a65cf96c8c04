// An exponential moving average of the weights: after each step that was not skipped,
//
//     average = decay * average + (1 - decay) * weights
#pragma once

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// The averages have at least 32 bits, and start at the weights before the first step. Whenever ranks that stepped
/// apart become equal again, so do their averages, by a mean.
struct Ema {
  double decay = -1;
  bool buffers = false;                        // Whether the running statistics of batch norms are averaged too.
  std::vector<std::string> buffer_names = {};  // Other buffers to average: whole names, or their last parts.

  struct State {
    NamedTensors weights = {};  // The floating-point parameters, and then the buffers that are averaged.
    Tensors averages = {};      // Empty until the first step.
    bool swapped = false;
    std::optional<std::vector<std::size_t>> infinite = {};  // The averages that began with an infinity, once known.
    std::function<void(bool)> swap_notice = nullptr;        // If `weights` are pieces.
    NamedTensors others = {};                               // The other parameters and buffers.
    std::shared_ptr<const bool> lifetime = std::make_shared<const bool>();  // Tells a guard whether this still exists.
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "Ema",
      .needs_settings = true,
      .traits = Trait::offers_weights | Trait::keeps_pieces,
      .hooks = {.after_step = true, .save = true, .load = true, .configure = true},
      .ops = {{.op = "list_weights", .stage = Stage::attach, .meaning = "list what Ema averages"},
              {.op = "start_averages",
               .stage = Stage::prepare,
               .meaning = "start Ema's averages, or have them follow a move"},
              {.op = "merge_averages",
               .stage = Stage::rejoin,
               .scope = Scope::world,
               .when = When::rejoined,
               .meaning = "an all-reduce for the mean of the ranks' Ema"}}};

  /// While it lives, the models hold the averages. However it ends, their parameters and buffers are then as it found
  /// them.
  class [[nodiscard]] Guard {
   public:
    explicit Guard(State& state) : state_(state), lifetime_(state.lifetime), tensors_(state.weights) {
      if (state.swapped) throw Error("Ema's averages are already swapped in");
      if (state.swap_notice) state.swap_notice(true);
      const auto withdraw_on_error = c10::make_scope_exit([&] {
        if (!state.swapped && state.swap_notice) state.swap_notice(false);
      });
      follow_weights(state);
      tensors_.insert(tensors_.end(), state.others.begin(), state.others.end());
      trained_.take(tensors_);
      if (!state.averages.empty()) copy_into(state.weights, state.averages);
      state.swapped = true;
      at::autocast::clear_cache();
    }
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;

    ~Guard() {
      if (!lifetime_.expired() && state_.swap_notice) state_.swap_notice(false);
      trained_.restore(tensors_);
      if (!lifetime_.expired()) state_.swapped = false;
      at::autocast::clear_cache();
    }

   private:
    State& state_;
    std::weak_ptr<const bool> lifetime_;
    NamedTensors tensors_;
    Snapshot trained_;
  };

  Guard swap_in() { return Guard(state); }

  /// Copies the averages, and whatever is not averaged as it is now, into a module with the same names and shapes. With
  /// `Wrapped`, `position` says which of the models it mirrors.
  template <class Module>
  void copy_to(const Module& module, int position = -1) const {
    if (state.swap_notice) throw Error("Ema's averages are sharded; use swap_in(), and then trainer.unshard()");
    NamedTensors sources = state.weights;
    for (std::size_t i = 0; i < state.averages.size(); ++i) sources[i].tensor = state.averages[i];
    sources.insert(sources.end(), state.others.begin(), state.others.end());
    copy_by_name(named_tensors(module), sources, position < 0 ? "" : std::to_string(position) + ".");
  }

  void fields(Fields& field) {
    field("decay", decay).between(0, 1);
    field("buffers", buffers).fixed();
    for (const std::string& wanted : buffer_names) field("buffer_name", wanted).fixed();
  }

  void configure(StepSettings& settings) const { settings.weights_swapped = state.swapped; }

  /// An Ema copied from another trainer goes on from its averages if they are of the same model.
  void run(At<Stage::attach>, const Step& step) {
    const State copied = state;
    state = {};
    list_weights(step);
    refuse_unmatched_names(step);
    if (copied.averages.empty() || copied.weights.size() != state.weights.size()) return;
    if (!copied.weights[0].tensor.is_same(state.weights[0].tensor)) return;
    for (const at::Tensor& average : copied.averages) state.averages.push_back(average.clone());
  }

  void run(At<Stage::prepare>, const Step& step) { start(step); }

  void run(At<Stage::rejoin>, const Step& step) {
    start(step);
    mean_in_place(step.all_ranks(), state.averages, "the mean of Ema's averages");
    if (state.swapped) copy_into(state.weights, state.averages);
  }

  void after_step(const Step& step) {
    if (step.result().skipped) return;
    start(step);
    const auto is_narrow = [](const NamedTensor& weight) { return weight.tensor.element_size() < 4; };
    const bool widens = std::ranges::any_of(state.weights, is_narrow);
    const Tensors weights = widens ? wide_copies(state.weights) : tensors_of(state.weights);
    if (!weights.empty()) move_towards(weights);
  }

  Values save(const Step&) const {
    Values values;
    for (std::size_t i = 0; i < state.averages.size(); ++i) values[state.weights[i].name] = state.averages[i];
    return values;
  }

  void load(const Step& step, const Values& values) {
    list_weights(step);
    state.averages.clear();
    state.infinite.reset();
    for (std::size_t i = 0; !values.empty() && i < state.weights.size(); ++i) {
      const auto found = values.find(state.weights[i].name);
      if (found == values.end() || !found->second.isTensor())
        throw Error("Ema has no saved average for " + state.weights[i].name);
      state.averages.push_back(found->second.toTensor());
    }
  }

 private:
  static bool matches(const NamedTensor& buffer, const std::string& wanted) {
    return buffer.tensor.is_floating_point() && ("." + buffer.name).ends_with("." + wanted);
  }

  /// The mean of a buffer need not be a valid one, as with the unit vectors of a spectral norm.
  bool averages(const NamedTensor& buffer) const {
    if (buffers && (matches(buffer, "running_mean") || matches(buffer, "running_var"))) return true;
    return std::ranges::any_of(buffer_names, [&](const std::string& wanted) { return matches(buffer, wanted); });
  }

  void refuse_unmatched_names(const Step& step) const {
    for (const std::string& wanted : buffer_names) {
      if (std::ranges::any_of(step.buffers(), [&](const NamedTensor& each) { return matches(each, wanted); })) continue;
      throw Error("Ema's buffer_names has \"" + wanted + "\", which is no floating-point buffer that the ranks share");
    }
  }

  /// A scripted model may have replaced its buffers.
  void list_weights(const Step& step) {
    state.weights.clear();
    state.others.clear();
    state.swap_notice = step.swap_notice();
    for (const NamedTensor& each : step.local_parameters())
      (each.tensor.is_floating_point() ? state.weights : state.others).push_back(each);
    const NamedTensors& all = step.all_buffers();
    const NamedTensors& common = step.buffers();  // They stand among all buffers in the same order.
    std::size_t next = 0;
    for (const NamedTensor& each : all) {
      const bool is_common = next < common.size() && common[next].name == each.name;
      next += is_common ? 1 : 0;
      (is_common && averages(each) ? state.weights : state.others).push_back(each);
    }
  }

  void start(const Step& step) {
    if (state.averages.empty() || !step.all_buffers().empty()) list_weights(step);
    if (state.averages.size() != state.weights.size()) {
      state.averages = wide_copies(state.weights);
      state.infinite.reset();
    }
    follow_weights(state);
  }

  /// It reads the averages on the host, and so looks only once after they have started or been loaded.
  const std::vector<std::size_t>& infinite_averages() {
    if (state.infinite) return *state.infinite;
    std::vector<std::size_t> found;
    for (std::size_t i = 0; i < state.averages.size(); ++i) {
      if (state.averages[i].isinf().any().item<bool>()) found.push_back(i);
    }
    return state.infinite.emplace(std::move(found));
  }

  /// `lerp` subtracts, which turns an infinity, as in a mask, into NaN. There the plain sum is the formula's value.
  void move_towards(const Tensors& weights) {
    const std::vector<std::size_t>& infinite = infinite_averages();
    Tensors sums;
    for (const std::size_t i : infinite) sums.push_back(state.averages[i] + weights[i]);
    at::_foreach_lerp_(state.averages, weights, 1 - decay);
    for (std::size_t i = 0; i < infinite.size(); ++i) {
      const at::Tensor& average = state.averages[infinite[i]];
      average.copy_(at::where(average.isnan(), sums[i], average));
    }
  }

  static void follow_weights(State& state) {
    for (std::size_t i = 0; i < state.averages.size(); ++i) {
      // A buffer that has been resized starts again from there.
      const at::Tensor& weight = state.weights[i].tensor;
      if (state.averages[i].sizes() != weight.sizes() && (state.averages[i].numel() == 0 || !weight.requires_grad()))
        state.averages[i] = wide_copies({state.weights[i]})[0];
      follow(state.averages[i], state.weights[i]);
    }
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
