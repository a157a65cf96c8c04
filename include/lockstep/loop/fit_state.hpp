// What `fit` keeps in a checkpoint's `extra`. Only `epoch` and `sample` must be there.
#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <string>

#include "lockstep/data/sampler.hpp"
#include "lockstep/extend/loss.hpp"
#include "lockstep/support/escape.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A tensor's sum, and by how much another machine's rounding may change that. The elements are weighted by their
/// places, so that their order counts.
[[gnu::cold]] inline std::string sum_and_margin(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_complex()) return "";
  const at::Tensor values = tensor.detach().to(at::kCPU, at::kDouble).flatten().nan_to_num(0, 0, 0);
  const at::Tensor terms = values * (1 + at::arange(values.numel(), at::kDouble).sin() / 2);
  // All elements may be off a little in one direction, and floats each by 16-bit rounding in its own.
  const at::Tensor margin = 1e-4 * terms.abs().sum() + (tensor.is_floating_point() ? 1e-2 : 0) * terms.norm();
  return text({terms.sum().item<double>(), " ", margin.item<double>(), " "});
}

/// What a call of `fit` starts with, by which a restarted program recognizes it.
struct CallFacts {
  std::string limit;          // As in "3 epochs". Empty if the checkpoint does not say.
  std::string order;          // The sampler's `order_facts`, packed.
  std::string data;           // Each tensor's `sum_and_margin` over a few samples, if `fit` can see them.
  std::int64_t settings = 0;  // A checksum.
  /// The checkpoint that the program has just loaded, if any: its name in the call's folder, or else its steps.
  std::string loaded;
  std::int64_t steps = 0;  // The trainer's.

  static std::string name_elsewhere(std::int64_t steps) { return text({steps, " steps in another folder"}); }

  /// An edited program may load the earlier stage that it used to train.
  bool may_continue(const CallFacts& saved) const {
    return loaded.empty() || loaded == (saved.loaded.empty() ? name_elsewhere(saved.steps) : saved.loaded);
  }

  /// Data that `fit` cannot see counts as the same.
  bool same_data(const CallFacts& other) const {
    const auto next = [](std::string_view& rest) { return parse_number<double>(take_until(rest, ' ')).value_or(NAN); };
    for (std::string_view own = data, others = other.data; !own.empty() && !others.empty();) {
      const double difference = next(own) - next(others), margin = std::max(next(own), next(others));
      if (std::abs(difference) > margin) return false;
    }
    return order == other.order;
  }
  std::string call() const { return limit + order; }
};

struct FitState {
  std::int64_t call = 1;  // Its number among the calls that use the folder.
  CallFacts facts;
  bool returned = true;  // The call has ended here, and the program has gone on.
  bool trained = true;   // A step has had something to count, and a rate above 0.

  Position position;
  PassProgress pass;
  std::int64_t earlier_batches = 0;  // That the passes before it had room for.
  StepResult result;                 // Of the last step, or of an evaluation after it.
  bool evaluated = false;            // Since the last step.
  bool step_is_open = false;         // The last step's log, evaluation and callback are still due.
  double rate = NAN;                 // That step's, if it has one.
  std::int64_t log_start = 0;        // On rank 0, the byte at which the call's lines begin.

  // The job that saved. A position in mid-epoch holds only for `bound_to_ranks` ranks, unless that is 0.
  std::int64_t ranks = 0;
  std::int64_t batch_size = 0;
  std::int64_t bound_to_ranks = 0;

  std::string goal;  // What `best` is a value of. It is negated where more is better.
  double best = std::numeric_limits<double>::infinity();
  std::int64_t evaluations_since_best = 0;

  static bool is_in(const Values& extra) {
    const auto has_number = [&](const char* key) { return extra.contains(key) && extra.at(key).isInt(); };
    return has_number("epoch") && has_number("sample");
  }

  Values save() {
    Values extra{{"fit/result/on_cpu", !result.loss.defined() || result.loss.is_cpu()}};
    visit([&](const char* key, const auto& value) { extra[key] = value; });
    const auto keep = [&](const std::string& key, const at::Tensor& value) {
      if (value.defined()) extra[key] = value.detach();
    };
    keep("fit/result/loss", result.loss);
    keep("fit/result/grad_norm", result.grad_norm);
    for (const auto& [name, value] : result.metrics) keep(metric_prefix + name, value);
    return extra;
  }

  void open_step(const StepResult& its_result, std::optional<double> its_rate) {
    step_is_open = true;
    result = its_result;
    rate = its_rate.value_or(NAN);
  }

  /// The values that may differ between ranks.
  Values save_own() const {
    Values extra;
    visit_own(*this, [&](const char* key, const auto& value) { extra[key] = value; });
    return extra;
  }

  /// Makes each rank's `save_own` what its `save` would give, once the ranks had agreed on the state of the pass.
  [[gnu::cold]] void complete(std::vector<Values>& extras) {
    for (const char* key : {"fit/pass/over", "fit/pass/follows_sampler"}) {
      const bool on_all = std::ranges::all_of(extras, [&](const Values& extra) { return extra.at(key).toBool(); });
      for (Values& extra : extras) extra[key] = on_all;
    }
    for (Values& extra : extras) extra.merge(save());
  }

  /// What an older checkpoint lacks keeps its default.
  static FitState load(const Values& extra, at::Device device) {
    FitState state;
    state.evaluated = is_in(extra) && extra.at("sample").toInt() == 0;
    state.visit([&]<class Value>(const char* key, Value& value) {
      if (const auto found = extra.find(key); found != extra.end()) value = found->second.template to<Value>();
    });
    if (extra.contains("fit/result/on_cpu") && extra.at("fit/result/on_cpu").toBool()) device = at::kCPU;
    for (const auto& [key, value] : extra) {
      if (key == "fit/result/loss") state.result.loss = value.toTensor().to(device);
      if (key == "fit/result/grad_norm") state.result.grad_norm = value.toTensor().to(device);
    }
    for (const auto& [name, value] : under_prefix(extra, metric_prefix))
      state.result.metrics[name] = value.toTensor().to(device);
    return state;
  }

 private:
  static constexpr const char* metric_prefix = "fit/result/metrics/";

  static void visit_own(auto& state, const auto& field) {
    field("epoch", state.position.epoch);
    field("sample", state.position.sample);
    field("fit/order", state.facts.order);
    field("fit/data_sums", state.facts.data);
    field("fit/batch_size", state.batch_size);
    field("fit/log_start", state.log_start);
    field("fit/pass/start", state.pass.start);
    field("fit/pass/batches", state.pass.count.batches);
    field("fit/pass/promised", state.pass.count.promised);
    field("fit/pass/seed", state.pass.seed);
    field("fit/pass/over", state.pass.over);
    field("fit/pass/replays", state.pass.replays);
    field("fit/pass/follows_sampler", state.pass.follows_sampler);
  }

  void visit(const auto& field) {
    visit_own(*this, field);
    field("fit/call", call);
    field("fit/limit", facts.limit);
    field("fit/settings", facts.settings);
    field("fit/loaded", facts.loaded);
    field("fit/first_step", facts.steps);
    field("fit/returned", returned);
    field("fit/trained", trained);
    field("fit/earlier_batches", earlier_batches);
    field("fit/evaluated", evaluated);
    field("fit/step_is_open", step_is_open);
    field("fit/rate", rate);
    field("fit/ranks", ranks);
    field("fit/bound_to_ranks", bound_to_ranks);
    field("fit/goal", goal);
    field("fit/best", best);
    field("fit/evaluations_since_best", evaluations_since_best);
    field("fit/result/count", result.count);
    field("fit/result/ranks", result.ranks);
    field("fit/result/skipped", result.skipped);
    field("fit/result/averaged", result.averaged);
  }
};

/// It is negated where more is better.
inline double monitored_value(const StepResult& evaluation, const std::string& name, bool maximize) {
  const double sign = maximize ? -1 : 1;
  if (name == "loss" && evaluation.loss.defined()) return sign * evaluation.loss.item<double>();
  if (evaluation.metrics.contains(name)) return sign * evaluation.metrics.at(name).item<double>();
  std::string known = evaluation.loss.defined() ? "loss" : "";
  for (const auto& [other, value] : evaluation.metrics) known += text({known.empty() ? "" : ", ", printable(other)});
  fail({"fit() monitors ", printable(name), ", but the evaluation has ", known.empty() ? "nothing" : "only ", known});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
