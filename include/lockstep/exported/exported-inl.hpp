// Builds the module from its file, and runs a call of it.
#pragma once

#include <ATen/autocast_mode.h>

#include "lockstep/exported/backward.hpp"
#include "lockstep/exported/checks.hpp"
#include "lockstep/exported/exported.hpp"
#include "lockstep/exported/file.hpp"
#include "lockstep/parameters/tensor_lists.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {
namespace exported {

/// The module that holds the dotted `name`, which is left with its last part.
[[gnu::cold]] inline torch::nn::Module& parent_of(torch::nn::Module& root, const Strings& names,
                                                  const std::vector<std::shared_ptr<torch::nn::Module>>& modules,
                                                  std::string& name) {
  const std::size_t dot = name.rfind('.');
  if (dot == std::string::npos) return root;
  const auto parent = std::find(names.begin(), names.end(), name.substr(0, dot));
  name.erase(0, dot + 1);
  return *modules.at(static_cast<std::size_t>(parent - names.begin()));
}

[[noreturn, gnu::cold]] inline void refuse_input_count(const CompiledModel& model, std::size_t given) {
  std::string names;
  for (std::size_t place = model.state_count; place < model.primals.size(); ++place)
    names += text({names.empty() ? "" : ", ", model.primals[place].name});
  fail({model.path, " takes the inputs (", names, "), but was given ", given, given == 1 ? " tensor" : " tensors"});
}

/// Whether the caller is under autocast, which cannot change the types inside compiled code.
inline bool under_autocast(CompiledModel& model) {
  const at::DeviceType device = model.device.type();
  if (!at::autocast::is_autocast_enabled(device)) return false;
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  if (type != model.autocast && !std::exchange(model.warned_of_autocast, true)) {
    warn({model.path, " keeps the precision that it was exported in; for autocast to reach inside it, export it with ",
          "autocast=torch.", type == at::kHalf ? "float16" : "bfloat16"});
  }
  return true;
}

/// Small gradients vanish in float16 unless the loss is scaled, as Autocast<torch::kFloat16> does.
inline void require_loss_scaling(const CompiledModel& model, bool autocast) {
  if (model.autocast != at::kHalf) return;
  if (autocast && at::autocast::get_autocast_dtype(model.device.type()) == at::kHalf) return;
  fail({model.path, " computes in float16, and would lose small gradients; train it under Autocast<torch::kFloat16>"});
}

/// Autocast's copy of a sharded weight goes with that weight, and is made again for backward.
inline Tensors run_forward(const CompiledModel& model, const Program& program, const Tensors& primals) {
  std::map<std::size_t, at::Tensor> copies;
  const auto keep_cast = [&](std::size_t result, at::Tensor& copy) {
    const auto cast = std::ranges::find(program.casts, static_cast<std::int64_t>(result), &SavedCast::result);
    if (cast == program.casts.end()) return;
    const at::Tensor& weight = primals.at(cast->primal);
    const auto manager = ManagedMemory::of(weight);
    if (!manager || !copy.is_non_overlapping_and_dense() || copy.nbytes() != copy.storage().nbytes()) return;
    manager->note_cast(alias(weight, cast->offset, cast->sizes, cast->strides), copies[result] = std::move(copy));
  };
  const bool may_be_sharded = std::ranges::any_of(
      program.casts, [&](const SavedCast& cast) { return primals.at(cast.primal).key_set().has(managed_key); });
  Tensors results = PackageRun(model, program.package,
                               may_be_sharded ? PackageRun::TakeResult(keep_cast) : PackageRun::TakeResult())(primals);
  for (auto& [result, copy] : copies) results[result] = std::move(copy);
  return results;
}

inline void update_buffers(const Program& program, at::TensorList state, at::TensorList results) {
  const at::NoGradGuard no_grad;
  CopyList updates;
  for (std::size_t i = 0; i < program.updated.size(); ++i)
    updates.add(state.at(program.updated[i]), results.at(program.output_count + i));
  updates.flush();
}

}  // namespace exported

LOCKSTEP_INLINE ExportedModule::ExportedModule(const std::string& path, at::Device device)
    : Module("lockstep::Exported"), compiled_(new_shared<exported::CompiledModel>()) {
  exported::CompiledModel& model = *compiled_;
  model.path = path;
  with_context({"cannot load the exported model ", path}, [&] {
    exported::RecordReader records(path);
    const std::string manifest = records.next();
    exported::ManifestReader in(manifest);
    model.device = exported::check_platform(in, device);
    model.autocast = in.type();

    const Strings modules = in.words();
    for (std::string name : modules) {
      Module& parent = exported::parent_of(*this, modules, submodules_, name);
      submodules_.push_back(parent.register_module(name, std::make_shared<Module>("Module")));
    }

    for (std::int64_t left = in.number(); left > 0; --left) {
      const Strings names = in.words();
      const std::string kind = in.word();
      const bool trained = in.number() != 0;
      model.primals.push_back({.name = names.at(0), .type = in.type(), .sizes = in.numbers(), .order = in.numbers()});
      state_.push_back(records.next_tensor(model.primals.back()).to(model.device));
      for (std::string name : names) {
        Module& parent = exported::parent_of(*this, modules, submodules_, name);
        if (kind == "parameter") parent.register_parameter(name, state_.back(), trained);
        if (kind == "buffer") parent.register_buffer(name, state_.back());
      }
    }
    model.state_count = state_.size();
    for (std::int64_t left = in.number(); left > 0; --left)
      model.primals.push_back({.name = in.word(), .type = in.type(), .order = in.numbers()});

    // Loading a package runs some of its code, so that waits until the whole file has proved intact.
    Strings packages;
    for (std::int64_t left = in.number(); left > 0; --left) packages.push_back(records.next());
    for (std::int64_t left = in.number(); left > 0; --left) model.programs.push_back(exported::read_program(in));
    exported::read_casts(in, model.programs);
    AotiPackage::load_dependencies();
    const c10::DeviceGuard on_device(model.device);  // A package that loads makes its GPU the current one.
    for (const std::string& package : packages)
      model.packages.emplace_back(new_shared<AotiPackage>(package, model.device));
  });
}

LOCKSTEP_INLINE Tensors ExportedModule::parameters(bool recurse) const {
  NamedTensors all;
  for (const auto& each : named_parameters(recurse)) all.push_back({each.key(), each.value()});
  return tensors_of(without_ties(all));
}

LOCKSTEP_INLINE Tensors ExportedModule::outputs(at::TensorList inputs) {
  exported::CompiledModel& model = *compiled_;
  if (state_.size() + inputs.size() != model.primals.size()) exported::refuse_input_count(model, inputs.size());
  for (const auto& submodule : submodules_) {
    if (submodule->is_training() != is_training())
      fail({model.path, ": a submodule cannot have a mode of its own; call train() or eval() on the whole model"});
  }

  // Under autocast, a C++ layer before this model may give it either type.
  const bool autocast = exported::under_autocast(model);
  Tensors primals = state_;
  exported::Numbers sizes;
  for (const at::Tensor& input : inputs) {
    const at::ScalarType type = model.primals[primals.size()].type;
    const bool casts = autocast && input.defined() && input.is_floating_point() && at::isFloatingType(type);
    primals.push_back(casts ? input.to(type) : input);
  }
  for (std::size_t place = 0; place < primals.size(); ++place) exported::check_primal(model, place, primals[place]);
  for (const at::Tensor& input : inputs) sizes.insert(sizes.end(), input.sizes().begin(), input.sizes().end());
  const exported::Program& program = exported::find_program(model, is_training(), inputs, sizes);
  const exported::Backward* const backward = exported::find_backward(model, program, primals);
  if (backward != nullptr && is_training()) exported::require_loss_scaling(model, autocast);

  Tensors values;
  values.reserve(primals.size());
  for (std::size_t place = 0; place < primals.size(); ++place)
    values.push_back(exported::in_order(primals[place], model.primals[place].order));
  for (const std::int64_t place : program.updated) {
    // Backward needs such a buffer as it is now.
    if (backward != nullptr && exported::contains(program.read, place))
      values.at(place) = exported::copy_in_order(values.at(place), model.primals[place].order);
  }
  const Tensors results = exported::run_forward(model, program, values);
  exported::update_buffers(program, state_, results);
  Tensors outputs = at::TensorList(results).slice(0, program.output_count).vec();

  if (backward != nullptr) {
    Tensors receivers, differentiable;
    receivers.reserve(backward->receivers.size());
    differentiable.reserve(program.differentiable_outputs.size());
    for (const std::int64_t place : backward->receivers) receivers.push_back(primals.at(place));
    for (const std::int64_t output : program.differentiable_outputs) differentiable.push_back(outputs.at(output));
    values.insert(values.end(), results.begin(), results.end());
    attach_node("ExportedBackward", receivers, differentiable,
                exported::CompiledBackward(compiled_, program, *backward, std::move(sizes), values));
  }

  // Without autocast of its own, the caller's loss would be computed in 16 bits.
  for (at::Tensor& output : outputs) {
    if (!autocast && output.scalar_type() == model.autocast) output = output.to(at::kFloat);
  }
  return outputs;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
