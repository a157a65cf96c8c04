// The autograd node that stands for a forward whose graph has been dropped.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>

#include "lockstep/capture/forward_start.hpp"
#include "lockstep/comm/joint_pass.hpp"
#include "lockstep/compat/graph_slice.hpp"
#include "lockstep/recipes/recompute.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The sums of a tensor's rows and of its columns, which stand in for it when two runs are compared.
inline at::Tensor marginal_sums(const at::Tensor& tensor) {
  const PlainMath plain;
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.numel() == 0) return at::zeros({});
  const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : at::atleast_1d(tensor);
  const at::Tensor matrix = real.nan_to_num(0, 0, 0).reshape({-1, real.size(-1)});
  const at::ScalarType type = widened(matrix.scalar_type());
  return at::cat({matrix.sum(0, false, type), matrix.sum(1, false, type)});
}

/// All that it takes to run a forward again and to differentiate it.
struct Replay {
  /// A gradient for each of `targets`, from one for each of `tracked`.
  Tensors backward(const Tensors& gradients) const {
    refuse_changed_inputs();
    JointPass* const joint = joint_pass();
    JointPass* const threads_own = std::exchange(JointPass::on_this_thread(), joint);
    const at::Tensor token = joint ? joint->token : at::Tensor();
    const ForwardStart present = start.present();
    // Only after backward, which may read a buffer as the forward left it.
    const auto leave_no_trace = c10::make_scope_exit([&] {
      present.restore();
      JointPass::on_this_thread() = threads_own;
      if (joint && !at::GradMode::is_enabled()) joint->token = token;
    });

    GraphSlice slice(autocast);
    Tensors outputs;
    const OperatorWatch::Summary second = run_again(outputs);
    Tensors reached, roots, seeds;
    for (std::size_t i = 0; i < tracked.size(); ++i) {
      if (tracked[i] >= outputs.size() || !slice.made(outputs[tracked[i]])) refuse_difference("gave other outputs");
      reached.push_back(outputs[tracked[i]]);
      if (!gradients[i].defined()) continue;
      roots.push_back(reached.back());
      seeds.push_back(gradients[i]);
    }
    if (joint && slice.made(joint->token)) {
      reached.push_back(roots.emplace_back(joint->token));
      seeds.push_back(at::zeros({}));
    }
    const std::vector<GraphSlice::Target> exits = slice.find_exits(reached);
    const std::vector<std::size_t> matched = match(exits);
    // Parameters that have thawed make more operators differentiable.
    const bool thawed = exits.size() > targets.size() + (joint ? 1 : 0);
    if (!thawed && second.fingerprint != first.fingerprint)
      refuse_difference("called other operators, or with other numbers");
    // What has no gradient may take another way to the same values, as it does when the first run has filled a cache.
    if (second.trace != first.trace) require_same_values(outputs);
    return slice.backward(roots, seeds, matched);
  }

  void refuse_changed_inputs() const {
    if (const at::Tensor lost = start.lost_input(); lost.defined()) {
      fail({"a tensor that ls::recompute reads, ", shape_of(lost),
            ", was changed in place, and backward needs it as it was; change a clone"});
    }
  }

  /// Null unless the forward exchanged tensors with other ranks in a loss.
  JointPass* joint_pass() const {
    if (!job) return nullptr;
    if (job->joint_pass && job->joint_pass->number() == pass_number) return job->joint_pass;
    fail({"backward reached a result of ls::recompute that another pass made; detach it"});
  }

  Recomputation call;
  at::ThreadLocalState thread_state;  // Autocast and gradient mode among it.
  bool autocast = at::autocast::is_autocast_enabled(at::kCPU) || at::autocast::is_autocast_enabled(at::kCUDA);
  ForwardStart start;
  OperatorWatch::Summary first;
  std::uint64_t host_generators = 0;  // As the first run left them.
  std::vector<std::size_t> tracked;   // The outputs that have a gradient.
  Tensors sums;                       // Their `marginal_sums`.
  std::vector<GraphSlice::Target> targets;
  Job* job = nullptr;
  std::int64_t pass_number = 0;

 private:
  [[noreturn]] static void refuse_difference(const char* what) {
    fail({"the function of ls::recompute ", what,
          " when backward ran it again; it must do the same each time, so capture by value whatever changes, and pass "
          "a module whose mode changes as the function or as an input"});
  }

  /// Up to rounding, since not every kernel is deterministic.
  void require_same_values(const Tensors& outputs) const {
    for (std::size_t i = 0; i < tracked.size(); ++i) {
      const at::Tensor& output = outputs[tracked[i]];
      const at::Tensor again = marginal_sums(output);
      const double tolerance = autocast || output.element_size() < 4 ? 1e-2 : 1e-4;
      if (again.sizes() != sums[i].sizes() || again.dist(sums[i]).gt(tolerance * sums[i].norm()).item<bool>())
        refuse_difference("gave other values");
    }
  }

  OperatorWatch::Summary run_again(Tensors& outputs) const {
    start.restore();
    const at::ThreadLocalStateGuard as_at_first(thread_state);
    const auto forget_casts = c10::make_scope_exit([] { at::autocast::clear_cache(); });
    ForwardStart second(call.inputs);
    OperatorWatch::Summary operators;
    call.modes.apply_during([&] { operators = OperatorWatch::run(second, [&] { outputs = call.forward(); }); });
    if (second.buffers_written() != start.buffers_written()) refuse_difference("changed other buffers");
    if (second.host_generators_hash() != host_generators) {
      fail(
          {"the function of ls::recompute drew other random numbers when backward ran it again. If another thread "
           "draws meanwhile, as a loader's may, give that a generator of its own. If a module's mode has changed, "
           "pass the module as the function or as an input"});
    }
    return operators;
  }

  /// Which of the new exits stands for each target. There are more of them if parameters have thawed meanwhile.
  std::vector<std::size_t> match(const std::vector<GraphSlice::Target>& exits) const {
    std::vector<std::size_t> found;
    for (std::size_t exit = 0; exit < exits.size() && found.size() < targets.size(); ++exit) {
      if (exits[exit].origin == targets[found.size()].origin) found.push_back(exit);
    }
    if (found.size() < targets.size()) refuse_difference("used other tensors");
    return found;
  }
};

/// The node has an edge for each one that left the dropped graph, in the order in which that graph would have used
/// them. So each parameter's gradient is accumulated once, and from the same terms in the same order. The last edge and
/// the last output are for the tokens of a joint pass.
inline NodeBackward backward_through(std::shared_ptr<Replay> replay) {
  return [replay = std::move(replay)](const torch::autograd::Node& node, const Tensors& gradients, bool keep) mutable {
    if (!replay) fail({"backward ran twice through ls::recompute; pass retain_graph to the first"});
    const std::shared_ptr<Replay> held = keep ? replay : std::exchange(replay, nullptr);
    JointPass* const joint = held->joint_pass();
    if (!keep && joint) joint->note_spent(node);
    // Other ranks may be waiting for this one's part in an exchange.
    bool needed = joint != nullptr;
    for (const at::Tensor& gradient : gradients) needed = needed || gradient.defined();
    Tensors results = needed ? held->backward(gradients) : Tensors();
    results.resize(node.num_outputs());
    return results;
  };
}

LOCKSTEP_INLINE Tensors run_without_activations(c10::function_ref<Tensors()> first, Recomputation again) {
  const auto replay = new_shared<Replay>();
  replay->call = std::move(again);
  replay->start = ForwardStart(replay->call.inputs);
  // A view may make its node only when asked, and that must not count as new.
  for (const at::Tensor& input : replay->call.inputs) GraphSlice::edge_of(input);
  JointPass* const joint = JointPass::on_this_thread();
  const std::int64_t exchanges_before = joint ? joint->exchanges : 0;
  const GraphSlice::Edge token_before = GraphSlice::edge_of(joint ? joint->token : at::Tensor());

  GraphSlice slice(replay->autocast);
  Tensors outputs;
  replay->first = OperatorWatch::run(replay->start, [&] { outputs = first(); });
  if (replay->first.cudnn_dropout) return outputs;  // A second run would draw another mask, so the activations stay.
  replay->host_generators = replay->start.host_generators_hash();
  const bool exchanged = joint && joint->exchanges != exchanges_before;

  Tensors roots, fresh;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!slice.made(outputs[i])) continue;
    replay->tracked.push_back(i);
    replay->sums.push_back(marginal_sums(outputs[i]));
    roots.push_back(outputs[i]);
    outputs[i] = fresh.emplace_back(without_history(outputs[i]));
  }
  if (fresh.empty() && !exchanged) return outputs;
  replay->refuse_changed_inputs();
  if (exchanged) {
    replay->job = &joint->group().job();
    replay->pass_number = joint->number();
    roots.push_back(std::exchange(joint->token, fresh.emplace_back(at::zeros({}))));
  }

  torch::autograd::edge_list edges;
  for (const GraphSlice::Target& target : slice.find_exits(roots)) {
    if (target.edge == token_before) continue;
    replay->targets.push_back(target);
    edges.push_back(target.edge);
  }
  if (exchanged) edges.push_back(token_before);
  attach_node("RecomputeBackward", {}, fresh, backward_through(replay)).set_next_edges(std::move(edges));
  return outputs;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
