// Hearing from autograd when a parameter's gradient is ready.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Calls a listener after each accumulation into a leaf's `.grad`, for as long as it lives.
class GradientHook {
 public:
  struct Listener {
    virtual ~Listener() = default;
    virtual void on_gradient(std::size_t index) = 0;
  };

  GradientHook() = default;

  [[gnu::cold]] GradientHook(const at::Tensor& leaf, Listener& listener, std::size_t index)
      : node_(torch::autograd::impl::grad_accumulator(leaf)) {
    if (!node_) fail({"a parameter is computed from other tensors; register a leaf tensor instead"});
    key_ = node_->add_post_hook(std::unique_ptr<torch::autograd::FunctionPostHook>(new Call(listener, index)));
  }

  GradientHook(GradientHook&& other) noexcept : node_(std::move(other.node_)), key_(other.key_) {}
  GradientHook& operator=(GradientHook&& other) noexcept {
    std::swap(node_, other.node_);
    std::swap(key_, other.key_);
    return *this;
  }
  ~GradientHook() {
    if (node_) node_->del_post_hook(key_);
  }

  /// False once the leaf has been to another type or device, which gives it a new accumulator.
  bool listens_to(const at::Tensor& leaf) const {
    return node_ && torch::autograd::impl::try_get_grad_accumulator(leaf) == node_;
  }

  /// For each edge of a node that is running: the leaf's accumulator if the node may `deliver` to it now, or else null.
  /// It may if nothing could tell that from the engine's own delivery, but for the hooks of this class.
  static std::vector<torch::autograd::Node*> open_to_delivery(const torch::autograd::Node& running) {
    using torch::autograd::Node;
    std::vector<Node*> open(running.num_outputs());
    const auto* const chosen = torch::autograd::get_current_graph_task_exec_info();
    if (!chosen || !chosen->empty()) return open;  // As under autograd::grad.
    for (std::size_t i = 0; i < open.size(); ++i) {
      Node* const node = running.next_edge(i).function.get();
      if (!node || node->post_hooks().empty() || !std::ranges::all_of(node->post_hooks(), call_in)) continue;
      if (node->pre_hooks().empty() && node->tensor_pre_hooks().empty() && !node->tensor_post_acc_grad_hooks())
        open[i] = node;
    }
    if (std::ranges::count(open, nullptr) == std::ssize(open)) return open;
    ska::flat_hash_set<const Node*> has_other_source;
    for (const Node* const other : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
      if (other == &running) continue;
      for (const torch::autograd::Edge& edge : other->next_edges()) has_other_source.insert(edge.function.get());
    }
    for (Node*& node : open) node = has_other_source.count(node) > 0 ? nullptr : node;
    return open;
  }

  static void deliver(torch::autograd::Node& accumulator, at::Tensor gradient) {
    torch::autograd::variable_list gradients;
    gradients.push_back(std::move(gradient));
    accumulator(std::move(gradients));
    for (const auto& hook : accumulator.post_hooks()) (*call_in(hook))({}, {});
  }

 private:
  struct Call final : torch::autograd::FunctionPostHook {
    Call(Listener& listener, std::size_t index) : listener(listener), index(index) {}
    torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                              const torch::autograd::variable_list&) override {
      listener.on_gradient(index);
      return outputs;
    }
    Listener& listener;
    std::size_t index;
  };

  static Call* call_in(const std::unique_ptr<torch::autograd::FunctionPostHook>& hook) {
    return dynamic_cast<Call*>(hook.get());
  }

  // The pointer's type differs between LibTorch versions.
  decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>())) node_;
  std::uintptr_t key_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
