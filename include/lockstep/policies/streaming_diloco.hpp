// Streaming DiLoCo (Douillard et al., 2025): the parameters are averaged in fragments, each of which travels while
// training goes on.
//
// Fragment f of F leaves after the steps t = floor((f + 1) K / F) mod K, as d = anchor - the mean of the weights. After
// step t + delay:
//
//     v = momentum * v + d;   anchor -= lr * (d + momentum * v);   weights = mix * weights + (1 - mix) * anchor
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "lockstep/policies/diloco.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

/// At most one fragment is in flight, since `delay` is less than the steps between two departures.
template <class Settings, std::int64_t K>
class StreamingDiLoCo : public Periodic<Settings, K> {
  using Base = Periodic<Settings, K>;
  using Base::settings_;

 public:
  using Base::Base;

  static constexpr Declaration declaration{
      .name = "StreamingDiLoCo",
      .slot = Slot::sync,
      .needs_settings = K == dynamic,
      .valid = Base::valid_period,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "anchor",
               .stage = Stage::prepare,
               .scope = Scope::shards,
               .meaning = "anchor each parameter that starts to train"},
              {.op = "send_fragment",
               .stage = Stage::after_update,
               .scope = Scope::world,
               .needs = Fact::true_weights | Fact::whole_weights,
               .meaning = "start the all-reduce of the fragment that is due, if any"}}};

  void fields(Fields& field) {
    Base::list_period(field);
    field("fragments", settings_.fragments).between(1, static_cast<double>(settings_.period));
    field("delay", settings_.delay)
        .at_least(0)
        .must(settings_.delay < settings_.period / settings_.fragments, "below period / fragments");
    field("mix", settings_.mix).between(0, 1);
    OuterOptimizer::fields(field, settings_.lr, settings_.momentum);
    Base::list_group_size(field);
  }

  /// Ranks wait for each other when a fragment is merged, and not when it leaves.
  std::int64_t next_meeting(std::int64_t step) const {
    std::int64_t next = INT64_MAX;
    for (std::int64_t fragment = 0; fragment < settings_.fragments; ++fragment)
      next = std::min(next, Base::next_from(first_departure(fragment) + settings_.delay, step));
    return next;
  }

  /// Only parameters with an anchor travel, so a frozen part of the model costs nothing.
  void run(At<Stage::prepare>, const Step& step) {
    if (step.in_sync()) {
      // Something is left here only if another policy's checkpoint has replaced the weights.
      outer_.anchors.clear();
      travelling_.clear();
      change_ = {};
    } else if (!anchored_) {
      throw Error(
          "StreamingDiLoCo cannot take over in the middle of another policy's round; call synchronize() before save()");
    }
    anchored_ = true;
    NamedTensors starting;
    for (std::size_t i = 0; i < step.parameters().size(); ++i) {
      const NamedTensor& parameter = step.parameters()[i];
      if (parameter.tensor.requires_grad() && !outer_.anchors.contains(parameter))
        starting.push_back(step.weights()[i]);
    }
    outer_.anchors.set(starting, wide_copies(starting));
  }

  void run(At<Stage::after_update>, const Step& step) {
    for (std::int64_t fragment = 0; fragment < settings_.fragments; ++fragment) {
      if (Base::next_from(first_departure(fragment), step.number()) != step.number()) continue;
      merge(step);  // There is something to merge only if the settings have changed.
      travelling_ = members_of(fragment, step.parameters());
      const NamedTensors weights = among(step.weights(), travelling_);
      change_ = step.mean_change(step.all_ranks(), outer_.anchors.of(weights), weights);
    }
  }

  bool average(const Step& step) {
    merge(step);
    return false;
  }

  void synchronize(const Step& step) {
    if (!std::exchange(anchored_, false))
      return Round().average(step, step.all_ranks());  // The round was another policy's.
    merge(step);
    NamedTensors weights;
    for (const NamedTensor& weight : step.weights()) {
      if (outer_.anchors.contains(weight)) weights.push_back(weight);
    }
    outer_.end_round(step, weights, settings_.lr, settings_.momentum);
  }

  /// What is in flight arrives first, and is kept for its step.
  Values save(const Step& step) {
    Values values = outer_.save();
    const Tensors& changes = change_.wait();
    for (std::size_t i = 0; i < travelling_.size(); ++i)
      values["in_flight/" + step.parameters()[travelling_[i]].name] = changes[i];
    values["anchored"] = anchored_;
    return values;
  }

  void load(const Step& step, const Values& values) {
    outer_.load(values);
    anchored_ = values.at("anchored").toBool();
    travelling_.clear();
    Tensors changes;
    for (std::size_t i = 0; i < step.parameters().size(); ++i) {
      const auto found = values.find("in_flight/" + step.parameters()[i].name);
      if (found == values.end()) continue;
      travelling_.push_back(i);
      changes.push_back(found->second.toTensor());
    }
    change_ = PendingChange(std::move(changes));
  }

 private:
  using Indices = std::vector<std::size_t>;

  std::int64_t first_departure(std::int64_t fragment) const {
    return (fragment + 1) * settings_.period / settings_.fragments;
  }

  static NamedTensors among(const NamedTensors& all, const Indices& indices) {
    NamedTensors some;
    for (const std::size_t index : indices) some.push_back(all[index]);
    return some;
  }

  /// Parameters, largest first and ties in their order, each join the fragment that is smallest so far.
  Indices members_of(std::int64_t fragment, const NamedTensors& parameters) const {
    Indices order, members;
    for (std::size_t i = 0; i < parameters.size(); ++i) order.push_back(i);
    std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
      return parameters[a].tensor.numel() > parameters[b].tensor.numel();
    });
    std::vector<std::int64_t> sizes(settings_.fragments);
    for (const std::size_t i : order) {
      const auto smallest = std::min_element(sizes.begin(), sizes.end());
      *smallest += parameters[i].tensor.numel();
      if (smallest - sizes.begin() == fragment && outer_.anchors.contains(parameters[i])) members.push_back(i);
    }
    return members;
  }

  void merge(const Step& step) {
    if (travelling_.empty()) return;
    const NamedTensors weights = among(step.weights(), std::exchange(travelling_, {}));
    Tensors changes = std::exchange(change_, {}).wait();
    for (std::size_t i = 0; i < weights.size(); ++i) follow(changes[i], weights[i]);
    const Tensors mixed = wide_copies(weights);
    at::_foreach_lerp_(mixed, outer_.step(weights, changes, settings_.lr, settings_.momentum), 1 - settings_.mix);
    copy_into(weights, mixed);
  }

  OuterOptimizer outer_;
  bool anchored_ = false;  // Whether the anchors cover all that has trained since the ranks were last equal.
  Indices travelling_;     // The parameters that `change_` is for.
  PendingChange change_;
};

}  // namespace algorithms

template <std::int64_t K>
struct StreamingDiLoCo {
  static constexpr std::int64_t period = K;
  std::int64_t fragments = 2;
  std::int64_t delay = 1;
  double mix = 0.5;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::StreamingDiLoCo<StreamingDiLoCo, K>;
};

template <>
struct StreamingDiLoCo<dynamic> {
  std::int64_t period = 0;
  std::int64_t fragments = 2;
  std::int64_t delay = 1;
  double mix = 0.5;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::StreamingDiLoCo<StreamingDiLoCo, dynamic>;
};

}}  // namespace lockstep::LOCKSTEP_ABI
