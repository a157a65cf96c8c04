// The trainers and modules that go into one checkpoint, and their models' tensors.
#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>

#include "lockstep/checkpoint/checkpointable.hpp"
#include "lockstep/checkpoint/record.hpp"
#include "lockstep/compat/autograd_history.hpp"
#include "lockstep/compat/scheduler.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The tensors by which `Ownership` knows these models.
[[gnu::cold]] inline Tensors identity_of(const CheckpointMembers& members) {
  Tensors all;
  for (const CheckpointMember& member : members) {
    const ModelTensors model = member.state->tensors();
    const bool only_buffers = model.parameters.empty() && model.frozen.empty();
    append(all, tensors_of(only_buffers ? model.buffers : model.parameters));
    append(all, tensors_of(model.frozen));
  }
  // One that was made for the occasion, as a scheduler's count is, would be another at each save.
  std::erase_if(all, [](const at::Tensor& tensor) { return tensor.use_count() == 1; });
  return all;
}

/// A module that no trainer updates. It is never left out as frozen, since the program may change it by hand.
class SavedModule final : public Checkpointable {
 public:
  explicit SavedModule(Model model) : model_(std::move(model)) {}

  ModelTensors tensors() override {
    return {.parameters = without_ties(model_.parameters()),
            .buffers = without_ties(model_.buffers()),
            .aliases = aliases_in(model_.tensors())};
  }

 private:
  Model model_;
};

/// One of LibTorch's schedulers. The rates are the optimizer's, so its state is the count of its steps.
class SavedScheduler final : public Checkpointable {
 public:
  explicit SavedScheduler(torch::optim::LRScheduler& scheduler) : steps_(step_count_of(scheduler)) {}

  ModelTensors tensors() override { return {.buffers = {{"step_count", at::from_blob(&steps_, {}, at::kInt)}}}; }

 private:
  unsigned& steps_;
};

/// Reads a model's section. Of a sharded parameter it keeps this rank's piece, so it never holds more than one whole.
[[gnu::cold]] inline Values read_held_part(SavedValues& saved, const ModelTensors& model) {
  Values values;
  for (const NamedTensors* list : {&model.parameters, &model.frozen}) {
    for (const auto& [name, tensor] : *list) {
      if (!model.pieces.contains(name) || !saved.has(name)) continue;
      c10::IValue& value = values[name] = saved.read(name);
      if (!value.isTensor()) continue;
      if (value.toTensor().sizes() != tensor.sizes() || value.toTensor().dtype() != tensor.dtype())
        fail(
            {"it is for another model: it has ", name, " as ", shape_of(value.toTensor()), ", not ", shape_of(tensor)});
      value = model.pieces.at(name).cut_from(value.toTensor());
    }
  }
  for (const std::string& name : saved.names("")) {
    if (!values.contains(name)) values[name] = saved.read(name);
  }
  return values;
}

/// Saved tensors that are known to fit their models.
class PendingTensors : Immovable {
 public:
  ~PendingTensors() {
    for (const auto& [parameter, data] : resized_) replace_data(parameter, data);
  }

  /// Throws unless `saved` has all of the model, and no more. A local buffer may be missing. An edited parameter takes
  /// its saved shape now, since the optimizer's state is read by that, and loses it again unless `install` follows.
  [[gnu::cold]] void add(const ModelTensors& model, Values saved) {
    Values parameters;  // By name, so that the error does not depend on the order of registration.
    for (const NamedTensors* list : {&model.parameters, &model.frozen}) {
      for (const NamedTensor& named : *list) {
        const bool is_left_out = saved.contains(named.name) && saved[named.name].isString();
        parameters[named.name] = is_left_out ? named.tensor : model.held(named);
      }
    }
    for (const std::string& name : model.edited) {
      if (parameters.contains(name) && saved.contains(name) && !model.pieces.contains(name))
        resize(parameters[name].toTensor(), saved[name]);
    }
    for (const auto& [name, tensor] : parameters) take({name, tensor.toTensor()}, saved, /*reshapes=*/false);
    for (const NamedTensor& named : model.buffers) take(named, saved, /*reshapes=*/true);
    for (const NamedTensor& named : model.local_buffers) {
      if (saved.contains(named.name)) take(named, saved, /*reshapes=*/true);
    }
    if (!saved.empty()) fail({"it is for another model: this one has no ", saved.begin()->first});
  }

  /// The frozen weights that the checkpoint does not hold. A load leaves them alone.
  const Tensors& left_out() const { return left_out_; }

  /// Takes copies of the model's tensors as they are now, but for those that a load leaves alone.
  [[gnu::cold]] void keep(const ModelTensors& model, const Tensors& left_out) {
    for (const NamedTensors* list : model.all_lists()) {
      for (const NamedTensor& named : *list) {
        if (std::ranges::any_of(left_out, [&](const at::Tensor& each) { return each.is_same(named.tensor); })) continue;
        if (list == &model.frozen_models && std::ranges::count(model.changed_in_frozen_models, named.name) == 0)
          continue;
        live_.push_back(model.held(named));
        saved_.push_back(on_host(live_.back()).clone());
      }
    }
  }

  [[gnu::cold]] void install() {
    resized_.clear();
    for (std::size_t i = 0; i < live_.size(); ++i) {
      if (live_[i].sizes() != saved_[i].sizes()) {
        const c10::InferenceMode as_it_was_made(live_[i].is_inference());
        replace_data(live_[i], at::empty(saved_[i].sizes(), live_[i].options()));
      }
      overwrite(live_[i], saved_[i]);
    }
    at::autocast::clear_cache();
  }

 private:
  [[gnu::cold]] void resize(const at::Tensor& parameter, const c10::IValue& saved) {
    const at::IntArrayRef sizes = saved.isTensor() ? saved.toTensor().sizes() : parameter.sizes();
    if (sizes == parameter.sizes() || sizes.empty() || parameter.dim() == 0) return;
    if (sizes.slice(1) != parameter.sizes().slice(1)) return;
    resized_.emplace_back(parameter, parameter.variable_data());
    replace_data(parameter, at::empty(sizes, parameter.options().memory_format(parameter.suggest_memory_format())));
  }

  [[gnu::cold]] void take(const NamedTensor& named, Values& saved, bool reshapes) {
    const auto& [name, tensor] = named;
    if (!saved.contains(name)) fail({"it is for another model: it lacks ", name});
    const c10::IValue value = saved[name];
    saved.erase(name);
    if (value.isString()) {
      if (value.toStringRef() == fingerprint(tensor)) return left_out_.push_back(tensor);
      fail({"it leaves out the frozen parameter ", name, ", which was ", value.toStringRef(), " and is now ",
            fingerprint(tensor), "; give the model the same frozen weights before you load"});
    }
    const at::Tensor& found = value.toTensor();
    if (found.scalar_type() != tensor.scalar_type() || (!reshapes && found.sizes() != tensor.sizes()))
      fail({"it is for another model: it has ", name, " as ", shape_of(found), ", not ", shape_of(tensor)});
    live_.push_back(tensor);
    saved_.push_back(found);
  }

  Tensors live_;
  Tensors saved_;
  Tensors left_out_;
  std::vector<std::pair<at::Tensor, at::Tensor>> resized_;  // Each with the data that it had.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
