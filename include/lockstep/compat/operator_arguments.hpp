// The tensors among an operator's boxed arguments, and which of them it writes.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Any list may hold tensors: indices come as a list of optional ones.
inline void visit_tensors_in(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) visit_tensors_in(item, visit);
}

inline bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* const alias = argument.alias_info();
  return alias && (alias->isWrite() || (!alias->containedTypes().empty() && alias->containedTypes()[0].isWrite()));
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
