// What an exported file says about its compiled graphs.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/compat/aoti.hpp"
#include "lockstep/compat/managed_memory.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

using Numbers = std::vector<std::int64_t>;

/// An argument of every forward. The primals are the model's state, and then its inputs.
struct Primal {
  std::string name = {};
  at::ScalarType type = at::kFloat;
  Numbers sizes = {};  // Those of an input are its program's to say.
  Numbers order = {};  // The dimensions, from the outermost in memory to the innermost.
};

/// Takes an empty tensor of shape [0, the inputs' sizes...], then `arguments`, then the outputs' gradients.
struct Backward {
  std::int64_t package = 0;
  Numbers serves = {};     // The primals that may need a gradient, in ascending order.
  Numbers arguments = {};  // Places among the values, which are the primals and then the forward's results.
  Numbers receivers = {};  // The primal that each result is the gradient of.
  Numbers sources = {};    // For each result, a bit for each output's gradient that it depends on; the 63rd is shared.
};

/// A result of the forward that is autocast's copy of this view of a primal.
struct SavedCast {
  std::int64_t result = 0, primal = 0;
  Numbers sizes = {}, strides = {};
  std::int64_t offset = 0;
};

/// A forward and its backwards, for some modes and sizes. The forward returns the outputs, then the new values of the
/// `updated` buffers, and then whatever else the backwards take.
struct Program {
  bool trains = false, evaluates = false;
  Numbers sizes = {};       // Each size of each input, or -1 if it may vary.
  Strings formulas = {};    // What the sizes must satisfy,
  Strings conditions = {};  // and the same for people.
  std::int64_t package = 0, output_count = 0;
  Numbers updated = {};
  Numbers read = {};  // The primals and outputs, as places among the values, whose memory a backward reads.
  Numbers differentiable_primals = {}, differentiable_outputs = {};
  std::vector<Numbers> gradient_orders = {};  // The layout of each differentiable output's gradient.
  std::vector<Backward> backwards = {};       // The cheapest first.
  std::vector<SavedCast> casts = {};
};

/// Shared by the module and by the autograd nodes that it has made, which may outlive it.
struct CompiledModel {
  std::string path;
  at::Device device = at::kCPU;
  at::ScalarType autocast = at::ScalarType::Undefined;
  bool warned_of_autocast = false;
  std::vector<Primal> primals;
  std::size_t state_count = 0;
  std::vector<Program> programs;
  std::vector<std::shared_ptr<void>> packages;  // Each is an AotiPackage.
};

inline bool contains(const Numbers& sorted, std::int64_t number) {
  return std::binary_search(sorted.begin(), sorted.end(), number);
}

/// Whether the tensor is dense in that order of dimensions. The stride of a size 1 counts only if `exactly`.
inline bool has_order(const at::Tensor& tensor, const Numbers& order, bool exactly = false) {
  std::int64_t stride = 1;
  for (std::size_t i = order.size(); i-- > 0;) {
    if ((exactly || tensor.size(order[i]) > 1) && tensor.stride(order[i]) != stride) return tensor.numel() == 0;
    stride *= tensor.size(order[i]);
  }
  return true;
}

inline at::Tensor copy_in_order(const at::Tensor& tensor, const Numbers& order) {
  const at::NoGradGuard no_grad;
  return at::empty_permuted(tensor.sizes(), order, tensor.options()).copy_(tensor);
}

/// The tensor, or a copy, whose memory is as compiled code takes it to be. GPU kernels assume 16-byte alignment.
inline at::Tensor in_order(const at::Tensor& tensor, const Numbers& order) {
  const bool plain = !tensor.is_conj() && !tensor.is_neg() && has_order(tensor, order);
  const bool is_managed = tensor.key_set().has(managed_key) && tensor.storage_offset() == 0;
  const bool aligned =
      tensor.is_cpu() || is_managed || reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  if (!plain || !aligned) return copy_in_order(tensor, order);
  if (has_order(tensor, order, /*exactly=*/true)) return tensor;
  // Even the stride of a size 1 may decide in which layout a convolution returns its result.
  return tensor.detach().as_strided(tensor.sizes(), at::empty_permuted(tensor.sizes(), order, at::kMeta).strides());
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
