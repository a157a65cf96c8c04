// Copies of parameters, and other tensors that a policy keeps for each.
#pragma once

#include <string>

#include "lockstep/parameters/model.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Copies in at least 32 bits, without gradients.
Tensors wide_copies(const NamedTensors& tensors);

/// Copies each tensor of `from` into its counterpart, in one launch. Nothing is recorded for autograd.
void copy_into(const NamedTensors& to, const Tensors& from);

/// Copies into each of `to` the tensor of `from` that has `prefix` and its name. A tied one needs only one of its names
/// there. If one is missing or has another shape, it throws, and copies nothing. With `takes_rows`, a tensor takes its
/// source's first dimension.
void copy_by_name(const NamedTensors& to, const NamedTensors& from, const std::string& prefix = "",
                  bool takes_rows = false);

/// A model's parameters and buffers, a tied one under each of its names.
NamedTensors named_tensors(const detail::ModelHandle auto& model) { return detail::Model(model).tensors(); }

/// The 2-norm of all the tensors together, as a double on the first one's device.
at::Tensor total_norm(const Tensors& tensors);
/// Multiplies each tensor by a tensor of one element, on any device.
void scale_in_place(const Tensors& tensors, const at::Tensor& factor);

/// Brings what a policy keeps for a parameter to that parameter's device, and to its type or at least 32 bits. If the
/// parameter has another shape by now, it throws, and names both.
const at::Tensor& follow(at::Tensor& state, const NamedTensor& parameter);

/// A policy saves `true` under this key to say that its tensors under `prefix` are copies of the weights. Rows that
/// `edit_rows` appends then start as the new weights, and not as zeros.
inline std::string copies_key(const std::string& prefix) { return "copies:" + prefix; }

/// A tensor for each of some parameters, of the parameter's shape. It follows them as `follow` does.
class ParameterState {
 public:
  ParameterState() = default;
  /// A copy has tensors of its own, so two trainers never change each other's.
  ParameterState(const ParameterState& other) : tensors_(other.tensors_), holds_copies_(other.holds_copies_) {
    for (auto& [name, value] : tensors_) value = value.toTensor().clone();
  }
  ParameterState(ParameterState&&) noexcept = default;
  ParameterState& operator=(ParameterState other) noexcept {
    tensors_.swap(other.tensors_);
    holds_copies_ = other.holds_copies_;
    return *this;
  }

  bool empty() const { return tensors_.empty(); }
  bool contains(const NamedTensor& parameter) const { return tensors_.contains(parameter.name); }
  void clear() { tensors_.clear(); }

  /// The tensors of these parameters, to be changed in place. One that is new starts as zeros.
  Tensors of(const NamedTensors& parameters);
  /// For copies of the weights.
  void set(const NamedTensors& parameters, const Tensors& tensors);

  /// Each tensor goes by `prefix` and its parameter's name.
  void save(Values& values, const std::string& prefix) const;
  void load(const Values& values, const std::string& prefix);
  /// The same for copies of the weights, which an earlier release's checkpoint does not mark as such.
  void load_copies(const Values& values, const std::string& prefix) {
    holds_copies_ = true;
    load(values, prefix);
  }

 private:
  Values tensors_;
  bool holds_copies_ = false;
};

/// Tensors as they were, to be put back: their values, and their memory, shape, type and device if those have changed.
/// Its own memory is reused from one `take` to the next.
class Snapshot {
 public:
  void take(const NamedTensors& tensors);
  /// `tensors` are those taken, or what has replaced them.
  void restore(const NamedTensors& tensors) const;

 private:
  Tensors originals_;  // Over the memory that each had.
  Tensors copies_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
