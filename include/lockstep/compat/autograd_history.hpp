// What autograd knows of a tensor's past: what a backward would reach, and how often it was written.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <string>

#include "lockstep/config.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct History {
  Tensors leaves;           // Each once.
  bool recomputes = false;  // Whether a node runs a forward again, as `recompute`'s does.
};

[[gnu::cold]] inline History history_of(const at::Tensor& root) {
  History history;
  ska::flat_hash_set<const void*> seen;
  torch::autograd::edge_list waiting{torch::autograd::impl::gradient_edge(root)};
  while (!waiting.empty()) {
    const auto node = std::move(waiting.back().function);
    waiting.pop_back();
    if (!node || !seen.insert(node.get()).second) continue;
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get()))
      history.leaves.push_back(leaf->variable);
    history.recomputes = history.recomputes || node->name().find("Recompute") != std::string::npos;
    waiting.insert(waiting.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return history;
}

/// Gives a leaf other memory, of any shape. A graph that is still alive would keep its old accumulator in use, which
/// knows the old shape.
[[gnu::cold]] inline void replace_data(const at::Tensor& leaf, const at::Tensor& data) {
  if (leaf.grad().defined()) leaf.mutable_grad().reset();
  if (auto* const meta = torch::autograd::impl::get_autograd_meta(leaf)) meta->grad_accumulator_.reset();
  leaf.set_data(data);
}

/// For a tensor that holds again what it held at that count of writes.
inline void set_write_count(const at::Tensor& tensor, std::int64_t count) {
  c10::VariableVersion counter = tensor.unsafeGetTensorImpl()->version_counter();
  if (counter.enabled()) counter.set_version(count);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
