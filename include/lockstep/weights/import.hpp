// Copies a file's tensors into a model, once all of them are known to fit.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/parameters/model.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/weights/names.hpp"
#include "lockstep/weights/safetensors.hpp"
#include "lockstep/weights/torch_reader.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The names that only the model has, and those that only the file has.
struct Unmatched {
  std::vector<std::string> missing, extra;
};

using Reader = std::vector<StoredTensor> (*)(std::string_view file);

/// `safetensors` is null where the program cannot read that format.
inline Reader reader_for(std::string_view start, Reader safetensors) {
  if (is_torch_file(start)) return read_torch_file;
  if (start.empty()) fail({"it is empty"});
  if (start.starts_with("version https://git-lfs")) fail({"it is a Git LFS pointer; run `git lfs pull`"});
  if (!is_safetensors(start)) fail({"it is neither a file written by torch.save nor a safetensors file"});
  if (safetensors != nullptr) return safetensors;
  fail(
      {"to read safetensors, #include <nlohmann/json.hpp> in the file that calls import_weights, and build with "
       "LOCKSTEP_WITH_JSON=1, which the CMake target defines where it finds that library"});
}

/// Shares the file's bytes, unless they are misaligned.
inline at::Tensor as_tensor(const StoredTensor& stored) {
  const c10::ScalarType type = stored.element->type;
  if (stored.bytes.empty()) return at::empty(stored.sizes, type);
  char* const data = const_cast<char*>(stored.bytes.data());
  if (reinterpret_cast<std::uintptr_t>(data) % c10::elementSize(type) == 0) {
    return at::from_blob(data, stored.sizes, stored.strides, type);
  }
  const at::Tensor bytes = at::from_blob(data, {static_cast<std::int64_t>(stored.bytes.size())}, at::kByte);
  return bytes.clone().view(type).as_strided(stored.sizes, stored.strides);
}

/// Why `stored` cannot become `target`; empty if it can. Types convert only within their kind, since integers in
/// place of floats are quantized weights that have lost their scale.
inline std::string misfit(const StoredTensor& stored, const at::Tensor& target) {
  if (stored.element == nullptr) return "not a dense tensor of a known type";
  if (!target.sizes().equals(stored.sizes)) {
    return text({c10::str(at::IntArrayRef(stored.sizes)), " in the file, ", c10::str(target.sizes()), " in the model"});
  }
  const c10::ScalarType type = stored.element->type;
  if (c10::isFloatingType(type) != target.is_floating_point() || c10::isComplexType(type) != target.is_complex()) {
    return text({c10::toString(type), " in the file, ", c10::toString(target.scalar_type()), " in the model"});
  }
  bool writable = target.layout() == at::kStrided && !target.is_meta();
  for (std::int64_t i = 0; writable && i < target.dim(); ++i) writable = target.size(i) < 2 || target.stride(i) != 0;
  return writable || target.numel() == 0 ? "" : "sparse, expanded or without data in the model";
}

inline bool same_values(const StoredTensor& a, const StoredTensor& b) {
  return (a.element == b.element && a.strides == b.strides && a.bytes == b.bytes) ||
         as_tensor(a).to(at::kComplexDouble).equal(as_tensor(b).to(at::kComplexDouble));
}

inline Unmatched assign(const std::vector<NamedTensor>& model, Matches matches, bool strict) {
  Unmatched unmatched{.missing = {}, .extra = std::move(matches.extra)};
  std::vector<std::string> misfits;
  std::vector<at::Tensor> values(model.size());
  std::map<std::uintptr_t, std::size_t> filled_by;  // A tied tensor needs only one of its names.
  const auto identity = [&](std::size_t i) {
    return reinterpret_cast<std::uintptr_t>(model[i].tensor.unsafeGetTensorImpl());
  };

  for (std::size_t i = 0; i < model.size(); ++i) {
    const StoredTensor* const source = matches.sources[i];
    if (source == nullptr) continue;
    const std::size_t first = filled_by.try_emplace(identity(i), i).first->second;
    std::string problem = misfit(*source, model[i].tensor);
    if (problem.empty() && values[first].defined() && !same_values(*source, *matches.sources[first])) {
      problem = text({"tied to ", model[first].name, " in the model, but not equal to it in the file"});
    }
    if (!problem.empty()) misfits.push_back(text({model[i].name, " (", problem, ")"}));
    if (problem.empty() && first == i) values[i] = as_tensor(*source);
  }
  for (std::size_t i = 0; i < model.size(); ++i) {
    // Like load_state_dict, do without BatchNorm's counter, which old files lack.
    if (!filled_by.contains(identity(i)) && !model[i].name.ends_with("num_batches_tracked")) {
      unmatched.missing.push_back(model[i].name);
    }
  }

  std::string problems;
  if (strict && !unmatched.missing.empty()) problems += "\n  missing: " + listed(unmatched.missing);
  if (strict && !unmatched.extra.empty()) problems += "\n  extra: " + listed(unmatched.extra);
  if (!misfits.empty()) problems += "\n  mismatched: " + listed(misfits);
  if (!problems.empty()) fail({"it does not fit the model", problems});

  const c10::AutoGradMode no_grad(false);
  for (std::size_t i = 0; i < model.size(); ++i) {
    if (values[i].defined()) model[i].tensor.copy_(values[i]);
  }
  return unmatched;
}

[[gnu::cold]] inline Unmatched import_file(const std::vector<NamedTensor>& model, const std::string& path,
                                           const std::string& key, bool strict, Reader safetensors) {
  try {
    struct stat status = {};
    if (::stat(path.c_str(), &status) != 0) fail({last_system_error()});
    if (!S_ISREG(status.st_mode)) fail({"it is not a regular file"});
    File file(path, O_RDONLY);
    // A mapping would spare this copy, but could change after it was checked. Pages count only once they are read.
    const at::Tensor buffer = at::empty({status.st_size}, at::kByte);
    char* const bytes = static_cast<char*>(buffer.data_ptr());
    const std::size_t size = status.st_size;
    const std::size_t start = file.read(bytes, std::min<std::size_t>(size, 32));
    const Reader read = reader_for({bytes, start}, safetensors);
    const std::vector<StoredTensor> stored = read({bytes, start + file.read(bytes + start, size - start)});
    return assign(model, NameMatcher(model, stored, key).match(), strict);
  } catch (const std::exception&) {
    fail({"cannot import weights from ", path, ": ", current_cause()});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
