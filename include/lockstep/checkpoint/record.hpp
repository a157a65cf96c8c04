// A value as the bytes that a checkpoint stores.
#pragma once

#include <optional>
#include <string>

#include "lockstep/checkpoint/index.hpp"
#include "lockstep/support/tensors.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The type of the elements of a record whose index says `type`.
[[gnu::cold]] inline std::optional<at::ScalarType> record_type(std::string_view type) {
  if (type == "int") return at::kLong;
  if (type == "double") return at::kDouble;
  if (type == "bool" || type == "string") return at::kByte;
  for (const at::ScalarType known :
       {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt, at::kShort, at::kChar, at::kByte,
        at::kBool, at::kComplexFloat, at::kComplexDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
    if (type == c10::toString(known)) return known;
  }
  return std::nullopt;
}

/// Throws if no checkpoint can hold the value. The reader's own parser is the judge, so what is saved also loads.
[[gnu::cold]] inline IndexEntry index_entry(const std::string& name, const c10::IValue& value) {
  if (value.isInt()) return {name, "int", {}};
  if (value.isDouble()) return {name, "double", {}};
  if (value.isBool()) return {name, "bool", {}};
  if (value.isString()) return {name, "string", {std::ssize(value.toStringRef())}};
  const at::Tensor tensor = value.isTensor() ? value.toTensor() : at::Tensor();
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_meta() ||
      !record_type(c10::toString(tensor.scalar_type()))) {
    fail({"cannot save ", name,
          "; a value must be a dense tensor of an ordinary type, an integer, a double, a bool or a string"});
  }
  try {
    return parse_index(print_index({{name, c10::toString(tensor.scalar_type()), tensor.sizes().vec()}}))[0];
  } catch (const Error&) {
    fail({"cannot save ", name, ", since it would not load: ", current_cause()});
  }
}

/// The record of a value that `index_entry` accepts: contiguous, on the CPU, and maybe the value's own memory.
[[gnu::cold]] inline at::Tensor to_record(const c10::IValue& value) {
  if (value.isInt()) return at::scalar_tensor(value.toInt(), at::kLong);
  if (value.isDouble()) return at::scalar_tensor(value.toDouble(), at::kDouble);
  if (value.isBool()) return at::scalar_tensor(value.toBool(), at::kByte);
  if (value.isString()) return from_bytes(value.toStringRef(), {std::ssize(value.toStringRef())}, at::kByte);
  return on_host(value.toTensor());
}

[[gnu::cold]] inline c10::IValue from_record(std::string_view type, const at::Tensor& record) {
  if (type == "int") return record.item<std::int64_t>();
  if (type == "double") return record.item<double>();
  if (type == "bool") return record.item<bool>();
  return type == "string" ? c10::IValue(std::string(bytes_of(record))) : c10::IValue(record);
}

/// What stands in the model section for a frozen parameter that is left out, as in "Float[8, 6] 44bc2cf5ad770999".
[[gnu::cold]] inline std::string fingerprint(const at::Tensor& tensor) {
  return text({shape_of(tensor), " ", hex(xxh64(bytes_of(on_host(tensor))))});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
