// A pass that several ranks run together, so that its loss may exchange tensors.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "lockstep/comm/job.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// While it lives, the job's differentiable collectives span `group`.
///
/// Every member must run every backward collective, in one order, whatever its own loss depends on. So the autograd
/// node of each exchange takes a token from the one before it and gives one to the next, and the last token is a root
/// of backward:
///
///     all_gather --token--> all_reduce --token--> backward
class JointPass : Immovable {
 public:
  JointPass(Communicator& group, Label label)
      : group_(group),
        label_(std::move(label)),
        number_(++group.job().joint_passes),
        outer_(std::exchange(on_this_thread(), this)) {
    group.job().joint_pass = this;
  }
  ~JointPass() {
    group_.job().joint_pass = nullptr;
    on_this_thread() = outer_;
  }

  /// For code that has no World at hand. Null outside such a pass.
  static JointPass*& on_this_thread() {
    static thread_local JointPass* pass = nullptr;
    return pass;
  }

  Communicator& group() const { return group_; }
  const Label& label() const { return label_; }
  /// Tells this rank's passes apart, from 1.
  std::int64_t number() const { return number_; }

  /// Replaces the numbers with their means over the members. One that is still exchanging tensors is found out here.
  void end_forward(std::vector<double>& numbers) const {
    group_.all_reduce(numbers, label_);
    for (double& number : numbers) number /= group_.size();
  }

  /// A backward of the loss's own has reached `node` without retaining the graph. If that made the last token, nothing
  /// of the chain is left to run.
  void note_spent(const torch::autograd::Node& node) {
    if (token.defined() && token.grad_fn().get() == &node) token.reset();
  }

  at::Tensor token;  // Undefined while there is no backward collective to run.
  std::int64_t exchanges = 0;

 private:
  Communicator& group_;
  Label label_;
  std::int64_t number_;
  JointPass* outer_;
};

/// The ranks of the joint pass, or outside a loss the world. In any other loss it throws.
Communicator& exchanging_ranks(Job& job, const char* what);

/// The differentiable sum of `tensor` over those ranks. `numbers` are summed too, on the CPU by the same collective.
at::Tensor sum_across_ranks(Job& job, const at::Tensor& tensor, std::vector<double>& numbers, const char* what);

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
