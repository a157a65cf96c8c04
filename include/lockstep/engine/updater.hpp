// The user's optimizer: checking it, keeping its state with its parameters, and stepping it.
#pragma once

#include <c10/util/Type.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include <string>
#include <vector>

#include "lockstep/engine/buckets.hpp"
#include "lockstep/engine/stock.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline std::string bytes_of(torch::serialize::OutputArchive& archive) {
  std::string bytes;
  archive.save_to([&](const void* data, std::size_t size) {
    data ? bytes.append(static_cast<const char*>(data), size) : bytes.append(size, '\0');
    return size;
  });
  return bytes;
}

class Updater {
 public:
  [[gnu::cold]] explicit Updater(torch::optim::Optimizer& optimizer)
      : optimizer_(optimizer), stock_(stock_of(optimizer)) {
    if (dynamic_cast<torch::optim::LBFGS*>(&optimizer)) {
      fail(
          {"LBFGS needs a closure, which it would call a different number of times on each rank; use another "
           "optimizer"});
    }
    try {
      for (auto& group : optimizer.param_groups()) group.options().get_lr();
    } catch (const c10::Error&) {
      has_rate_ = false;  // Options of the user's own need not have one.
    }
  }

  torch::optim::Optimizer& optimizer() const { return optimizer_; }
  Stock stock() const { return stock_; }
  bool has_rate() const { return has_rate_; }

  [[gnu::cold]] std::string name() const {
    const std::string full = c10::demangle(typeid(optimizer_).name());
    return full.starts_with("torch::optim::") ? full.substr(full.rfind(':') + 1) : full;
  }

  /// Returns which of the registry's parameters the optimizer holds, and throws if those are the wrong ones.
  [[gnu::cold]] std::vector<bool> check(const Registry& registry) {
    const NamedTensors& parameters = registry.parameters();
    std::vector<bool> held(parameters.size());
    group_of_.assign(parameters.size(), 0);
    for (std::size_t group = 0; group < optimizer_.param_groups().size(); ++group) {
      std::vector<at::Tensor>& tensors = optimizer_.param_groups()[group].params();
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        const auto index = registry.index_of(tensors[i]);
        if (!index) refuse_stranger(registry, tensors[i], group, i);
        if (held[*index] && group_of_[*index] != group)
          fail({"parameter ", parameters[*index].name, " is in two of the optimizer's groups"});
        // `parameters()` lists a tied weight twice, and the optimizer's own `step` would update it twice.
        if (held[*index] && stock_ == Stock::none) tensors.erase(tensors.begin() + static_cast<std::ptrdiff_t>(i--));
        held[*index] = true;
        group_of_[*index] = group;
      }
    }
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (held[i] || !parameters[i].tensor.requires_grad()) continue;
      fail({"parameter ", parameters[i].name,
            " requires a gradient, but the optimizer does not hold it; add it, or turn its requires_grad off"});
    }
    return held;
  }

  std::size_t group_of(std::size_t parameter) const { return group_of_[parameter]; }

  /// In checkpoints a group goes by the least of its parameters' names, so the order of neither matters.
  [[gnu::cold]] Strings group_names(const Registry& registry) const {
    Strings names;
    for (const auto& group : optimizer_.param_groups()) {
      std::string least = text({"\x7f", names.size()});
      for (const at::Tensor& tensor : group.params())
        least = std::min(least, registry.parameters()[registry.index_of(tensor).value_or(0)].name);
      names.push_back(least);
    }
    return names;
  }

  void add_layout(Hash& hash) const {
    for (const auto& group : optimizer_.param_groups()) {
      hash.word(group.params().size());
      for (const at::Tensor& tensor : group.params())
        hash.word(reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl()));
    }
  }

  /// Calls `visit(group, name, value)` for each option that ranks with one gradient must agree on.
  void visit_options(c10::function_ref<void(std::size_t, const char*, double)> visit) const {
    for (std::size_t group = 0; has_rate_ && group < optimizer_.param_groups().size(); ++group) {
      const auto& options = optimizer_.param_groups()[group].options();
      if (stock_ == Stock::none) {
        visit(group, "lr", options.get_lr());
      } else {
        StockOptions(stock_, options).each([&](const char* name, double& value) { visit(group, name, value); });
      }
    }
  }

  torch::optim::OptimizerParamState* state_of(const at::Tensor& parameter) const {
    const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
    return found == optimizer_.state().end() ? nullptr : found->second.get();
  }

  /// Brings existing state to its parameter's device and type, and cuts it down to this rank's share.
  [[gnu::cold]] void align_state(const NamedTensors& parameters, const Shares& shares) {
    homes_.resize(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const at::Tensor& weight = parameters[i].tensor;
      const Home before = std::exchange(homes_[i], Home{weight.device(), weight.scalar_type()});
      if (!shares.owns(i)) optimizer_.state().erase(weight.unsafeGetTensorImpl());
      torch::optim::OptimizerParamState* const state = state_of(weight);
      if (!state) continue;
      if (stock_ == Stock::none) {
        if (before.type != at::ScalarType::Undefined && before != homes_[i])
          move_foreign(*state, before, parameters[i]);
        continue;
      }
      for (at::Tensor* const tensor : StockState(stock_, *state).tensors) {
        if (tensor && tensor->defined())
          align(*tensor, parameters[i].name, weight, shares.own(i, weight.numel()), shares);
      }
    }
  }

  /// Updates this rank's share of the used parameters.
  void step(const std::vector<Place>& places, const NamedTensors& parameters, const Shares& shares) {
    if (stock_ == Stock::none) return step_foreign(places, shares);
    for (std::size_t group = 0; group < optimizer_.param_groups().size(); ++group) {
      const StockOptions options(stock_, optimizer_.param_groups()[group].options());
      std::vector<FusedCall> calls;
      std::vector<std::pair<at::Tensor, at::Tensor>> copies;
      for (const Place& place : places) {
        if (!place.used || group_of_[place.parameter] != group) continue;
        // The kernels walk raw memory, so a strided weight is updated through a copy.
        at::Tensor weight = place.weight.contiguous();
        if (!weight.is_same(place.weight)) copies.emplace_back(place.weight, weight);
        if (shares.sharded())
          weight = weight.as_strided(place.span.length, 1, weight.storage_offset() + place.span.begin);
        enlist(calls, place, std::move(weight), options, parameters[place.parameter].name, shares);
      }
      for (FusedCall& call : calls) call.run(options);
      for (const auto& [weight, copy] : copies) weight.copy_(copy);
    }
  }

 private:
  struct Home {
    at::Device device = at::kCPU;
    at::ScalarType type = at::ScalarType::Undefined;
    bool operator==(const Home&) const = default;
  };

  static at::Tensor typed_gradient(const Place& place) {
    const at::ScalarType type = place.weight.scalar_type();
    return place.gradient.scalar_type() == type ? place.gradient : place.gradient.to(type);
  }

  void enlist(std::vector<FusedCall>& calls, const Place& place, at::Tensor weight, const StockOptions& options,
              const std::string& name, const Shares& shares) {
    const std::size_t moments = options.moments();
    std::optional<StockState> state;
    bool first = false;
    if (moments > 0) {
      auto& kept = optimizer_.state()[place.weight.unsafeGetTensorImpl()];
      if (!kept) kept = StockState::make(stock_);
      state.emplace(stock_, *kept);
      first = stock_ == Stock::sgd && !state->tensors[0]->defined();
      if (state->step) ++*state->step;
      for (std::size_t i = 0; i < moments; ++i) {
        at::Tensor& moment = *state->tensors[i];
        if (!moment.defined()) moment = at::zeros(weight.sizes(), weight.options());
        // The user may have loaded other state since the last step.
        const bool fits = moment.sizes() == weight.sizes() && moment.is_contiguous() &&
                          moment.dtype() == weight.dtype() && moment.device() == weight.device();
        if (!fits) align(moment, name, place.weight, place.span, shares);
      }
    }
    if (weight.numel() == 0) return;
    auto call = std::find_if(calls.begin(), calls.end(), [&](const FusedCall& c) { return c.takes(weight, first); });
    FusedCall& chosen = call != calls.end() ? *call : calls.emplace_back(weight, first);
    chosen.add(std::move(weight), typed_gradient(place), state ? &*state : nullptr, moments);
  }

  [[gnu::cold]] static void align(at::Tensor& moment, const std::string& name, const at::Tensor& weight, Span span,
                                  const Shares& shares) {
    if (moment.numel() != span.length && moment.numel() != weight.numel()) {
      fail({"the optimizer's state for ", name, " has ", moment.numel(), " elements, not ", span.length,
            "; to change how it is sharded, go through trainer.save() and load()"});
    }
    if (moment.numel() != span.length) moment = moment.reshape(-1).narrow(0, span.begin, span.length).clone();
    moment = moment.to(weight.device(), weight.scalar_type()).contiguous();
    moment = moment.view(shares.sharded() ? at::IntArrayRef(span.length) : weight.sizes());
  }

  void step_foreign(const std::vector<Place>& places, const Shares& shares) {
    for (const Place& place : places) {
      if (place.used && shares.owns(place.parameter)) place.weight.mutable_grad() = typed_gradient(place);
    }
    optimizer_.step();
  }

  /// All that can be done with state of an unknown type is to write it out and read it back.
  [[gnu::cold]] static void move_foreign(torch::optim::OptimizerParamState& state, Home before,
                                         const NamedTensor& parameter) {
    const auto reread = [](torch::serialize::OutputArchive& written, torch::serialize::InputArchive& read) {
      const std::string bytes = bytes_of(written);
      read.load_from(bytes.data(), bytes.size());
    };
    torch::serialize::OutputArchive original, moved;
    torch::serialize::InputArchive old_values, new_values;
    try {
      std::as_const(state).serialize(original);
    } catch (const c10::Error&) {
      fail({"parameter ", parameter.name,
            " has moved, and its optimizer state cannot follow; give that state a serialize()"});
    }
    reread(original, old_values);
    for (const std::string& key : old_values.keys()) {
      c10::IValue value;
      old_values.read(key, value);
      if (value.isTensor() && value.toTensor().device() == before.device) {
        const at::ScalarType type = value.toTensor().scalar_type();
        value =
            value.toTensor().to(parameter.tensor.device(), type == before.type ? parameter.tensor.scalar_type() : type);
      }
      moved.write(key, value);
    }
    reread(moved, new_values);
    state.serialize(new_values);
  }

  [[noreturn, gnu::cold]] static void refuse_stranger(const Registry& registry, const at::Tensor& tensor,
                                                      std::size_t group, std::size_t index) {
    for (const NamedTensor& frozen : registry.frozen()) {
      if (frozen.tensor.is_same(tensor))
        fail({"the optimizer holds ", frozen.name, ", which belongs to a Frozen model; leave it out"});
    }
    fail({"the optimizer holds a tensor that belongs to none of the trainer's models: ", shape_of(tensor),
          ", parameter ", index, " of group ", group, "; add its model to Wrapped<...>, or leave it out"});
  }

  torch::optim::Optimizer& optimizer_;
  Stock stock_;
  bool has_rate_ = true;
  std::vector<std::size_t> group_of_;
  std::vector<Home> homes_;  // Where each parameter was when last seen.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
