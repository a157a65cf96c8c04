// One view of the three kinds of model handle.
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <concepts>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A tensor and its `name`.
struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

using NamedTensors = std::vector<NamedTensor>;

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
  explicit Model(const torch::jit::Module& script) : script_(script) {}

  bool empty() const { return !module_ && !script_; }

  /// A tied tensor is listed under each of its names.
  std::vector<NamedTensor> parameters() const { return list(&torch::nn::Module::named_parameters, true); }
  std::vector<NamedTensor> buffers() const { return list(&torch::nn::Module::named_buffers, false); }

  /// A scripted forward may replace a buffer with a new tensor, so a list of them does not keep.
  bool replaces_buffers() const { return script_.has_value(); }

  /// Every submodule's training flag, parents first.
  std::vector<bool> modes() const {
    std::vector<bool> flags;
    for (const Model& part : parts()) {
      flags.push_back(part.script_ ? part.script_->is_training() : part.module_->is_training());
    }
    return flags;
  }

  void set_modes(const std::vector<bool>& flags) {
    std::vector<Model> all = parts();
    for (std::size_t i = 0; i < all.size() && i < flags.size(); ++i) all[i].train(flags[i]);
  }

  void train(bool on) {
    if (module_) module_->train(on);
    // A frozen script has lost its flag.
    if (script_ && script_->hasattr("training")) script_->train(on);
  }

 private:
  using Lister = torch::OrderedDict<std::string, at::Tensor> (torch::nn::Module::*)(bool) const;

  [[gnu::cold]] std::vector<NamedTensor> list(Lister lister, bool parameters) const {
    std::vector<NamedTensor> found;
    if (script_) list_script(*script_->_ivalue(), "", parameters, found);
    if (module_) {
      for (const auto& item : ((*module_).*lister)(true)) {
        if (item.value().defined()) found.push_back({item.key(), item.value()});
      }
    }
    return found;
  }

  [[gnu::cold]] static void list_script(const c10::ivalue::Object& object, const std::string& prefix, bool parameters,
                                        std::vector<NamedTensor>& found) {
    const auto type = object.type();
    for (std::size_t i = 0; i < type->numAttributes(); ++i) {
      const c10::IValue& value = object.getSlot(i);
      if (value.isTensor() && (parameters ? type->is_parameter(i) : type->is_buffer(i)) && value.toTensor().defined()) {
        found.push_back({prefix + type->getAttributeName(i), value.toTensor()});
      }
    }
    for (std::size_t i = 0; i < type->numAttributes(); ++i) {
      const c10::IValue& value = object.getSlot(i);
      if (value.isModule())
        list_script(value.toObjectRef(), prefix + type->getAttributeName(i) + ".", parameters, found);
    }
  }

  std::vector<Model> parts() const {
    std::vector<Model> all;
    if (script_) {
      for (const torch::jit::Module& part : script_->modules()) all.emplace_back(part);
    } else {
      all.push_back(*this);
      for (const auto& part : module_->modules(false)) all.emplace_back(part);
    }
    return all;
  }

  std::shared_ptr<torch::nn::Module> module_;
  std::optional<torch::jit::Module> script_;
};

/// A model, and whether it is `Frozen`.
struct Role {
  Model model;
  bool frozen = false;
};

}  // namespace detail

/// The models' parameters, a tied one once, for an optimizer's constructor.
std::vector<at::Tensor> parameters(const detail::ModelHandle auto&... models) {
  std::vector<at::Tensor> all;
  ska::flat_hash_set<const void*> seen;
  for (const detail::Model& model : {detail::Model(models)...}) {
    for (NamedTensor& named : model.parameters()) {
      if (seen.insert(named.tensor.unsafeGetTensorImpl()).second) all.push_back(std::move(named.tensor));
    }
  }
  return all;
}

}}  // namespace lockstep::LOCKSTEP_ABI
