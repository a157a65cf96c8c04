// Muon (Jordan et al., 2024), as torch.optim.Muon has it. For each matrix W of shape A x B, with gradient G:
//
//     M = momentum * M + (1 - momentum) * G
//     O = NewtonSchulz(nesterov ? momentum * M + (1 - momentum) * G : M)
//     W = (1 - lr * weight_decay) * W - lr * adjustment(A, B) * O
#pragma once

#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/extend/update_rule.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

// A virtual function that is not declared inline here would make every file that includes this generate all of Muon.

struct MuonOptions : torch::optim::OptimizerOptions {
  using Coefficients = std::tuple<double, double, double>;

  MuonOptions(double lr = 1e-3) : lr_(lr) {}

  TORCH_ARG(double, lr);
  TORCH_ARG(double, weight_decay) = 0.1;
  TORCH_ARG(double, momentum) = 0.95;
  TORCH_ARG(bool, nesterov) = true;
  TORCH_ARG(Coefficients, ns_coefficients) = Coefficients(3.4445, -4.7750, 2.0315);
  TORCH_ARG(double, eps) = 1e-7;
  TORCH_ARG(std::int64_t, ns_steps) = 5;
  /// "original" is sqrt(max(1, A / B)), "match_rms_adamw" 0.2 sqrt(max(A, B)), and "spectral_unclamped" sqrt(A / B).
  TORCH_ARG(std::string, adjust_lr_fn) = "original";

 public:
  LOCKSTEP_INLINE std::unique_ptr<OptimizerOptions> clone() const override;
  LOCKSTEP_INLINE void serialize(torch::serialize::InputArchive& archive) override;
  LOCKSTEP_INLINE void serialize(torch::serialize::OutputArchive& archive) const override;
  double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }
};

/// For the matrices of hidden layers. It refuses other shapes: give those to AdamW, through `ls::optimizers`.
class Muon : public torch::optim::Optimizer, public UpdateRule {
 public:
  explicit Muon(const std::vector<torch::optim::OptimizerParamGroup>& groups, const MuonOptions& defaults = {});
  explicit Muon(Tensors parameters, const MuonOptions& defaults = {});

  /// LibTorch's would give a group the optimizer's options in place of its own, since it does not know their type.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  void add_param_group(const torch::optim::OptimizerParamGroup& group);

  LOCKSTEP_INLINE at::Tensor step(LossClosure closure = nullptr) override;
  LOCKSTEP_INLINE void save(torch::serialize::OutputArchive& archive) const override;
  LOCKSTEP_INLINE void load(torch::serialize::InputArchive& archive) override;

 private:
  bool is_elementwise() const override { return false; }
  LOCKSTEP_INLINE void apply(const std::vector<Update>& updates) override;
  LOCKSTEP_INLINE void visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) override;
  LOCKSTEP_INLINE Values state_of(const at::Tensor& parameter) const override;
  LOCKSTEP_INLINE void set_state(const at::Tensor& parameter, const Values& values) override;

  MuonOptions& options_of(std::size_t group);
  void check_groups();
};

}}  // namespace lockstep::LOCKSTEP_ABI
