// A trainer's state, as a checkpoint sees it.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/engine/generators.hpp"
#include "lockstep/engine/saved_optimizer.hpp"
#include "lockstep/policies/composition.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Titles may hold any character, so their length goes first.
inline std::string policy_prefix(const Persistent& policy) {
  return text({policy.title.size(), ":", policy.title, "/"});
}

class PendingTrainer final : public PendingLoad {
 public:
  [[gnu::cold]] PendingTrainer(Engine& engine, std::vector<Persistent> policies, SavedState& saved)
      : engine_(engine), policies_(std::move(policies)), saved_(saved), stock_(engine) {
    if (saved.summary().optimizer != engine.updater->name())
      fail({"it is for the optimizer ", saved.summary().optimizer, ", not ", engine.updater->name()});
    saved.read_policies([&](SavedValues& values) { read_policies(values.read_all()); });
    if (is_stock()) read_stock_optimizer();
    saved.read_rank(saved.replica(), [&](SavedValues& values) { read_round(values); });
    // A new rank keeps its own generators; with another's, it would draw the same dropout.
    if (engine.job.rank() >= saved.ranks()) return;
    saved.read_rank(engine.job.rank(), [&](SavedValues& values) {
      generators_.cpu = values.read("random/cpu").toTensor();
      if (values.has("random/gpu")) generators_.gpu = values.read("random/gpu").toTensor();
    });
  }

  [[gnu::cold]] void install_what_may_refuse() override {
    const PlainMath plain;
    const at::Device device = engine_.results.device();
    undo_.emplace_back([device, before = Generators::read(device)] { before.write(device); });
    generators_.write(device);

    for (std::size_t i = 0; i < policies_.size(); ++i) {
      const std::optional<Values>& values = policy_values_[i];
      if (!values) continue;
      Values before = policies_[i].save();
      for (auto& [name, value] : before) value = value.deepcopy();
      undo_.emplace_back([this, i, before] { policies_[i].load(before); });
      policies_[i].load(*values);
    }

    if (is_stock()) return;
    undo_.emplace_back([this, before = save_foreign_optimizer(engine_)] {
      engine_.updater->optimizer().state().clear();
      load_foreign_optimizer(engine_, before);
    });
    engine_.updater->optimizer().state().clear();
    for (std::int64_t shard = 0; shard < saved_.summary().shard_size; ++shard) {
      saved_.read_optimizer(shard, [&](SavedValues& values) { load_foreign_optimizer(engine_, values.read_all()); });
      engine_.updater->align_state(engine_.registry.parameters(), engine_.shares);
    }
  }

  [[gnu::cold]] void undo() override {
    const PlainMath plain;
    for (std::size_t i = undo_.size(); i-- > 0;) undo_[i]();
  }

  [[gnu::cold]] void install() override {
    const PlainMath plain;
    if (is_stock()) stock_.install();
    engine_.updater->align_state(engine_.registry.parameters(), engine_.shares);
    engine_.steps = saved_.summary().steps;
    engine_.drift = drift_;
    engine_.metric_names = metric_names_;
  }

 private:
  bool is_stock() const { return engine_.updater->stock() != Stock::none; }

  /// A policy that is new is left as it is. One that is gone may take counters with it, but no tensors.
  [[gnu::cold]] void read_policies(Values rest) {
    const Strings titles = unpack_strings(rest.at("titles").toStringRef());
    for (const Persistent& policy : policies_) {
      auto& values = policy_values_.emplace_back();
      if (std::find(titles.begin(), titles.end(), policy.title) == titles.end()) continue;
      values.emplace();
      const std::string prefix = policy_prefix(policy);
      for (auto at = rest.lower_bound(prefix); at != rest.end() && at->first.starts_with(prefix); at = rest.erase(at)) {
        (*values)[at->first.substr(prefix.size())] = at->second;
      }
    }
    for (const auto& [name, value] : rest) {
      if (value.isTensor())
        fail({"it holds ", name.substr(name.find(':') + 1), ", and this trainer lacks that policy"});
    }
  }

  [[gnu::cold]] void read_stock_optimizer() {
    for (std::int64_t shard = 0; shard < saved_.summary().shard_size && !stock_.complete(); ++shard)
      saved_.read_optimizer(shard, [&](SavedValues& values) { stock_.take_from(values); });
    if (!stock_.complete()) fail({"its optimizer state has gaps"});
  }

  [[gnu::cold]] void read_round(SavedValues& values) {
    const NamedTensors& parameters = engine_.registry.parameters();
    metric_names_ = unpack_strings(values.read("round/metrics").toStringRef());
    drift_.updated.resize(parameters.size());
    if (!engine_.settings.cadence.local(saved_.summary().steps + 1)) return;
    drift_.any = values.read("round/open").toBool();
    drift_.ran = values.read("round/ran").toBool();
    const Strings names = unpack_strings(values.read("round/updated").toStringRef());
    const std::set<std::string> updated(names.begin(), names.end());
    for (std::size_t i = 0; i < parameters.size(); ++i) drift_.updated[i] = updated.contains(parameters[i].name);
  }

  Engine& engine_;
  std::vector<Persistent> policies_;
  SavedState& saved_;

  StockAssembly stock_;
  std::vector<std::optional<Values>> policy_values_;
  Generators generators_;
  Drift drift_;
  Strings metric_names_;
  std::vector<std::function<void()>> undo_;
};

class SavedTrainer final : public Checkpointable {
 public:
  SavedTrainer(Engine& engine, std::vector<Persistent> policies) : engine_(engine), policies_(std::move(policies)) {}

  void enter(const char* what) override { engine_.enter(what); }

  [[gnu::cold]] void refresh() override {
    const PlainMath plain;
    engine_.refresh();
    engine_.registry.refuse_newcomers();
  }

  [[gnu::cold]] ModelTensors tensors() override {
    ModelTensors model{.buffers = engine_.registry.buffers()};
    for (const NamedTensor& parameter : engine_.registry.parameters())
      (parameter.tensor.requires_grad() ? model.parameters : model.frozen).push_back(parameter);
    return model;
  }

  [[gnu::cold]] CollectedState collect() override {
    const PlainMath plain;
    const bool stock = engine_.updater->stock() != Stock::none;
    if (stock) engine_.updater->align_state(engine_.registry.parameters(), engine_.shares);
    return {.summary = {.steps = engine_.steps,
                        .group_size = sharing_size(engine_.steps),
                        .shard_size = engine_.shares.sharded() ? engine_.job.size() : 1,
                        .optimizer = engine_.updater->name()},
            .optimizer = stock ? save_stock_optimizer(engine_) : save_foreign_optimizer(engine_),
            .optimizer_comparable = stock,
            .policies = collect_policies(),
            .rank = collect_rank()};
  }

  std::int64_t sharing_size(std::int64_t step) const override {
    return engine_.settings.cadence.local(step) ? engine_.settings.cadence.group_size : engine_.job.size();
  }

  [[gnu::cold]] std::unique_ptr<PendingLoad> read(SavedState& saved) override {
    const PlainMath plain;
    return std::make_unique<PendingTrainer>(engine_, policies_, saved);
  }

 private:
  [[gnu::cold]] Values collect_policies() const {
    Values values;
    Strings titles;
    for (const Persistent& policy : policies_) {
      if (std::find(titles.begin(), titles.end(), policy.title) != titles.end())
        fail({"two policies have the name ", policy.title});
      titles.push_back(policy.title);
      for (const auto& [name, value] : policy.save()) values[policy_prefix(policy) + name] = value;
    }
    values["titles"] = pack_strings(titles);
    return values;
  }

  [[gnu::cold]] Values collect_rank() const {
    const Generators generators = Generators::read(engine_.results.device());
    Strings updated;
    for (std::size_t i = 0; i < engine_.drift.updated.size(); ++i) {
      if (engine_.drift.updated[i]) updated.push_back(engine_.registry.parameters()[i].name);
    }
    Values values{{"random/cpu", generators.cpu},
                  {"round/open", engine_.drift.any},
                  {"round/ran", engine_.drift.ran},
                  {"round/updated", pack_strings(updated)},
                  // They set the tally's length, and with it the order in which Gloo adds up.
                  {"round/metrics", pack_strings(engine_.metric_names)}};
    if (generators.gpu.defined()) values["random/gpu"] = generators.gpu;
    return values;
  }

  Engine& engine_;
  std::vector<Persistent> policies_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
