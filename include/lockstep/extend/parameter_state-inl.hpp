// Keeps per-parameter tensors beside their parameters.
#pragma once

#include "lockstep/compat/autograd_history.hpp"
#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/extend/reductions.hpp"
#include "lockstep/parameters/tensor_lists.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE Tensors wide_copies(const NamedTensors& tensors) {
  const detail::PlainMath plain;
  const Tensors sources = tensors_of(tensors);
  Tensors copies = detail::empty_like_all(sources, /*widen=*/true);
  detail::copy_all(copies, sources);
  return copies;
}

LOCKSTEP_INLINE void copy_into(const NamedTensors& to, const Tensors& from) {
  if (to.size() != from.size()) detail::fail({"copy_into() got ", from.size(), " tensors for ", to.size()});
  const detail::PlainMath plain;
  detail::copy_all(tensors_of(to), from);
}

LOCKSTEP_INLINE void copy_by_name(const NamedTensors& to, const NamedTensors& from, const std::string& prefix,
                                  bool takes_rows) {
  Values sources;
  for (const NamedTensor& each : from) sources[each.name] = each.tensor;
  NamedTensors targets;
  Tensors values;
  for (const NamedTensor& target : detail::dense_only(to)) {
    auto source = sources.find(prefix + target.name);
    for (std::size_t i = 0; source == sources.end() && i < to.size(); ++i) {
      if (to[i].tensor.is_same(target.tensor)) source = sources.find(prefix + to[i].name);
    }
    if (source == sources.end()) detail::fail({"there is nothing named ", prefix, target.name, " to copy from"});
    const at::Tensor& value = source->second.toTensor();
    const at::IntArrayRef sizes = target.tensor.sizes();
    const std::size_t free = takes_rows && !sizes.empty() ? 1 : 0;
    if (value.dim() != std::ssize(sizes) || value.sizes().slice(free) != sizes.slice(free)) {
      detail::fail({"cannot copy ", source->first, ", which is ", detail::shape_of(value), ", into ",
                    detail::shape_of(target.tensor)});
    }
    targets.push_back(target);
    values.push_back(value);
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor& target = targets[i].tensor;
    if (target.sizes() != values[i].sizes())
      detail::replace_data(target, at::empty(values[i].sizes(), target.options()));
  }
  copy_into(targets, values);
}

LOCKSTEP_INLINE at::Tensor total_norm(const Tensors& tensors) {
  if (tensors.empty()) return at::zeros({}, at::kDouble);
  Tensors norms = at::_foreach_norm(tensors);
  for (at::Tensor& norm : norms) {
    if (norm.device() != norms[0].device()) norm = norm.to(norms[0].device());
  }
  return at::stack(norms).to(at::kDouble).square().sum().sqrt();
}

LOCKSTEP_INLINE void scale_in_place(const Tensors& tensors, const at::Tensor& factor) {
  for (std::size_t first = 0, last = 0; first < tensors.size(); first = last) {
    last = detail::stretch_end(tensors, first, /*widen=*/false, INT64_MAX);
    const at::TensorList stretch(tensors.data() + first, last - first);
    if (factor.is_cpu()) {
      at::_foreach_mul_(stretch, factor.item<double>());
    } else {
      at::_foreach_mul_(stretch, factor.reshape({}).to(stretch[0].device(), stretch[0].scalar_type()));
    }
  }
}

LOCKSTEP_INLINE const at::Tensor& follow(at::Tensor& state, const NamedTensor& parameter) {
  const at::Tensor& weight = parameter.tensor;
  if (state.sizes() != weight.sizes()) {
    detail::fail({parameter.name, " is ", detail::shape_of(weight), ", but a policy's state for it is ",
                  detail::shape_of(state), "; resize it with trainer.edit_rows(), or build a new trainer"});
  }
  const at::ScalarType type = detail::widened(weight.scalar_type());
  // The order in memory decides which elements a vectorised kernel rounds how, so a loaded tensor takes it up too.
  const bool strided = weight.is_non_overlapping_and_dense() && !weight.is_contiguous();
  const bool same_order = strided ? state.strides() == weight.strides() : state.is_contiguous();
  if (state.device() != weight.device() || state.scalar_type() != type || !same_order) {
    state = detail::empty_like_all({weight}, /*widen=*/true)[0].copy_(state);
  }
  return state;
}

LOCKSTEP_INLINE Tensors ParameterState::of(const NamedTensors& parameters) {
  Tensors found;
  found.reserve(parameters.size());
  for (const NamedTensor& parameter : parameters) {
    c10::IValue& kept = tensors_[parameter.name];
    if (kept.isNone()) kept = at::zeros_like(parameter.tensor, detail::widened(parameter.tensor.scalar_type()));
    found.push_back(follow(kept.toTensor(), parameter));
  }
  return found;
}

LOCKSTEP_INLINE void ParameterState::set(const NamedTensors& parameters, const Tensors& tensors) {
  holds_copies_ = true;
  for (std::size_t i = 0; i < parameters.size(); ++i) tensors_[parameters[i].name] = tensors.at(i);
}

LOCKSTEP_INLINE void ParameterState::save(Values& values, const std::string& prefix) const {
  detail::add_with_prefix(values, prefix, tensors_);
  if (holds_copies_ && !empty()) values[copies_key(prefix)] = true;
}

LOCKSTEP_INLINE void ParameterState::load(const Values& values, const std::string& prefix) {
  tensors_ = detail::under_prefix(values, prefix);
  holds_copies_ = holds_copies_ || values.contains(copies_key(prefix));
  std::erase_if(tensors_, [](const auto& entry) { return entry.first.starts_with(copies_key("")); });
  for (const auto& [name, value] : tensors_) {
    if (!value.isTensor()) detail::fail({"the saved ", prefix, name, " is no tensor"});
  }
}

namespace detail {

inline bool alike(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.scalar_type() == b.scalar_type() && a.device() == b.device();
}

/// Whether two tensors are the same elements of the same memory.
inline bool coincide(const at::Tensor& a, const at::Tensor& b) {
  return alike(a, b) && a.const_data_ptr() == b.const_data_ptr() && a.strides() == b.strides();
}

}  // namespace detail

LOCKSTEP_INLINE void Snapshot::take(const NamedTensors& tensors) {
  const detail::PlainMath plain;
  bool fits = copies_.size() == tensors.size();
  originals_.clear();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i].tensor;
    if (tensor.layout() != at::kStrided)
      detail::fail({tensors[i].name, " is sparse, and cannot be kept; make it dense"});
    originals_.push_back(detail::alias(tensor, 0, tensor.sizes(), tensor.strides()));
    fits = fits && detail::alike(copies_[i], tensor);
  }
  if (!fits) copies_ = detail::empty_like_all(originals_, /*widen=*/false);
  detail::copy_all(copies_, originals_);
}

LOCKSTEP_INLINE void Snapshot::restore(const NamedTensors& tensors) const {
  const detail::PlainMath plain;
  for (std::size_t i = 0; i < originals_.size(); ++i) {
    if (!detail::coincide(tensors.at(i).tensor, originals_[i])) tensors[i].tensor.set_data(originals_[i]);
  }
  detail::copy_all(originals_, copies_);
}

}}  // namespace lockstep::LOCKSTEP_ABI
