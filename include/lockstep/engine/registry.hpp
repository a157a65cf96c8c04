// The trainer's tensors, each once, by name.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/parameters/model.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using NamedTensors = std::vector<NamedTensor>;

/// A model, and whether it is `Frozen`.
struct Role {
  Model model;
  bool frozen = false;
};

class Registry {
 public:
  [[gnu::cold]] explicit Registry(std::vector<Role> roles) : roles_(std::move(roles)) {
    for (std::size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i].model.empty()) fail({"model ", i, " is an empty handle; construct it before the trainer"});
      replaces_buffers_ = replaces_buffers_ || roles_[i].model.replaces_buffers();
    }
    parameters_ = list(&Model::parameters, false);
    frozen_ = list(&Model::parameters, true);
    list_buffers();
    for (std::size_t i = 0; i < parameters_.size(); ++i) indices_[parameters_[i].tensor.unsafeGetTensorImpl()] = i;
    for (const NamedTensor& frozen : frozen_) {
      if (const auto index = index_of(frozen.tensor)) {
        fail({"parameter ", parameters_[*index].name, " is tied to ", frozen.name,
              " of a Frozen model; it cannot be both"});
      }
    }
    for (const NamedTensor& parameter : parameters_) {
      if (parameter.tensor.layout() != at::kStrided || parameter.tensor.is_complex()) {
        fail({"parameter ", parameter.name, " is sparse or complex; store it as a dense, real tensor"});
      }
    }
  }

  /// Of the trained models, whether or not they require gradients just now.
  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& frozen() const { return frozen_; }

  const NamedTensors& buffers() {
    if (replaces_buffers_) list_buffers();
    return buffers_;
  }

  /// With those of the frozen models, which a forward may move too.
  const NamedTensors& all_buffers() {
    if (replaces_buffers_) list_buffers();
    return all_buffers_;
  }

  std::vector<Role>& roles() { return roles_; }

  std::optional<std::size_t> index_of(const at::Tensor& tensor) const {
    const auto found = indices_.find(tensor.unsafeGetTensorImpl());
    return found == indices_.end() ? std::nullopt : std::optional(found->second);
  }

  /// For results: the first GPU that holds a parameter, if any, and double if any parameter is.
  at::TensorOptions result_options() const {
    at::TensorOptions options = at::dtype(at::kFloat).device(at::kCPU);
    for (const NamedTensor& parameter : parameters_) {
      if (options.device().is_cpu()) options = options.device(parameter.tensor.device());
      if (parameter.tensor.scalar_type() == at::kDouble) options = options.dtype(at::kDouble);
    }
    return options;
  }

  /// A parameter that was registered since would be neither trained nor saved. This walks the models, so not every
  /// step.
  [[gnu::cold]] void refuse_newcomers() const {
    for (const NamedTensor& parameter : list(&Model::parameters, false)) {
      if (!index_of(parameter.tensor))
        fail({"parameter ", parameter.name, " was registered after the trainer was built; build a new trainer"});
    }
  }

  /// Changes whenever the buckets have to be built again. Cheap enough for every step.
  void add_layout(Hash& hash) const {
    for (const NamedTensor& parameter : parameters_) {
      const at::Tensor& tensor = parameter.tensor;
      hash.word(static_cast<std::uint64_t>(tensor.scalar_type())).word(std::hash<at::Device>()(tensor.device()));
      hash.word(tensor.requires_grad() ? 1 : 0);
      for (const std::int64_t length : tensor.sizes()) hash.word(length);
    }
  }

  /// What the ranks must agree on.
  [[gnu::cold]] Strings facts() {
    const auto fact = [](const char* kind, const NamedTensor& named, const char* more) {
      return text({kind, named.name, " ", shape_of(named.tensor), " on ",
                   c10::DeviceTypeName(named.tensor.device().type()), more});
    };
    Strings lines;
    for (const NamedTensor& named : parameters_) {
      lines.push_back(
          fact("parameter ", named, named.tensor.requires_grad() ? " with requires_grad" : " without requires_grad"));
    }
    for (const NamedTensor& named : all_buffers()) lines.push_back(fact("buffer ", named, ""));
    for (const NamedTensor& named : frozen_) lines.push_back(fact("frozen parameter ", named, ""));
    return lines;
  }

 private:
  /// With several models, names start with the model's position. A tied tensor goes by the least of its names, which
  /// does not depend on the order of registration.
  [[gnu::cold]] NamedTensors list(NamedTensors (Model::*lister)() const, bool frozen) const {
    NamedTensors all;
    ska::flat_hash_map<const void*, std::size_t> seen;
    for (std::size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i].frozen != frozen) continue;
      for (NamedTensor& named : (roles_[i].model.*lister)()) {
        if (roles_.size() > 1) named.name = text({i, ".", named.name});
        const auto [place, fresh] = seen.emplace(named.tensor.unsafeGetTensorImpl(), all.size());
        if (fresh) {
          all.push_back(std::move(named));
        } else if (named.name < all[place->second].name) {
          all[place->second].name = named.name;
        }
      }
    }
    return all;
  }

  void list_buffers() {
    buffers_ = list(&Model::buffers, false);
    all_buffers_ = list(&Model::buffers, true);
    all_buffers_.insert(all_buffers_.end(), buffers_.begin(), buffers_.end());
  }

  std::vector<Role> roles_;
  NamedTensors parameters_;
  NamedTensors frozen_;
  NamedTensors buffers_;
  NamedTensors all_buffers_;
  ska::flat_hash_map<const void*, std::size_t> indices_;
  bool replaces_buffers_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
