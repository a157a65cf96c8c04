// Muon's update, options and state.
#pragma once

#include <torch/serialize/archive.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "lockstep/optim/muon.hpp"
#include "lockstep/optim/options.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Like SGD, it keeps only a momentum buffer.
using MuonState = torch::optim::SGDParamState;

/// Checkpoints hold the position in this list.
inline constexpr std::array muon_adjustments{"original", "match_rms_adamw", "spectral_unclamped"};

inline std::size_t muon_adjustment(const MuonOptions& options) {
  for (std::size_t i = 0; i < muon_adjustments.size(); ++i) {
    if (options.adjust_lr_fn() == muon_adjustments[i]) return i;
  }
  fail({"Muon's adjust_lr_fn is '", options.adjust_lr_fn(),
        "', but must be original, match_rms_adamw or spectral_unclamped"});
}

inline void visit_muon_options(MuonOptions& options, OptionVisitor visit) {
  visit("lr", options.lr());
  visit("weight_decay", options.weight_decay());
  visit("momentum", options.momentum());
  visit_flag("nesterov", options.nesterov(), visit);
  visit("ns_a", std::get<0>(options.ns_coefficients()));
  visit("ns_b", std::get<1>(options.ns_coefficients()));
  visit("ns_c", std::get<2>(options.ns_coefficients()));
  visit("eps", options.eps());
  auto steps = static_cast<double>(options.ns_steps());
  visit("ns_steps", steps);
  auto adjustment = static_cast<double>(muon_adjustment(options));
  visit("adjust_lr_fn", adjustment);
  if (!(steps >= 0 && steps < 100)) fail({"Muon's ns_steps is ", steps, ", but must be from 0 to 99"});
  if (!(adjustment >= 0 && adjustment < muon_adjustments.size())) fail({"Muon has no adjust_lr_fn ", adjustment});
  options.ns_steps(static_cast<std::int64_t>(steps));
  options.adjust_lr_fn(muon_adjustments[static_cast<std::size_t>(adjustment)]);
}

inline void require_matrix(const at::Tensor& parameter) {
  if (parameter.dim() == 2 && !parameter.is_complex()) return;
  fail({"Muon updates real matrices, but holds ", shape_of(parameter),
        "; give that to another optimizer, and pass both as ls::optimizers(a, b)"});
}

/// A matrix with the same singular vectors, and singular values near 1. Every intermediate is rounded to bf16.
inline at::Tensor orthogonalised(const at::Tensor& matrix, const MuonOptions& options) {
  // Most CPUs multiply bf16 matrices many times slower than the same values in 32 bits.
  const at::ScalarType working_type = matrix.is_cpu() ? at::kFloat : at::kBFloat16;
  const auto rounded = [&](const at::Tensor& values) { return values.to(at::kBFloat16).to(working_type); };
  const bool tall = matrix.size(0) > matrix.size(1);
  at::Tensor x = (tall ? matrix.t() : matrix).to(at::kBFloat16);
  x = rounded(x / x.norm().clamp_min(options.eps()));
  const auto& [a, b, c] = options.ns_coefficients();
  for (std::int64_t step = 0; step < options.ns_steps(); ++step) {
    const at::Tensor gram = rounded(x.mm(x.t()));
    x = rounded(at::addmm(x, rounded(at::addmm(gram, gram, gram, b, c)), x, a));
  }
  return tall ? x.t() : x;
}

inline double adjusted_rate(const at::Tensor& matrix, const MuonOptions& options) {
  const auto rows = static_cast<double>(matrix.size(0)), columns = static_cast<double>(matrix.size(1));
  const std::array<double, muon_adjustments.size()> factors{
      std::sqrt(std::max(1.0, rows / columns)), 0.2 * std::sqrt(std::max(rows, columns)), std::sqrt(rows / columns)};
  return options.lr() * factors[muon_adjustment(options)];
}

}  // namespace detail

LOCKSTEP_INLINE std::unique_ptr<torch::optim::OptimizerOptions> MuonOptions::clone() const {
  return std::unique_ptr<OptimizerOptions>(new MuonOptions(*this));
}

LOCKSTEP_INLINE void MuonOptions::serialize(torch::serialize::InputArchive& archive) {
  detail::visit_muon_options(*this, [&](const char* name, double& value) {
    c10::IValue saved;
    archive.read(name, saved);
    value = saved.toDouble();
  });
}

LOCKSTEP_INLINE void MuonOptions::serialize(torch::serialize::OutputArchive& archive) const {
  MuonOptions copy = *this;
  detail::visit_muon_options(copy, [&](const char* name, double& value) { archive.write(name, c10::IValue(value)); });
}

LOCKSTEP_INLINE Muon::Muon(const std::vector<torch::optim::OptimizerParamGroup>& groups, const MuonOptions& defaults)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), defaults.clone()) {
  for (const torch::optim::OptimizerParamGroup& group : groups) add_param_group(group);
}

LOCKSTEP_INLINE Muon::Muon(Tensors parameters, const MuonOptions& defaults)
    : Optimizer(std::move(parameters), defaults.clone()) {
  check_groups();
}

LOCKSTEP_INLINE void Muon::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  Optimizer::add_param_group(group.params());
  if (group.has_options()) param_groups_.back().set_options(group.options().clone());
  check_groups();
}

LOCKSTEP_INLINE at::Tensor Muon::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode grad_mode(true);
    loss = closure();
  }
  std::vector<Update> updates;
  ska::flat_hash_set<const void*> seen;  // `parameters()` lists a tied weight twice.
  for (std::size_t group = 0; group < param_groups_.size(); ++group) {
    for (const at::Tensor& parameter : param_groups_[group].params()) {
      if (!parameter.grad().defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
      if (parameter.grad().layout() != at::kStrided) detail::fail({"Muon takes no sparse gradient"});
      updates.push_back({parameter, group, parameter, parameter.grad()});
    }
  }
  apply(updates);
  return loss;
}

LOCKSTEP_INLINE void Muon::apply(const std::vector<Update>& updates) {
  const detail::PlainMath plain;
  check_groups();
  for (const Update& update : updates) {
    if (update.weight.numel() == 0) continue;
    const MuonOptions& options = options_of(update.group);
    if (state_of(update.parameter).empty())
      set_state(update.parameter, {{"momentum_buffer", at::zeros(update.weight.sizes(), update.weight.options())}});
    const at::Tensor momentum = state_of(update.parameter).at("momentum_buffer").toTensor();
    momentum.lerp_(update.gradient, 1 - options.momentum());
    // One order in memory, because the products' rounding depends on it, and a resumed run must not.
    const at::Tensor direction =
        (options.nesterov() ? update.gradient.lerp(momentum, options.momentum()) : momentum).contiguous();
    update.weight.mul_(1 - options.lr() * options.weight_decay());
    update.weight.add_(detail::orthogonalised(direction, options), -detail::adjusted_rate(update.weight, options));
  }
}

LOCKSTEP_INLINE void Muon::visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) {
  detail::visit_muon_options(options_of(group), visit);
}

LOCKSTEP_INLINE Values Muon::state_of(const at::Tensor& parameter) const {
  const auto found = state_.find(parameter.unsafeGetTensorImpl());
  if (found == state_.end()) return {};
  return {{"momentum_buffer", static_cast<const detail::MuonState&>(*found->second).momentum_buffer()}};
}

LOCKSTEP_INLINE void Muon::set_state(const at::Tensor& parameter, const Values& values) {
  if (values.empty()) {
    state_.erase(parameter.unsafeGetTensorImpl());
    return;
  }
  auto state = std::make_unique<detail::MuonState>();
  state->momentum_buffer(values.at("momentum_buffer").toTensor());
  state_[parameter.unsafeGetTensorImpl()] = std::move(state);
}

// As LibTorch's optimizers do, these two match state with parameters by position.

LOCKSTEP_INLINE void Muon::save(torch::serialize::OutputArchive& archive) const {
  for (std::size_t group = 0; group < param_groups_.size(); ++group) {
    torch::serialize::OutputArchive part(archive.compilation_unit());
    param_groups_[group].options().serialize(part);
    const Tensors& parameters = param_groups_[group].params();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      for (const auto& [field, value] : state_of(parameters[i])) part.write(detail::text({field, "/", i}), value);
    }
    archive.write(detail::text({"group/", group}), part);
  }
}

LOCKSTEP_INLINE void Muon::load(torch::serialize::InputArchive& archive) {
  if (archive.keys().size() != param_groups_.size())
    detail::fail({"the saved Muon has ", archive.keys().size(), " parameter groups, not ", param_groups_.size()});
  for (std::size_t group = 0; group < param_groups_.size(); ++group) {
    torch::serialize::InputArchive part;
    archive.read(detail::text({"group/", group}), part);
    options_of(group).serialize(part);
    const Tensors& parameters = param_groups_[group].params();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      c10::IValue saved;
      Values values;
      if (part.try_read(detail::text({"momentum_buffer/", i}), saved))
        values["momentum_buffer"] = saved.toTensor().to(parameters[i].device());
      set_state(parameters[i], values);
    }
  }
}

LOCKSTEP_INLINE MuonOptions& Muon::options_of(std::size_t group) {
  auto* const options = dynamic_cast<MuonOptions*>(&param_groups_[group].options());
  if (!options) detail::fail({"group ", group, " of Muon has options of another optimizer; give it ls::MuonOptions"});
  return *options;
}

LOCKSTEP_INLINE void Muon::check_groups() {
  for (std::size_t group = 0; group < param_groups_.size(); ++group) {
    detail::visit_muon_options(options_of(group), [](const char* name, double& value) {
      const bool signed_option = std::string_view(name).starts_with("ns_");
      if (std::isfinite(value) && (value >= 0 || signed_option)) return;
      detail::fail({"Muon's ", name, " is ", value, ", but must be finite", signed_option ? "" : " and not negative"});
    });
    for (const at::Tensor& parameter : param_groups_[group].params()) detail::require_matrix(parameter);
  }
}

}}  // namespace lockstep::LOCKSTEP_ABI
