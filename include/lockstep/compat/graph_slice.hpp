// The part of autograd's graph that one stretch of code has made, and a backward through that part alone.
#pragma once

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "lockstep/compat/custom_node.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The nodes that this thread makes after the constructor. Leaves are never among them.
class GraphSlice {
 public:
  using Edge = torch::autograd::Edge;

  /// Where an edge that leaves the slice ends. It holds nothing of the slice.
  struct Target {
    Edge edge;
    Edge origin;  // The same, but past a cast of a leaf, so that it is equal in every run of the code.
  };

  /// Autocast casts a weight once for all its uses, whose gradients then add up before they are cast back. With
  /// `without_casts`, such a cast counts as outside, so that it stays shared.
  explicit GraphSlice(bool without_casts) : without_casts_(without_casts) {}

  bool made(const at::Tensor& tensor) const { return tensor.defined() && tensor.grad_fn() && has(*tensor.grad_fn()); }

  /// Finds every edge that leaves the slice on the way from `roots`, in the order in which autograd would add their
  /// gradients. The roots must outlive any call of `backward`.
  std::vector<Target> find_exits(const Tensors& roots) {
    std::vector<Node*> nodes;
    ska::flat_hash_set<const void*> seen;
    for (const at::Tensor& root : roots) {
      if (made(root) && seen.insert(root.grad_fn().get()).second) nodes.push_back(root.grad_fn().get());
    }
    for (std::size_t next = 0; next < nodes.size(); ++next) {
      for (const Edge& edge : nodes[next]->next_edges()) {
        if (edge.is_valid() && has(*edge.function) && seen.insert(edge.function.get()).second)
          nodes.push_back(edge.function.get());
      }
    }
    std::sort(nodes.begin(), nodes.end(), [](Node* a, Node* b) { return a->sequence_nr() > b->sequence_nr(); });

    std::vector<Target> targets;
    for (Node* node : nodes) {
      for (std::size_t index = 0; index < node->num_outputs(); ++index) {
        const Edge& edge = node->next_edge(index);
        if (!edge.is_valid() || has(*edge.function)) continue;
        exits_.push_back({node, index, edge});
        targets.push_back({edge, is_shared_cast(*edge.function) ? edge.function->next_edge(0) : edge});
      }
    }
    return targets;
  }

  /// The gradient that leaves by each of the exits numbered in `wanted`. Nothing outside the slice runs, not even a
  /// hook. If gradient mode is on, the results can be differentiated again.
  Tensors backward(const Tensors& roots, const Tensors& gradients, const std::vector<std::size_t>& wanted) const {
    Tensors stand_ins;
    for (const std::size_t exit : wanted) {
      const Edge& target = exits_[exit].target;
      const auto& metadata = target.function->input_metadata(target.input_nr);
      const at::Tensor element = at::empty({}, metadata.options().layout(at::kStrided));
      stand_ins.push_back(without_history(element.expand_symint(metadata.shape_as_dim_vector())));
    }
    const auto reconnect = c10::make_scope_exit([&] {
      for (const Exit& exit : exits_) exit.lead_to(exit.target);
    });
    Tensors results;
    const auto receive = [&](const Node&, Tensors received, bool) {
      results = std::move(received);
      return Tensors();
    };
    if (!wanted.empty()) attach_node("SliceExit", {}, stand_ins, receive);
    for (const Exit& exit : exits_) exit.lead_to({});
    for (std::size_t i = 0; i < wanted.size(); ++i) exits_[wanted[i]].lead_to(edge_of(stand_ins[i]));

    const bool again = at::GradMode::is_enabled();
    WithoutCycleWarning handler;
    const c10::WarningUtils::WarningHandlerGuard filtered(&handler);
    if (!roots.empty()) torch::autograd::backward(roots, gradients, /*retain_graph=*/again, /*create_graph=*/again);

    results.resize(wanted.size());
    return results;
  }

  static Edge edge_of(const at::Tensor& tensor) {
    return tensor.defined() ? torch::autograd::impl::gradient_edge(tensor) : Edge();
  }

 private:
  using Node = torch::autograd::Node;

  struct Exit {
    Node* node;
    std::size_t index;
    Edge target;

    void lead_to(const Edge& edge) const {
      node->next_edges()[index] = edge;
      // An operation in place on a view wraps its own node, and checks that the two agree.
      auto* const wrapper = dynamic_cast<torch::autograd::CopySlices*>(node);
      if (wrapper && wrapper->fn && index > 0) wrapper->fn->next_edges()[index] = edge;
    }
  };

  /// With create_graph, backward warns of a cycle between a leaf and its gradient, but ours reaches no leaf.
  struct WithoutCycleWarning final : c10::WarningHandler {
    void process(const c10::Warning& warning) override {
      if (!warning.msg().starts_with("Using backward() with create_graph")) next->process(warning);
    }
    c10::WarningHandler* next = c10::WarningUtils::get_warning_handler();
  };

  static bool is_leaf(const Node& node) { return node.sequence_nr() == std::numeric_limits<std::uint64_t>::max(); }

  bool is_shared_cast(const Node& node) const {
    return without_casts_ && node.num_outputs() == 1 && node.next_edge(0).is_valid() &&
           is_leaf(*node.next_edge(0).function) && node.name() == "ToCopyBackward0";
  }

  bool has(const Node& node) const {
    return node.thread_id() == thread_ && node.sequence_nr() >= first_ && !is_leaf(node) && !is_shared_cast(node);
  }

  bool without_casts_;
  std::uint64_t first_ = at::sequence_number::peek();
  std::uint64_t thread_ = at::RecordFunction::currentThreadId();
  std::vector<Exit> exits_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
