// Copies stored tensors into a model, once all of them are known to fit.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/checkpoint/record.hpp"
#include "lockstep/weights/files.hpp"
#include "lockstep/weights/weights.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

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

inline bool same_values(const StoredTensor& a, const StoredTensor& b) {
  return (a.element == b.element && a.strides == b.strides && a.bytes == b.bytes) ||
         as_tensor(a).to(at::kComplexDouble).equal(as_tensor(b).to(at::kComplexDouble));
}

/// An expanded tensor has one element for a whole dimension, so it can take only values that are equal along it.
inline bool can_hold(const at::Tensor& target, const at::Tensor& values) {
  at::Tensor first = values;
  for (std::int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.size(dim) > 1 && target.stride(dim) == 0) first = first.narrow(dim, 0, 1);
  }
  return first.numel() == values.numel() || bytes_of(on_host(first.expand_as(values))) == bytes_of(on_host(values));
}

inline std::string shapes_in_words(const StoredTensor& stored, const at::Tensor& target) {
  return text({bracketed(stored.sizes), " in the file, ", bracketed(target.sizes()), " in the model"});
}

/// Why `stored` cannot become `target`; empty if it can. Types convert only within their kind, since integers in
/// place of floats are quantized weights that have lost their scale.
inline std::string misfit(const StoredTensor& stored, const at::Tensor& target) {
  if (!stored.fingerprint.empty()) {
    return text({"frozen and left out of the checkpoint, where it was ", stored.fingerprint, "; it is ",
                 fingerprint(target), " in the model, so import the same frozen weights first"});
  }
  if (stored.element == nullptr) return "not a dense tensor of a known type";
  const c10::ScalarType type = stored.element->type;
  // Averaging or halving a state dict makes floats of its counters too, such as BatchNorm's.
  const bool is_counter = target.dim() == 0 && target.scalar_type() == at::kLong;
  if ((c10::isFloatingType(type) != target.is_floating_point() && !is_counter) ||
      c10::isComplexType(type) != target.is_complex()) {
    return text({c10::toString(type), " in the file, ", c10::toString(target.scalar_type()), " in the model"});
  }
  // As in load_state_dict, a vector of one number will do for a scalar.
  if (target.dim() == 0 && stored.sizes == std::vector<std::int64_t>{1} && !target.is_meta()) return "";
  if (!target.sizes().equals(stored.sizes)) return shapes_in_words(stored, target);
  if (target.numel() == 0) return "";
  if (target.layout() != at::kStrided || target.is_meta()) return "sparse or without data in the model";
  return can_hold(target, as_tensor(stored)) ? "" : "expanded in the model, but not constant along that in the file";
}

/// Finds 8-bit floats that mean nothing without a scale that the model would not get.
class LostScales {
 public:
  LostScales(const StoredWeights& weights, const Matches& matches) : lone_shard_(weights.lone_shard) {
    std::vector<bool> used(weights.tensors.size());
    for (const StoredTensor* source : matches.sources) {
      if (source != nullptr) used[source - weights.tensors.data()] = true;
    }
    for (std::size_t i = 0; i < used.size(); ++i) {
      const std::string& name = weights.tensors[i].name;
      const std::string owner = parent(name);
      if (!used[i] && name.find("scal", owner.size()) != std::string::npos) scale_of_[owner] = name;
    }
  }

  /// Tools name it weight_scale_inv, weight_scale, scale_weight or scale beside the weight, or put it under the weight.
  std::string problem(const StoredTensor& stored, const at::Tensor& target) const {
    if (stored.element == nullptr || !c10::isFloat8Type(stored.element->type)) return "";
    for (const std::string& owner : {parent(stored.name), stored.name + '.'}) {
      const auto found = scale_of_.find(owner);
      if (found != scale_of_.end())
        return text({"8-bit floats whose scale ", found->second, " the model lacks; dequantize the file first"});
    }
    if (!lone_shard_ || target.scalar_type() == stored.element->type) return "";
    return "8-bit floats whose scale may be in another shard; import the folder or its index.json";
  }

 private:
  static std::string parent(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

  bool lone_shard_;
  std::map<std::string, std::string> scale_of_;
};

[[gnu::cold]] inline Unmatched assign(const NamedTensors& model, const StoredWeights& weights,
                                      const ImportOptions& options) {
  const Matches matches = NameMatcher(model, weights.tensors, options).match(weights.lone_shard);
  const LostScales lost_scales(weights, matches);
  Unmatched unmatched{.extra = matches.extra};
  Strings misfits;
  Tensors values(model.size());
  ska::flat_hash_map<const void*, std::size_t> filled_by;  // A tied tensor needs only one of its names.

  for (std::size_t i = 0; i < model.size(); ++i) {
    const auto& [name, target] = model[i];
    const StoredTensor* const source = matches.sources[i];
    if (source == nullptr) continue;
    const std::size_t first = filled_by.emplace(target.unsafeGetTensorImpl(), i).first->second;
    if (!source->fingerprint.empty() && source->fingerprint == fingerprint(target)) continue;
    std::string problem = lost_scales.problem(*source, target);
    if (problem.empty()) problem = misfit(*source, target);
    if (problem.empty() && values[first].defined() && !same_values(*source, *matches.sources[first])) {
      problem = text({"tied to ", model[first].name, " in the model, but not equal to it in the file"});
    }
    if (problem.empty()) {
      if (!values[first].defined()) values[i] = as_tensor(*source).reshape(target.sizes());
    } else if (options.skip_mismatched && problem == shapes_in_words(*source, target)) {
      unmatched.mismatched.push_back(name);
    } else {
      misfits.push_back(text({name, " (", problem, ")"}));
    }
  }
  for (const auto& [name, target] : model) {
    // Like load_state_dict, do without BatchNorm's counter, which old files lack.
    if (filled_by.count(target.unsafeGetTensorImpl()) == 0 && !name.ends_with("num_batches_tracked"))
      unmatched.missing.push_back(name);
  }

  std::string problems;
  if (options.strict && !unmatched.missing.empty()) problems += "\n  missing: " + listed(unmatched.missing);
  if (options.strict && !unmatched.extra.empty()) problems += "\n  extra: " + listed(unmatched.extra);
  if (!misfits.empty()) problems += "\n  mismatched: " + listed(misfits);
  if (!problems.empty() && weights.lone_shard) problems += "\n  It is one shard; import its folder or index.json.";
  if (!problems.empty()) fail({"it does not fit the model", problems});

  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < model.size(); ++i) {
    if (values[i].defined()) overwrite(model[i].tensor, values[i]);
    for (const MappedFile& mapping : weights.mappings) mapping.forget();
  }
  return unmatched;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
