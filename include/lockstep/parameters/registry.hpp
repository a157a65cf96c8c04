// The trainer's tensors, each once, by name.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/parameters/tensor_lists.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The lists are made at construction. A tensor that is registered later is refused, never silently left out.
/// A sparse buffer is a constant of its rank, and is in no list.
class Registry {
 public:
  Registry() = default;

  /// `local_names` name the buffers, or the modules of those, that belong to their rank.
  [[gnu::cold]] Registry(std::vector<Role> roles, Strings local_names)
      : roles_(std::move(roles)), local_names_(std::move(local_names)) {
    for (std::size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i].model.empty()) fail({"model ", i, " is an empty handle; construct it before the trainer"});
      replaces_buffers_ = replaces_buffers_ || roles_[i].model.replaces_buffers();
    }
    parameters_ = list(&Model::parameters, false);
    frozen_ = list(&Model::parameters, true);
    aliases_ = aliases_in(dense_only(list_with_ties(&Model::tensors, false)));
    list_buffers();
    sparse_buffers_ = stamp_of_sparse_buffers();
    for (std::size_t i = 0; i < parameters_.size(); ++i) indices_[parameters_[i].tensor.unsafeGetTensorImpl()] = i;
    refuse_unfit_parameters();
    refuse_unmatched_local_names();
  }

  /// Of the trained models, whether or not they require gradients just now.
  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& frozen() const { return frozen_; }
  const Values& aliases() const { return aliases_; }

  struct Buffers {
    NamedTensors trained;     // Of the trained models, without the local ones.
    NamedTensors frozen;      // Likewise of the frozen models, which a forward may move too.
    NamedTensors replicated;  // `frozen`, and then `trained`.
    NamedTensors local;
    NamedTensors all;
  };

  const Buffers& buffers() {
    if (replaces_buffers_) list_buffers();
    return buffers_;
  }

  std::vector<Role>& roles() { return roles_; }

  std::optional<std::size_t> index_of(const at::Tensor& tensor) const {
    const auto found = indices_.find(tensor.unsafeGetTensorImpl());
    return found == indices_.end() ? std::nullopt : std::optional(found->second);
  }

  const std::string& name_of(const at::Tensor& parameter) const {
    return parameters_[index_of(parameter).value_or(0)].name;
  }

  /// A flag for each parameter, as a checkpoint has it: the names of those for which it is set.
  [[gnu::cold]] std::string pack_flags(const std::vector<bool>& flags) const {
    Strings names;
    for (std::size_t i = 0; i < flags.size(); ++i) {
      if (flags[i]) names.push_back(parameters_[i].name);
    }
    return pack_strings(names);
  }

  [[gnu::cold]] std::vector<bool> unpack_flags(const c10::IValue& packed) const {
    Strings names = unpack_strings(packed.toStringRef());
    std::sort(names.begin(), names.end());
    std::vector<bool> flags;
    for (const NamedTensor& each : parameters_)
      flags.push_back(std::binary_search(names.begin(), names.end(), each.name));
    return flags;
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

  /// This walks the models, so it is not for every step.
  [[gnu::cold]] void refuse_newcomers() {
    Indices known = indices_;
    for (const NamedTensor& buffer : buffers().all) known[buffer.tensor.unsafeGetTensorImpl()] = 0;
    const auto refuse = [&](const char* kind, const NamedTensors& now) {
      for (const NamedTensor& named : now) {
        if (known.count(named.tensor.unsafeGetTensorImpl()) > 0) continue;
        fail({kind, named.name, " was registered after the trainer was built; build a new trainer"});
      }
    };
    refuse("parameter ", list(&Model::parameters, false));
    refuse("buffer ", dense_only(list(&Model::buffers, false)));
    if (stamp_of_sparse_buffers() != sparse_buffers_)
      fail({"a sparse buffer has changed, which is neither copied nor saved; make it dense, or build a new trainer"});
  }

  /// Changes whenever the buckets have to be built again. Cheap enough for every step.
  void add_layout(Hash& hash) const {
    for (const NamedTensor& parameter : parameters_) {
      const at::Tensor& tensor = parameter.tensor;
      add_shape(hash, tensor).word(std::hash<at::Device>()(tensor.device())).word(tensor.requires_grad());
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
    for (const NamedTensor& named : buffers().replicated) lines.push_back(fact("buffer ", named, ""));
    for (const NamedTensor& named : frozen_) lines.push_back(fact("frozen parameter ", named, ""));
    return lines;
  }

 private:
  using Indices = ska::flat_hash_map<const void*, std::size_t>;

  /// With several models, names start with the model's position.
  [[gnu::cold]] NamedTensors list_with_ties(NamedTensors (Model::*lister)() const, bool frozen) const {
    NamedTensors all;
    for (std::size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i].frozen != frozen) continue;
      for (const auto& [name, tensor] : (roles_[i].model.*lister)())
        all.push_back({roles_.size() > 1 ? text({i, ".", name}) : name, tensor});
    }
    return all;
  }

  [[gnu::cold]] NamedTensors list(NamedTensors (Model::*lister)() const, bool frozen) const {
    return without_ties(list_with_ties(lister, frozen));
  }

  static bool is_under(const std::string& name, const std::string& module) {
    return name.starts_with(module) && (name.size() == module.size() || name[module.size()] == '.');
  }

  void list_buffers() {
    buffers_ = {};
    for (const bool frozen : {true, false}) {
      for (const NamedTensor& buffer : dense_only(list(&Model::buffers, frozen))) {
        bool local = false;
        for (const std::string& name : local_names_) local = local || is_under(buffer.name, name);
        buffers_.all.push_back(buffer);
        (local ? buffers_.local : buffers_.replicated).push_back(buffer);
        if (!local) (frozen ? buffers_.frozen : buffers_.trained).push_back(buffer);
      }
    }
  }

  [[gnu::cold]] std::uint64_t stamp_of_sparse_buffers() const {
    Hash hash;
    for (const auto& [name, tensor] : list(&Model::buffers, false)) {
      if (tensor.layout() != at::kStrided)
        hash.word(std::hash<const void*>()(memory_identity(tensor))).word(write_count(tensor));
    }
    return hash.value();
  }

  [[gnu::cold]] void refuse_unfit_parameters() const {
    for (const NamedTensor& frozen : frozen_) {
      if (!index_of(frozen.tensor)) continue;
      fail(
          {"parameter ", name_of(frozen.tensor), " is tied to ", frozen.name, " of a Frozen model; it cannot be both"});
    }
    for (const NamedTensor& parameter : parameters_) {
      if (parameter.tensor.layout() != at::kStrided || parameter.tensor.is_complex()) {
        fail({"parameter ", parameter.name, " is sparse or complex; store it as a dense, real tensor"});
      }
    }
  }

  [[gnu::cold]] void refuse_unmatched_local_names() const {
    NamedTensors all = list(&Model::buffers, false);
    append(all, list(&Model::buffers, true));
    for (const std::string& name : local_names_) {
      if (std::ranges::any_of(all, [&](const NamedTensor& each) { return is_under(each.name, name); })) continue;
      fail({"\"", name, "\" is listed as local, but is neither a buffer nor a module with buffers",
            roles_.size() > 1 ? "; with several models, a name starts with the model's position, as in 0.cache" : ""});
    }
  }

  std::vector<Role> roles_;
  Strings local_names_;
  NamedTensors parameters_;
  NamedTensors frozen_;
  Values aliases_;
  Buffers buffers_;
  std::uint64_t sparse_buffers_ = 0;
  Indices indices_;
  bool replaces_buffers_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
