// Autograd nodes of our own. torch::autograd::Function would cost every user's file its instantiation, and it cannot
// free what it saved while its backward runs.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <memory>
#include <utility>
#include <vector>

#include "lockstep/compat/storage.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class CustomNode : public torch::autograd::Node {
 protected:
  /// From a gradient for each output to one for each input; any may be undefined. `keep` is retain_graph.
  virtual std::vector<at::Tensor> backward(std::vector<at::Tensor> gradients, bool keep) = 0;

 private:
  void will_release_variables() final { keep_ = false; }
  std::vector<at::Tensor> apply(std::vector<at::Tensor>&& gradients) final {
    const std::scoped_lock lock(mutex_);
    return backward(std::move(gradients), keep_);
  }

  bool keep_ = true;
};

/// Makes a `Node` the grad_fn of `outputs`, with `inputs` as what they were computed from.
template <class Node, class Pointer = decltype(torch::autograd::Edge::function)>
Node& attach_node(const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs) {
  Pointer node;
  if constexpr (requires { node.use_count(), std::weak_ptr(node); }) {
    node = Pointer(new Node(), [](auto* dying) { deleteNode(dying); });  // LibTorch 2.10's deleter avoids recursion.
  } else {
    node = c10::make_intrusive<Node>();
  }
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(outputs, node);
  return static_cast<Node&>(*node);
}

/// The tensor's memory and count of changes, without its history. A node that held its own output would never die.
inline at::Tensor without_history(const at::Tensor& tensor) { return tensor.tensor_data(); }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
