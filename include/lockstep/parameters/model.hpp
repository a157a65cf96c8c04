// One view of the three kinds of model handle.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <concepts>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/support/error.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A tensor and its `name`.
struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

using NamedTensors = std::vector<NamedTensor>;

/// The tensors of a list, without their names.
inline Tensors tensors_of(const NamedTensors& named) {
  Tensors tensors;
  tensors.reserve(named.size());
  for (const NamedTensor& each : named) tensors.push_back(each.tensor);
  return tensors;
}

namespace detail {

// An incomplete type is no error to any of these.
template <class M>
concept BareModule = std::convertible_to<M*, torch::nn::Module*>;

template <class M>
concept ModuleHolder =
    requires { sizeof(M); } && !std::is_const_v<M> && std::is_base_of_v<torch::detail::ModuleHolderIndicator, M>;

template <class M>
concept ModulePointer =
    std::same_as<M, std::shared_ptr<typename M::element_type>> && BareModule<typename M::element_type>;

template <class M>
concept ModelHandle = ModuleHolder<M> || ModulePointer<M> || std::same_as<M, torch::jit::Module>;

class Model {
 public:
  template <ModuleHolder M>
  explicit Model(const M& holder) : module_(holder.is_empty() ? nullptr : holder.ptr()) {}
  template <ModulePointer M>
  explicit Model(const M& pointer) : module_(pointer) {}
  explicit Model(const torch::jit::Module& script) : script_(script._ivalue()) {}

  bool empty() const { return !module_ && !script_; }

  /// A tied tensor is listed under each of its names.
  NamedTensors parameters() const { return list(/*parameters=*/true); }
  NamedTensors buffers() const { return list(/*parameters=*/false); }

  NamedTensors tensors() const {
    NamedTensors all = parameters();
    append(all, buffers());
    return all;
  }

  /// A scripted forward may replace a buffer with a new tensor, so a list of them does not keep.
  bool replaces_buffers() const { return script_.defined(); }

  /// Every submodule's training flag, parents first.
  std::vector<bool> modes() const {
    std::vector<bool> flags;
    visit_modes([&](bool training) {
      flags.push_back(training);
      return std::nullopt;
    });
    return flags;
  }

  void set_modes(const std::vector<bool>& flags) const {
    std::size_t next = 0;
    visit_modes([&](bool) { return next < flags.size() ? std::optional(flags[next++]) : std::nullopt; });
  }

  void train(bool on) const {
    module_ ? module_->train(on) : visit_modes([&](bool) { return on; });
  }

 private:
  using Script = c10::ivalue::Object;

  /// Calls `visit(module, prefix of its names)` for a script and its submodules, parents first.
  [[gnu::cold]] static void visit_scripts(Script& script, const std::string& prefix,
                                          c10::function_ref<void(Script&, const std::string&)> visit) {
    visit(script, prefix);
    for (std::size_t i = 0; i < script.slots().size(); ++i) {
      if (script.getSlot(i).isModule())
        visit_scripts(script.getSlot(i).toObjectRef(), text({prefix, script.type()->getAttributeName(i), "."}), visit);
    }
  }

  [[gnu::cold]] NamedTensors list(bool parameters) const {
    NamedTensors found;
    const auto add = [&](const std::string& name, const at::Tensor& tensor) {
      if (tensor.defined()) found.push_back({name, tensor});
    };
    const auto add_own = [&](const Script& script, const std::string& prefix) {
      const auto type = script.type();
      for (std::size_t i = 0; i < type->numAttributes(); ++i) {
        if (script.getSlot(i).isTensor() && (parameters ? type->is_parameter(i) : type->is_buffer(i)))
          add(prefix + type->getAttributeName(i), script.getSlot(i).toTensor());
      }
    };
    if (script_) visit_scripts(*script_, "", add_own);
    if (!module_) return found;
    for (const auto& item : parameters ? module_->named_parameters() : module_->named_buffers())
      add(item.key(), item.value());
    return found;
  }

  /// A submodule takes the flag that `visit` returns for its own, if any.
  [[gnu::cold]] void visit_modes(c10::function_ref<std::optional<bool>(bool)> visit) const {
    const auto visit_module = [&](torch::nn::Module& module) {
      if (const auto wanted = visit(module.is_training())) module.train(*wanted);
    };
    const auto visit_script = [&](Script& script, const std::string&) {
      const auto slot = script.type()->findAttributeSlot("training");  // A frozen script has lost it.
      const auto wanted = visit(!slot || script.getSlot(*slot).toBool());
      if (slot && wanted) script.setSlot(*slot, *wanted);
    };
    if (script_) return visit_scripts(*script_, "", visit_script);
    visit_module(*module_);
    for (const auto& part : module_->modules(/*include_self=*/false)) visit_module(*part);
  }

  std::shared_ptr<torch::nn::Module> module_;
  c10::intrusive_ptr<Script> script_;
};

/// Each tensor once, where it first stands. A tied one goes by the least of its names, which does not depend on the
/// order of registration.
[[gnu::cold]] inline NamedTensors without_ties(const NamedTensors& listed) {
  NamedTensors once;
  ska::flat_hash_map<const void*, std::size_t> seen;
  for (const NamedTensor& named : listed) {
    const auto [place, fresh] = seen.emplace(named.tensor.unsafeGetTensorImpl(), once.size());
    if (fresh) once.push_back(named);
    if (named.name < once[place->second].name) once[place->second].name = named.name;
  }
  return once;
}

/// For each name that `without_ties` drops, the one that it keeps.
[[gnu::cold]] inline Values aliases_in(const NamedTensors& listed) {
  ska::flat_hash_map<const void*, std::string> kept;
  for (const auto& [name, tensor] : without_ties(listed)) kept[tensor.unsafeGetTensorImpl()] = name;
  Values aliases;
  for (const auto& [name, tensor] : listed) {
    if (const std::string& least = kept[tensor.unsafeGetTensorImpl()]; least != name) aliases[name] = least;
  }
  return aliases;
}

/// A model, and whether it is `Frozen`.
struct Role {
  Model model;
  bool frozen = false;
};

}  // namespace detail

/// The models' parameters, a tied one once, for an optimizer's constructor.
Tensors parameters(const detail::ModelHandle auto&... models) {
  NamedTensors all;
  for (const detail::Model& model : {detail::Model(models)...}) detail::append(all, model.parameters());
  return tensors_of(detail::without_ties(all));
}

}}  // namespace lockstep::LOCKSTEP_ABI
