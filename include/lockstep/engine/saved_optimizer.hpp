// The optimizer's section of a checkpoint, keyed by parameter name.
#pragma once

#include <c10/util/ScopeExit.h>

#include <set>
#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpointable.hpp"
#include "lockstep/engine/engine.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline Values save_stock_optimizer(Engine& engine) {
  const Updater& updater = *engine.updater;
  Values values;
  const Strings groups = updater.group_names(engine.registry);
  updater.visit_options(
      [&](std::size_t group, const char* name, double value) { values[text({name, "/", groups[group]})] = value; });

  const NamedTensors& parameters = engine.registry.parameters();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto& [name, weight] = parameters[i];
    torch::optim::OptimizerParamState* const kept = updater.state_of(weight);
    if (!kept) continue;
    const StockState state(updater.stock(), *kept);
    values["begin/" + name] = engine.shares.own(i, weight.numel()).begin;
    if (state.step) values["step/" + name] = *state.step;
    for (std::size_t k = 0; k < state.tensors.size(); ++k) {
      if (state.tensors[k] && state.tensors[k]->defined())
        values[text({StockState::name(updater.stock(), k), "/", name})] = state.tensors[k]->reshape(-1);
    }
  }
  return values;
}

/// This rank's share of a stock optimizer, put together from however the checkpoint's ranks had cut it.
class StockAssembly {
 public:
  explicit StockAssembly(Engine& engine)
      : engine_(engine), stock_(engine.updater->stock()), states_(engine.registry.parameters().size()) {}

  bool complete() const { return started_ && missing_ == 0; }

  [[gnu::cold]] void take_from(SavedValues& part) {
    const bool first = !std::exchange(started_, true);
    if (first) read_options(part);
    for (std::size_t i = 0; i < states_.size(); ++i) {
      const auto& [name, weight] = engine_.registry.parameters()[i];
      if (!part.has(key("begin", name))) continue;
      if (first) states_[i] = StockState::make(stock_);
      if (!states_[i]) fail({"its parts disagree about the state of ", name});
      const StockState state(stock_, *states_[i]);
      if (first && state.step) *state.step = part.read(key("step", name)).toInt();
      for (std::size_t k = 0; k < state.tensors.size() && state.tensors[k]; ++k) {
        const std::string moment = key(StockState::name(stock_, k), name);
        if (part.has(moment)) take_piece(part, moment, i, *state.tensors[k]);
      }
    }
  }

  [[gnu::cold]] void install() {
    torch::optim::Optimizer& optimizer = engine_.updater->optimizer();
    optimizer.state().clear();
    for (std::size_t i = 0; i < states_.size(); ++i) {
      if (states_[i])
        optimizer.state()[engine_.registry.parameters()[i].tensor.unsafeGetTensorImpl()] = std::move(states_[i]);
    }
    for (std::size_t i = 0; i < options_.size(); ++i) options_[i].write(optimizer.param_groups()[i].options());
  }

 private:
  static std::string key(const char* field, const std::string& name) { return text({field, "/", name}); }

  [[gnu::cold]] void read_options(SavedValues& part) {
    const Strings groups = engine_.updater->group_names(engine_.registry);
    const Strings saved = part.names(key("lr", ""));
    if (std::set(saved.begin(), saved.end()) != std::set(groups.begin(), groups.end())) {
      fail({"it is for an optimizer with other parameter groups: it has ", saved.size(), ", and this one has ",
            groups.size()});
    }
    for (std::size_t i = 0; i < groups.size(); ++i) {
      options_.emplace_back(stock_, engine_.updater->optimizer().param_groups()[i].options());
      options_.back().each(
          [&](const char* name, double& value) { value = part.read(key(name, groups[i])).toDouble(); });
    }
  }

  [[gnu::cold]] void take_piece(SavedValues& part, const std::string& moment, std::size_t parameter,
                                at::Tensor& share) {
    const auto& [name, weight] = engine_.registry.parameters()[parameter];
    const Span own = engine_.shares.own(parameter, weight.numel());
    if (!share.defined()) {
      share = at::empty({own.length}, weight.options().requires_grad(false));
      missing_ += own.length;
    }
    const std::int64_t begin = part.read(key("begin", name)).toInt();
    if (begin >= own.begin + own.length) return;
    const at::Tensor piece = part.read(moment).toTensor();
    if (begin < 0 || piece.dim() != 1 || begin + piece.numel() > weight.numel())
      fail({moment, " does not fit the parameter"});
    const std::int64_t from = std::max(begin, own.begin);
    const std::int64_t length = std::min(begin + piece.numel(), own.begin + own.length) - from;
    if (length <= 0) return;
    share.narrow(0, from - own.begin, length).copy_(piece.narrow(0, from - begin, length));
    missing_ -= length;
  }

  Engine& engine_;
  Stock stock_;
  std::vector<std::unique_ptr<torch::optim::OptimizerParamState>> states_;
  std::vector<StockOptions> options_;
  std::int64_t missing_ = 0;
  bool started_ = false;
};

/// Any other optimizer saves itself, by position. The names of those positions go beside it.
[[gnu::cold]] inline Values save_foreign_optimizer(Engine& engine) {
  torch::optim::Optimizer& optimizer = engine.updater->optimizer();
  torch::serialize::OutputArchive archive;
  torch::serialize::OutputArchive nothing;
  try {
    optimizer.save(archive);
  } catch (const std::exception&) {
    fail({"the optimizer ", engine.updater->name(), " cannot save its state: ", current_cause()});
  }
  const std::string bytes = bytes_of(archive);
  if (bytes.size() == bytes_of(nothing).size()) {
    fail({"the optimizer ", engine.updater->name(), " cannot save its state; override its save() and load()"});
  }
  Strings groups;
  for (const auto& group : optimizer.param_groups()) {
    Strings names;
    for (const at::Tensor& tensor : group.params())
      names.push_back(engine.registry.parameters()[engine.registry.index_of(tensor).value_or(0)].name);
    groups.push_back(pack_strings(names));
  }
  return {{"archive", bytes}, {"groups", pack_strings(groups)}};
}

/// Adds the state in `values` to the optimizer, whose parameters stand in the saved order while it loads.
[[gnu::cold]] inline void load_foreign_optimizer(Engine& engine, const Values& values) {
  auto& groups = engine.updater->optimizer().param_groups();
  const Strings saved = unpack_strings(values.at("groups").toStringRef());
  if (saved.size() != groups.size())
    fail({"it is for an optimizer with ", saved.size(), " parameter groups, not ", groups.size()});
  std::vector<std::vector<at::Tensor>> orders;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    std::map<std::string, at::Tensor> held;
    for (const at::Tensor& tensor : groups[i].params())
      held[engine.registry.parameters()[engine.registry.index_of(tensor).value_or(0)].name] = tensor;
    std::vector<at::Tensor>& order = orders.emplace_back();
    for (const std::string& name : unpack_strings(saved[i])) {
      if (!held.contains(name)) fail({"it has ", name, " in optimizer group ", i, ", and this optimizer does not"});
      order.push_back(held[name]);
    }
    if (order.size() != held.size())
      fail({"it has ", order.size(), " parameters in optimizer group ", i, ", not ", held.size()});
  }

  const auto swap_orders = [&] {
    for (std::size_t i = 0; i < groups.size(); ++i) groups[i].params().swap(orders[i]);
  };
  swap_orders();
  const auto back = c10::make_scope_exit(swap_orders);
  const std::string& bytes = values.at("archive").toStringRef();
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), engine.results.device());
  engine.updater->optimizer().load(archive);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
