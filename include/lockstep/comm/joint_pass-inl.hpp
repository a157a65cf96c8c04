// The differentiable collectives: a sum, a gathering of rows, and the scattering that is its gradient.
#pragma once

#include <ATen/record_function.h>

#include "lockstep/comm/joint_pass.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/compat/custom_node.hpp"
#include "lockstep/support/on_demand.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// One call of a differentiable collective, and all that its backward needs.
class TensorExchange {
 public:
  enum class Kind : std::uint8_t { sum, gather_rows, scatter_rows };

  /// `shape` is what the ranks' tensors must have in common.
  TensorExchange(Job& job, Kind kind, const char* what, const std::string& shape)
      : job_(&job), group_(&exchanging_ranks(job, what)), kind_(kind), what_(what) {
    JointPass* const pass = job.joint_pass;
    pass_number_ = pass ? pass->number() : 0;
    step_ = pass ? pass->label().step : -1;
    const std::int64_t number = ++(pass ? pass->exchanges : job.exchanges_outside_losses);
    facts_ = {text({"exchange number ", number}), shape};
  }

  at::Tensor sum(const at::Tensor& tensor, std::vector<double>& numbers) const {
    numbers.push_back(needs_gradient(tensor) ? 1 : 0);
    const at::Tensor total = add_up(tensor, numbers);
    const bool any_needs_gradient = numbers.back() > 0;
    numbers.pop_back();
    return any_needs_gradient ? record(tensor, total) : total;
  }

  World::Gathered gather(const at::Tensor& tensor) {
    std::vector<double> numbers(group_->size() + 1);
    numbers[group_->rank()] = static_cast<double>(tensor.size(0));
    numbers.back() = needs_gradient(tensor) ? 1 : 0;
    add_up(numbers);
    row_bounds_ = {0};
    for (int member = 0; member < group_->size(); ++member)
      row_bounds_.push_back(row_bounds_.back() + static_cast<std::int64_t>(numbers[member]));
    const at::Tensor rows = gather_rows(tensor);
    return {numbers.back() > 0 ? record(tensor, rows) : rows, row_bounds_[group_->rank()]};
  }

 private:
  static bool needs_gradient(const at::Tensor& tensor) { return at::GradMode::is_enabled() && tensor.requires_grad(); }

  /// Some rank needs a gradient, so every rank makes the node, even one that has gradients turned off.
  at::Tensor record(const at::Tensor& input, const at::Tensor& output) const {
    const auto transpose = [*this, sizes = output.sizes().vec(), options = output.options()](
                               const torch::autograd::Node& node, Tensors gradients, bool keep) {
      if (!keep && job_->joint_pass) job_->joint_pass->note_spent(node);
      const bool has_gradient = gradients[0].defined();
      return Tensors{backward(has_gradient ? gradients[0] : at::zeros(sizes, options), has_gradient), {}};
    };
    JointPass* const pass = job_->joint_pass;
    const bool tracked = at::GradMode::is_enabled();
    const at::Tensor token = at::zeros({});
    attach_node("ExchangeBackward", {tracked ? input : at::Tensor(), pass ? pass->token : at::Tensor()},
                {tracked ? output : without_history(output), token}, transpose);
    if (pass) pass->token = token;
    return output;
  }

  /// The transposed exchange. Its result is undefined if no rank had a gradient, so that unused parameters stay unused.
  at::Tensor backward(const at::Tensor& gradient, bool has_gradient) const {
    if (job_->joint_pass ? job_->joint_pass->number() != pass_number_ : pass_number_ != 0 || job_->in_loss) {
      fail({"backward reached a result of ", what_,
            " that another pass made; make it inside the loss, under CrossRankLoss, or detach it"});
    }
    TensorExchange transposed = *this;
    transposed.what_ = "the backward of " + what_;
    std::vector<double> flags{has_gradient ? 1.0 : 0.0, needs_gradient(gradient) ? 1.0 : 0.0};
    at::Tensor result;
    if (kind_ == Kind::sum) {
      result = transposed.add_up(gradient, flags);
    } else {
      transposed.kind_ = kind_ == Kind::gather_rows ? Kind::scatter_rows : Kind::gather_rows;
      transposed.add_up(flags);
      if (flags[0] > 0)
        result = kind_ == Kind::gather_rows ? transposed.scatter_rows(gradient) : transposed.gather_rows(gradient);
    }
    if (flags[0] == 0) return {};
    return flags[1] > 0 ? transposed.record(gradient, result) : result;
  }

  void run(Collective::Kind kind, const at::Tensor& flat, at::IntArrayRef bounds = {}) const {
    if (flat.numel() == 0 || !group_->communicates()) return;
    const auto explain = detail::new_shared<const std::function<Strings()>>([this] { return facts_; });
    const Label label{what_.c_str(), step_, Hash().bytes(facts_[0]).bytes(facts_[1]).value(), explain};
    const at::RecordFunctionGuard unwatched(false);  // `recompute` must not take a transport's memory for a buffer.
    group_->submit({kind, flat, label, bounds}).wait();
  }

  void add_up(std::vector<double>& numbers) const {
    run(Collective::Kind::all_reduce, at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble));
  }

  /// Beside a tensor on a GPU the numbers go by the host, so that reading them waits for no kernel.
  at::Tensor add_up(const at::Tensor& tensor, std::vector<double>& numbers) const {
    const PlainMath plain;
    const at::ScalarType type = tensor.is_floating_point() ? widened(tensor.scalar_type()) : at::kLong;
    const std::int64_t riders = tensor.is_cpu() ? std::ssize(numbers) : 0;
    if (riders == 0) add_up(numbers);
    const at::Tensor on_host = at::from_blob(numbers.data(), {riders}, at::kDouble);
    const at::Tensor flat = at::empty({tensor.numel() + riders}, tensor.options().dtype(type));
    const at::Tensor total = flat.narrow(0, 0, tensor.numel()).view(tensor.sizes()).copy_(tensor);
    if (riders > 0) flat.narrow(0, tensor.numel(), riders).copy_(on_host);
    run(Collective::Kind::all_reduce, flat);
    if (riders > 0) on_host.copy_(flat.narrow(0, tensor.numel(), riders));
    return without_history(tensor.is_floating_point() ? total.to(tensor.scalar_type()) : total);
  }

  at::Tensor gather_rows(const at::Tensor& own) const {
    const PlainMath plain;
    std::vector<std::int64_t> sizes = own.sizes().vec();
    sizes[0] = row_bounds_.back();
    at::Tensor rows = at::empty(sizes, own.options());
    own_rows(rows).copy_(own);
    if (rows.numel() > 0) run_by_rows(Collective::Kind::all_gather, as_bytes(rows));
    return rows;
  }

  at::Tensor scatter_rows(const at::Tensor& rows) const {
    const PlainMath plain;
    const at::ScalarType type = rows.scalar_type();
    const at::Tensor total = at::empty(rows.sizes(), rows.options().dtype(widened(type))).copy_(rows);
    if (total.numel() > 0) run_by_rows(Collective::Kind::reduce_scatter, total.view(-1));
    return own_rows(total).to(type, /*non_blocking=*/false, /*copy=*/true);
  }

  at::Tensor own_rows(const at::Tensor& rows) const {
    return rows.slice(0, row_bounds_[group_->rank()], row_bounds_[group_->rank() + 1]);
  }

  void run_by_rows(Collective::Kind kind, const at::Tensor& flat) const {
    std::vector<std::int64_t> bounds = row_bounds_;
    for (std::int64_t& bound : bounds) bound *= flat.numel() / row_bounds_.back();
    run(kind, flat, bounds);
  }

  Job* job_;
  Communicator* group_;
  Kind kind_;
  std::string what_;
  Strings facts_;
  std::int64_t pass_number_ = 0;  // 0 outside a loss.
  std::int64_t step_ = -1;
  std::vector<std::int64_t> row_bounds_;  // Member m has the rows [m] to [m + 1].
};

LOCKSTEP_INLINE Communicator& exchanging_ranks(Job& job, const char* what) {
  if (job.joint_pass) return job.joint_pass->group();
  if (!job.in_loss) return job.world();
  fail({what,
        " was called inside a loss, which ranks run different numbers of times; add the policy ls::CrossRankLoss"});
}

LOCKSTEP_INLINE at::Tensor sum_across_ranks(Job& job, const at::Tensor& tensor, std::vector<double>& numbers,
                                            const char* what) {
  require_real_and_dense(tensor, what);
  return TensorExchange(job, TensorExchange::Kind::sum, what, shape_of(tensor)).sum(tensor, numbers);
}

}  // namespace detail

LOCKSTEP_INLINE World::Gathered World::all_gather(const at::Tensor& tensor) {
  const char* const what = "world.all_gather()";
  detail::require_real_and_dense(tensor, what);
  if (tensor.dim() == 0) detail::fail({what, " joins rows, and a scalar has none; pass it as view({1})"});
  const std::string row = "rows of " + detail::shape_of(tensor.scalar_type(), tensor.sizes().slice(1));
  return detail::TensorExchange(*job_, detail::TensorExchange::Kind::gather_rows, what, row).gather(tensor);
}

LOCKSTEP_INLINE at::Tensor World::all_reduce(const at::Tensor& tensor) {
  if (!job_->in_loss) job_->refuse_copied_buffer(tensor, "world.all_reduce()");
  std::vector<double> no_numbers;
  return detail::sum_across_ranks(*job_, tensor, no_numbers, "world.all_reduce()");
}

}}  // namespace lockstep::LOCKSTEP_ABI
