// What `fit` keeps in a checkpoint's `extra`. Only `epoch` and `sample` must be there.
#pragma once

#include <limits>
#include <string>

#include "lockstep/comm/world.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/loop/escape.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct FitState {
  Position position;
  StepResult result;       // Of the last step, or of an evaluation after it.
  bool evaluated = false;  // Since the last step.

  // A position in mid-epoch holds only for this order, and only for this many ranks unless that is 0.
  std::string order;
  std::int64_t bound_to_ranks = 0;

  std::string goal;  // What `best` is a value of. It is negated where more is better.
  double best = std::numeric_limits<double>::infinity();
  std::int64_t evaluations_since_best = 0;

  /// Returns whether `value` is the new best, which NaN never is.
  bool record(double value, double min_delta) {
    const bool improved = value < best - min_delta;
    if (improved) best = value;
    evaluations_since_best = improved ? 0 : evaluations_since_best + 1;
    return improved;
  }

  Values save() const {
    Values extra{{"epoch", position.epoch},
                 {"sample", position.sample},
                 {"fit/evaluated", evaluated},
                 {"fit/order", order},
                 {"fit/bound_to_ranks", bound_to_ranks},
                 {"fit/goal", goal},
                 {"fit/best", best},
                 {"fit/evaluations_since_best", evaluations_since_best},
                 {"fit/result/count", result.count},
                 {"fit/result/ranks", result.ranks},
                 {"fit/result/skipped", result.skipped},
                 {"fit/result/averaged", result.averaged},
                 {"fit/result/on_cpu", !result.loss.defined() || result.loss.is_cpu()}};
    const auto keep = [&](const std::string& key, const at::Tensor& value) {
      if (value.defined()) extra[key] = value.detach();
    };
    keep("fit/result/loss", result.loss);
    keep("fit/result/grad_norm", result.grad_norm);
    for (const auto& [name, value] : result.metrics) keep(metric_prefix + name, value);
    return extra;
  }

  /// `order` and `goal` are already those of this run.
  void load(const Values& extra, const std::string& folder, const World& world, const Sampler& sampler) {
    if (!extra.contains("epoch") || !extra.contains("sample") || !extra.at("epoch").isInt() ||
        !extra.at("sample").isInt()) {
      fail({"the checkpoint in ", folder, " was not written by fit(), and has no position in the data"});
    }
    position = {extra.at("epoch").toInt(), extra.at("sample").toInt()};
    evaluated = position.sample == 0;
    result = {};
    if (extra.contains("fit/order")) {
      if (position.sample > 0) check_position(extra, folder, world);
      evaluated = extra.at("fit/evaluated").toBool();
      load_result(extra, extra.at("fit/result/on_cpu").toBool() ? at::Device(at::kCPU) : world.device());
      if (extra.at("fit/goal").toStringRef() == goal) {
        best = extra.at("fit/best").toDouble();
        evaluations_since_best = extra.at("fit/evaluations_since_best").toInt();
      }
    }
    Sampler(sampler).seek(position);
  }

 private:
  static constexpr const char* metric_prefix = "fit/result/metrics/";

  void check_position(const Values& extra, const std::string& folder, const World& world) const {
    const Strings saved = unpack_strings(extra.at("fit/order").toStringRef());
    const Strings own = unpack_strings(order);
    for (std::size_t i = 0; i < saved.size() && i < own.size(); ++i) {
      if (saved[i] == own[i]) continue;
      fail({"the checkpoint in ", folder, " stands in the middle of an epoch of a sampler with ", saved[i],
            ", but this one has ", own[i], "; to train on other data, load() it and give fit() another folder"});
    }
    const std::int64_t ranks = extra.at("fit/bound_to_ranks").toInt();
    if (ranks != 0 && ranks != world.size()) {
      fail({"the checkpoint in ", folder, " stands in the middle of an epoch in which its ", ranks,
            " ranks had samplers or batch sizes of their own, so it resumes only on that many"});
    }
  }

  void load_result(const Values& extra, at::Device device) {
    result.count = extra.at("fit/result/count").toDouble();
    result.ranks = static_cast<int>(extra.at("fit/result/ranks").toInt());
    result.skipped = extra.at("fit/result/skipped").toBool();
    result.averaged = extra.at("fit/result/averaged").toBool();
    for (const auto& [key, value] : extra) {
      if (key == "fit/result/loss") result.loss = value.toTensor().to(device);
      if (key == "fit/result/grad_norm") result.grad_norm = value.toTensor().to(device);
      if (key.starts_with(metric_prefix))
        result.metrics[key.substr(std::string_view(metric_prefix).size())] = value.toTensor().to(device);
    }
  }
};

inline double monitored_value(const StepResult& evaluation, const std::string& name) {
  if (name == "loss" && evaluation.loss.defined()) return evaluation.loss.item<double>();
  if (evaluation.metrics.contains(name)) return evaluation.metrics.at(name).item<double>();
  std::string known = evaluation.loss.defined() ? "loss" : "";
  for (const auto& [other, value] : evaluation.metrics) known += text({known.empty() ? "" : ", ", printable(other)});
  fail({"fit() monitors ", printable(name), ", but the evaluation has ", known.empty() ? "nothing" : "only ", known});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
