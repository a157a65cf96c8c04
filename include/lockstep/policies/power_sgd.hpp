// PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient matrix travels as two thin ones.
//
// With g the step's gradient of a parameter, seen as n x m, and e the residual:
//
//     M = g + e;   P = orthonormal(M Q);   Q = M' P;   the gradient is P Q';   e = M - P Q'
//
// M Q and M' P are linear in M, so each rank computes them from its own term, and only they are summed.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// The first `warmup` steps are exact. Then a parameter of two or more dimensions is compressed if
/// `(n + m) * rank * min_ratio < n * m`.
struct PowerSGD {
  std::int64_t rank = 1;
  std::int64_t warmup = -1;  // It has no default.
  double min_ratio = 2;

  struct State {
    ErrorFeedback feedback = {};
    Values q = {};        // By parameter.
    Values next_q = {};   // It replaces `q` if the step is applied.
    Values first_q = {};  // Drawn for `drawn_rank`. It can be drawn again, and so is not saved.
    std::int64_t drawn_rank = 0;
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "PowerSGD", .slot = Slot::wire, .needs_settings = true, .hooks = {.save = true, .load = true}};

  void fields(Fields& field) {
    field("rank", rank).at_least(1);
    field("warmup", warmup).must(warmup >= 0, "set to the number of exact steps at the start, such as PyTorch's 1000");
    field("min_ratio", min_ratio).at_least(0);
  }

  void reduce(const Step& step, const NamedTensors& gradients) {
    const Group group = step.sharing_ranks();
    NamedTensors compressed;
    Tensors first_message;
    for (const NamedTensor& gradient : gradients) {
      if (step.number() > warmup && compresses(gradient.tensor)) {
        compressed.push_back(gradient);
      } else {
        first_message.push_back(gradient.tensor);
      }
    }

    Tensors m = state.feedback.corrected(step, compressed);
    Tensors p, q;
    for (std::size_t i = 0; i < m.size(); ++i) {
      m[i] = m[i].view({m[i].size(0), -1});
      p.push_back(m[i].mm(q_for(step, compressed[i].name, m[i])));
    }
    first_message.insert(first_message.end(), p.begin(), p.end());
    sum_in_place(group, first_message, "PowerSGD's P");

    for (std::size_t i = 0; i < m.size(); ++i) {
      p[i] = orthonormal(p[i]);
      q.push_back(m[i].t().mm(p[i]));
    }
    sum_in_place(group, q, "PowerSGD's Q");

    for (std::size_t i = 0; i < m.size(); ++i) {
      at::Tensor estimate = compressed[i].tensor.view_as(m[i]);
      at::mm_out(estimate, p[i], q[i].t());
      m[i].sub_(estimate, 1.0 / group.size());
      state.next_q[compressed[i].name] = q[i];
    }
  }

  void conclude(bool applied) {
    state.feedback.conclude(applied);
    for (const auto& [name, q] : std::exchange(state.next_q, {})) {
      if (applied) state.q[name] = q;
    }
  }

  Values save(const Step&) const {
    Values values = state.feedback.save();
    for (const auto& [name, q] : state.q) values["q/" + name] = q;
    return values;
  }

  void load(const Step&, const Values& values) {
    state = {};
    state.feedback.load(values);
    for (const auto& [name, value] : values) {
      if (name.starts_with("q/")) state.q[name.substr(2)] = value;
    }
  }

 private:
  bool compresses(const at::Tensor& gradient) const {
    if (gradient.dim() < 2 || gradient.numel() == 0) return false;
    const std::int64_t n = gradient.size(0);
    const std::int64_t m = gradient.numel() / n;
    return static_cast<double>(n + m) * static_cast<double>(rank) * min_ratio < static_cast<double>(n * m);
  }

  /// A column of zeros, as a gradient of zero leaves, would find nothing of any later one. So it starts again.
  at::Tensor q_for(const Step& step, const std::string& name, const at::Tensor& m) {
    if (state.drawn_rank != rank || !fits(state.first_q[name], m)) draw_first_q(step);
    at::Tensor& drawn = state.first_q[name].toTensor();
    drawn = drawn.to(m.device());
    at::Tensor first = drawn.to(m.scalar_type());
    if (!state.q.contains(name) || !fits(state.q[name], m)) return first;
    const at::Tensor q = state.q[name].toTensor().to(m.options());
    return at::where(q.any(/*dim=*/0), q, first);
  }

  bool fits(const c10::IValue& q, const at::Tensor& m) const {
    return q.isTensor() && q.toTensor().sizes() == at::IntArrayRef{m.size(1), std::min({rank, m.size(0), m.size(1)})};
  }

  /// From a generator of its own, so that all ranks draw alike and the user's is left alone.
  void draw_first_q(const Step& step) {
    const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(0);
    for (const auto& [name, parameter] : step.parameters()) {
      if (parameter.dim() < 2) continue;
      const std::int64_t n = parameter.size(0);
      const std::int64_t m = c10::multiply_integers(parameter.sizes().slice(1));
      const at::Tensor drawn = at::randn({m, rank}, generator, at::kDouble);
      state.first_q[name] = drawn.narrow(1, 0, std::min({rank, n, m})).contiguous();
    }
    state.drawn_rank = rank;
  }

  /// All ranks must get the same bits, and those of LAPACK's QR depend on the number of threads. So the CPU runs
  /// Gram-Schmidt, twice for each column. One that shrinks the second time lay among the others, and becomes zero.
  static at::Tensor orthonormal(const at::Tensor& p) {
    if (!p.is_cpu()) return std::get<0>(at::linalg_qr(p));
    const std::int64_t n = p.size(0);
    const at::Tensor columns = at::empty({p.size(1), n}, at::kDouble).copy_(p.t());
    double* const first = columns.mutable_data_ptr<double>();
    for (double* column = first; column != first + columns.numel(); column += n) {
      for (const double least_norm : {0.0, 0.5}) {
        for (const double* earlier = first; earlier != column; earlier += n) {
          const double along = std::inner_product(column, column + n, earlier, 0.0);
          for (std::int64_t i = 0; i < n; ++i) column[i] -= along * earlier[i];
        }
        const double norm = std::sqrt(std::inner_product(column, column + n, column, 0.0));
        const double factor = norm > least_norm ? 1 / norm : 0;
        for (std::int64_t i = 0; i < n; ++i) column[i] *= factor;
      }
    }
    return columns.t().to(p.scalar_type());
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
