// What can be done with an optimizer that has no update rule: only what its `step`, `save` and `load` allow.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/optim/optimizer.h>

#include <string>
#include <vector>

#include "lockstep/compat/archive.hpp"
#include "lockstep/extend/update_rule.hpp"
#include "lockstep/parameters/registry.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// An optimizer's state, in a form that does not depend on addresses.
struct OpaqueContents {
  Values leaves;
  bool from_save = false;  // Whether the optimizer's own `save` gave them, so that its `load` can set them.

  /// The path of a leaf has this in it if it belongs to the parameter.
  static std::string mark(std::size_t parameter) { return text({"<parameter ", parameter, ">"}); }

  /// Calls `visit(parameter, value)` for each value that belongs to a parameter.
  void visit(c10::function_ref<void(std::size_t, const c10::IValue&)> visit) const {
    for (const auto& [path, value] : leaves) {
      const std::size_t at = path.find("<parameter ");
      if (at != std::string::npos) visit(std::stoull(path.substr(path.find(' ', at))), value);
    }
  }
};

/// The optimizer knows only the parameters themselves, so each that has a master copy becomes that for the moment.
inline void opaque_step(torch::optim::Optimizer& optimizer, const std::vector<Update>& updates) {
  std::vector<std::pair<const Update*, at::Tensor>> originals;
  const auto give_back = c10::make_scope_exit([&] {
    for (const auto& [update, original] : originals) {
      update->parameter.mutable_grad().reset();
      update->weight.set_data(update->parameter.variable_data());
      update->parameter.set_data(original);
    }
  });
  for (const Update& update : updates) {
    if (!update.weight.is_same(update.parameter)) {
      originals.emplace_back(&update, update.parameter.variable_data());
      update.parameter.set_data(update.weight);
    }
    update.parameter.mutable_grad() = update.gradient;
  }
  optimizer.step();
}

class OpaqueOptimizer {
 public:
  OpaqueOptimizer(torch::optim::Optimizer& optimizer, const Registry& registry, std::string name)
      : optimizer_(optimizer), registry_(registry), name_(std::move(name)) {}

  /// From its `save`. Of one that cannot save, all that is known is which parameters have an entry in `state()`.
  [[gnu::cold]] OpaqueContents contents() const {
    const NamedTensors& parameters = registry_.parameters();
    Values marks;
    for (std::size_t i = 0; i < parameters.size(); ++i)
      marks[archive_key(parameters[i].tensor)] = OpaqueContents::mark(i);

    OpaqueContents contents;
    torch::serialize::OutputArchive archive;
    try {
      optimizer_.save(archive);
      for (const auto& [key, value] : archive_values(archive_bytes(archive)))
        flatten_archive(marks.contains(key) ? marks.at(key).toStringRef() : key, value, marks, contents.leaves);
    } catch (const std::exception&) {
      contents.leaves.clear();
    }
    contents.from_save = !contents.leaves.empty();
    for (std::size_t i = 0; !contents.from_save && i < parameters.size(); ++i) {
      if (state_of(parameters[i].tensor)) contents.leaves[OpaqueContents::mark(i)] = true;
    }
    return contents;
  }

  /// The optimizer saves itself by position. The names of those positions go beside it.
  [[gnu::cold]] Values save() const {
    torch::serialize::OutputArchive archive, nothing;
    with_context({"the optimizer ", name_, " cannot save its state"}, [&] { optimizer_.save(archive); });
    const std::string bytes = archive_bytes(archive);
    // A small value may fit into an empty archive's padding, so only a larger size spares reading the archive back.
    if (bytes.size() == archive_bytes(nothing).size() && archive_values(bytes).empty()) {
      fail({"the optimizer ", name_, " cannot save its state; override its save() and load()"});
    }
    Strings groups;
    for (const auto& group : optimizer_.param_groups()) {
      Strings names;
      for (const at::Tensor& tensor : group.params()) names.push_back(registry_.name_of(tensor));
      groups.push_back(pack_strings(names));
    }
    return {{"archive", bytes}, {"groups", pack_strings(groups)}};
  }

  /// Adds the state in `values` to the optimizer, whose parameters stand in the saved order while it loads.
  [[gnu::cold]] void load(const Values& values) const {
    auto& groups = optimizer_.param_groups();
    const Strings saved = unpack_strings(values.at("groups").toStringRef());
    if (saved.size() != groups.size())
      fail({"it is for an optimizer with ", saved.size(), " parameter groups, not ", groups.size()});
    std::vector<Tensors> orders;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      Values held;
      for (const at::Tensor& tensor : groups[i].params()) held[registry_.name_of(tensor)] = tensor;
      Tensors& order = orders.emplace_back();
      for (const std::string& name : unpack_strings(saved[i])) {
        if (!held.contains(name)) fail({"it has ", name, " in optimizer group ", i, ", and this optimizer does not"});
        order.push_back(held[name].toTensor());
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
    archive.load_from(bytes.data(), bytes.size(), registry_.result_options().device());
    optimizer_.load(archive);
  }

  void replace_state(const Values& values) const {
    optimizer_.state().clear();
    load(values);
  }

  /// Takes the tensors of a parameter's state from one device and type to another, as `rewrite_state` does.
  [[gnu::cold]] bool move_state(const at::Tensor& parameter, at::TensorOptions from, at::TensorOptions to) const {
    return rewrite_state(parameter, [&](const at::Tensor& tensor) {
      if (tensor.device() != from.device()) return tensor;
      return tensor.to(to.device(), tensor.dtype() == from.dtype() ? to.dtype() : tensor.dtype());
    });
  }

  /// Whether it has state for the parameter, but not in `state()`, as one that forwards to another has.
  [[gnu::cold]] bool hides_state_of(std::size_t parameter) const {
    bool has_any = false;
    contents().visit([&](std::size_t each, const c10::IValue&) { has_any = has_any || each == parameter; });
    return has_any && !state_of(registry_.parameters()[parameter].tensor);
  }

  /// Changes each tensor of a parameter's state, by writing it out and reading it back. Returns false if that state has
  /// no `serialize`.
  [[gnu::cold]] bool rewrite_state(const at::Tensor& parameter,
                                   c10::function_ref<at::Tensor(const at::Tensor&)> change) const {
    torch::optim::OptimizerParamState* const state = state_of(parameter);
    if (!state) return true;
    torch::serialize::OutputArchive original;
    try {
      std::as_const(*state).serialize(original);
    } catch (const c10::Error&) {
      return false;
    }
    Values values = archive_values(archive_bytes(original));
    for (auto& [key, value] : values) {
      if (value.isTensor()) value = change(value.toTensor());
    }
    const std::string bytes = archive_bytes(values);
    torch::serialize::InputArchive moved;
    moved.load_from(bytes.data(), bytes.size());
    state->serialize(moved);
    return true;
  }

 private:
  torch::optim::OptimizerParamState* state_of(const at::Tensor& parameter) const {
    const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
    return found == optimizer_.state().end() ? nullptr : found->second.get();
  }

  torch::optim::Optimizer& optimizer_;
  const Registry& registry_;
  std::string name_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
