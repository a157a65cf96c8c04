// Recognizing a model, whichever trainer holds it.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A model is known by its tensors, which are not kept alive.
class WeakModel {
 public:
  explicit WeakModel(const Tensors& model) {
    for (const at::Tensor& tensor : model) tensors_.emplace_back(tensor.getIntrusivePtr());
  }

  std::size_t alive() const {
    return std::count_if(tensors_.begin(), tensors_.end(), [](const WeakTensor& tensor) { return !tensor.expired(); });
  }

  /// How many of its tensors `model` has too.
  [[gnu::cold]] std::size_t shared_with(const Tensors& model) const {
    ska::flat_hash_set<const void*> held;
    for (const at::Tensor& tensor : model) held.insert(tensor.unsafeGetTensorImpl());
    return std::count_if(tensors_.begin(), tensors_.end(),
                         [&](const WeakTensor& tensor) { return held.count(tensor._unsafe_get_target()) > 0; });
  }

  /// Whether something is left of it, and `model` has all of that.
  bool goes_on_in(const Tensors& model) const { return alive() > 0 && shared_with(model) == alive(); }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  std::vector<WeakTensor> tensors_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
