// How ranks that step apart meet again: LocalSGD, PostLocalSGD, DiLoCo, HierarchicalSGD and StreamingDiLoCo.
#pragma once

#include <algorithm>
#include <numeric>

#include "replica.hpp"

namespace reference {

class Averaging {
 public:
  /// It borrows its arguments. The settings may change between steps.
  Averaging(const Policies& policies, const Settings& settings) : policies_(&policies), settings_(&settings) {}

  bool in_sync() const { return !apart_; }

  /// Whether the step that follows `steps` others is local.
  bool is_local(std::int64_t steps) const {
    const bool warms_up = is(Sync::post_local) || is(Sync::hierarchical);
    return !is(Sync::every_step) && (!warms_up || steps >= settings_->warmup);
  }

  std::int64_t sharing_ranks(std::int64_t steps, std::int64_t ranks) const {
    if (!is_local(steps)) return ranks;
    return is(Sync::hierarchical) ? 1 : settings_->group_size;
  }

  void before_local_step(const Replica& first) {
    weights_.resize(first.exact.size());
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      if (!apart_) weights_[i].anchor = first.exact[i];
      if (is(Sync::streaming) && first.model.weights[i].requires_grad()) weights_[i].travels = true;
    }
    apart_ = true;
  }

  void note_local_update(std::size_t weight) { weights_[weight].travels = true; }

  void edit_rows(std::size_t i, const Tensor& keep, const Tensor& appended) {
    if (weights_.empty()) return;
    edit(weights_[i].anchor, keep, appended);
    for (Tensor* kept : {&weights_[i].velocity, &weights_[i].in_flight}) edit(*kept, keep, 0 * appended);
  }

  /// `steps` includes the step.
  void after_local_step(Group all, std::int64_t steps) {
    if (is(Sync::streaming)) return stream(all, steps);
    if (is(Sync::hierarchical)) return average_level(all, steps - 1);
    if ((is(Sync::post_local) ? steps - settings_->warmup - 1 : steps) % settings_->period == 0) synchronize(all);
  }

  void synchronize(Group all) {
    if (!apart_) return;
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      if (weights_[i].in_flight.defined()) merge(all, i, settings_->mix);
      if (!std::exchange(weights_[i].travels, false)) continue;
      if (is(Sync::diloco) || is(Sync::streaming)) {
        send(all, i);
        merge(all, i, 0);
      } else {
        average(all, i);
      }
    }
    copy_buffers(all);
    for (Replica& replica : all) replica.ran = false;
    apart_ = false;
  }

 private:
  struct Weight {
    bool travels = false;
    Tensor anchor, velocity, in_flight;
    std::int64_t due = 0;
  };

  bool is(Sync sync) const { return policies_->sync == sync; }

  static void average(Group group, std::size_t i) {
    const Tensor mean = mean_of(group, &Replica::exact, i);
    for (Replica& replica : group) replica.set_weight(i, mean);
  }

  void copy_buffers(Group group) const {
    const auto ran = std::find_if(group.begin(), group.end(), [](const Replica& replica) { return replica.ran; });
    const Model& source = ran == group.end() ? group[0].model : ran->model;
    for (Replica& replica : group) replica.take_buffers(source, *policies_);
  }

  void average_level(Group all, std::int64_t index) {
    std::size_t size = 0;
    for (const Level& level : settings_->levels) size = index % level.period == 0 ? level.group_size : size;
    if (size == all.size()) return synchronize(all);
    for (std::size_t first = 0; size > 0 && first < all.size(); first += size) {
      for (std::size_t i = 0; i < weights_.size(); ++i) average(all.subspan(first, size), i);
      copy_buffers(all.subspan(first, size));
    }
  }

  void send(Group all, std::size_t i) { weights_[i].in_flight = weights_[i].anchor - mean_of(all, &Replica::exact, i); }

  void merge(Group all, std::size_t i, double mix) {
    Weight& weight = weights_[i];
    const Tensor change = std::exchange(weight.in_flight, Tensor());
    weight.velocity = weight.velocity.defined() ? settings_->outer_momentum * weight.velocity + change : change;
    weight.anchor = weight.anchor - settings_->outer_lr * (change + settings_->outer_momentum * weight.velocity);
    for (Replica& replica : all) replica.set_weight(i, mix * replica.exact[i] + (1 - mix) * weight.anchor);
  }

  /// By weight.
  std::vector<std::int64_t> fragments() const {
    std::vector<std::size_t> order(weights_.size());
    std::iota(order.begin(), order.end(), 0);
    const auto size = [&](std::size_t i) { return weights_[i].anchor.numel(); };
    std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) { return size(a) > size(b); });
    std::vector<std::int64_t> fragment(weights_.size()), elements(settings_->fragments);
    for (const std::size_t i : order) {
      fragment[i] = std::min_element(elements.begin(), elements.end()) - elements.begin();
      elements[fragment[i]] += size(i);
    }
    return fragment;
  }

  void stream(Group all, std::int64_t steps) {
    const std::int64_t period = settings_->streaming_period;
    const std::vector<std::int64_t> fragment = fragments();
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      if (weights_[i].travels && steps % period == (fragment[i] + 1) * period / settings_->fragments % period) {
        send(all, i);
        weights_[i].due = steps + settings_->delay;
      }
      if (weights_[i].in_flight.defined() && weights_[i].due == steps) merge(all, i, settings_->mix);
    }
  }

  const Policies* policies_;
  const Settings* settings_;
  std::vector<Weight> weights_;
  bool apart_ = false;
};

}  // namespace reference
