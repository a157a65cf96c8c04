// Autograd nodes of our own. torch::autograd::Function would cost every user's file its instantiation, and it cannot
// free what it saved while its backward runs.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <memory>
#include <utility>

#include <functional>
#include "lockstep/compat/storage.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// From a gradient for each output to one for each input; any may be undefined. `keep` is retain_graph.
using NodeBackward = std::function<Tensors(const torch::autograd::Node& node, Tensors gradients, bool keep)>;

/// It holds a function and has no subclasses, for the reason in support/on_demand.hpp.
class CustomNode final : public torch::autograd::Node {
 public:
  CustomNode(const char* name, NodeBackward backward) : name_(name), backward_(std::move(backward)) {}

  std::string name() const override { return name_; }

 private:
  void will_release_variables() override { keep_ = false; }

  Tensors apply(Tensors&& gradients) override {
    const std::scoped_lock lock(mutex_);
    return backward_(*this, std::move(gradients), keep_);
  }

  const char* name_;
  NodeBackward backward_;
  bool keep_ = true;
};

/// Makes a node the grad_fn of `outputs`, with `inputs` as what they were computed from.
template <class Node = CustomNode, class Pointer = decltype(torch::autograd::Edge::function)>
torch::autograd::Node& attach_node(const char* name, const Tensors& inputs, const Tensors& outputs,
                                   NodeBackward backward) {
  Pointer node;
  if constexpr (requires { node.use_count(), std::weak_ptr(node); }) {
    // LibTorch 2.10's deleter avoids recursion.
    node = Pointer(new Node(name, std::move(backward)), [](auto* dying) { deleteNode(dying); });
  } else {
    node = c10::make_intrusive<Node>(name, std::move(backward));
  }
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(outputs, node);
  return *node;
}

/// The tensor's memory and count of changes, without its history. A node that held its own output would never die.
inline at::Tensor without_history(const at::Tensor& tensor) { return tensor.tensor_data(); }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
