// Looking into LibTorch's archives, which are all that an optimizer of an unknown type shows of itself.
#pragma once

#include <torch/serialize/archive.h>

#include <string>

#include "lockstep/support/tensors.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline std::string archive_bytes(torch::serialize::OutputArchive& archive) {
  std::string bytes;
  archive.save_to([&](const void* data, std::size_t size) {
    if (data) {
      bytes.append(static_cast<const char*>(data), size);
    } else {
      bytes.append(size, '\0');
    }
    return size;
  });
  return bytes;
}

/// The values at the top of an archive. A nested archive is an object.
[[gnu::cold]] inline Values archive_values(const std::string& bytes) {
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size());
  Values values;
  for (const std::string& key : archive.keys()) archive.read(key, values[key]);
  return values;
}

[[gnu::cold]] inline std::string archive_bytes(const Values& values) {
  torch::serialize::OutputArchive archive;
  for (const auto& [key, value] : values) archive.write(key, value);
  return archive_bytes(archive);
}

/// How LibTorch's optimizers name a parameter in their archives: by its address.
inline std::string archive_key(const at::Tensor& parameter) {
  return std::to_string(reinterpret_cast<std::size_t>(parameter.unsafeGetTensorImpl()));
}

/// Adds every value in `value` to `leaves`, by its path. Keys and strings that `names` has are replaced by what it
/// says.
[[gnu::cold]] inline void flatten_archive(const std::string& path, const c10::IValue& value, const Values& names,
                                          Values& leaves) {
  const auto renamed = [&](const std::string& word) {
    return names.contains(word) ? names.at(word).toStringRef() : word;
  };
  if (value.isObject()) {
    const c10::ivalue::Object& object = value.toObjectRef();
    for (std::size_t i = 0; i < object.slots().size(); ++i) {
      flatten_archive(path + "/" + renamed(object.type()->getAttributeName(i)), object.getSlot(i), names, leaves);
    }
  } else if (value.isTuple() || value.isList()) {
    const auto items = value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef();
    for (std::size_t i = 0; i < items.size(); ++i) flatten_archive(text({path, "/", i}), items[i], names, leaves);
  } else {
    leaves[path] = value.isString() ? c10::IValue(renamed(value.toStringRef())) : value;
  }
}

/// Equal for equal names and values. Kinds of value that no optimizer is likely to hold count by their name alone.
[[gnu::cold]] inline std::uint64_t digest_of(const Values& values) {
  Hash hash;
  for (const auto& [name, value] : values) {
    hash.bytes(name);
    if (value.isTensor() && value.toTensor().defined()) hash.word(checksum(value.toTensor().to_dense()));
    if (value.isInt()) hash.word(value.toInt());
    if (value.isDouble()) hash.real(value.toDouble());
    if (value.isBool()) hash.word(value.toBool() ? 1 : 0);
    if (value.isString()) hash.bytes(value.toStringRef());
  }
  return hash.value();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
