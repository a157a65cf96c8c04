// Parameter groups that have exactly the options that they were given, and an error for those that LibTorch has
// changed.
#pragma once

#include <torch/optim/optimizer.h>

#include <algorithm>
#include <concepts>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/optim/options.hpp"
#include "lockstep/support/error.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Marks options that LibTorch has not merged with the optimizer's.
struct Unmerged {};

template <class Options>
struct UnmergedOptions final : Options, Unmerged {
  explicit UnmergedOptions(const Options& options) : Options(options) {}
  std::unique_ptr<torch::optim::OptimizerOptions> clone() const override {
    return std::make_unique<UnmergedOptions>(*this);
  }
};

[[gnu::cold]] inline bool libtorch_overwrites_group_options() {
  using torch::optim::SGDOptions;
  torch::optim::SGD probe(Tensors(), SGDOptions(1).weight_decay(1));
  probe.add_param_group({{}, std::make_unique<SGDOptions>(1)});
  return static_cast<const SGDOptions&>(probe.param_groups().back().options()).weight_decay() != 0;
}

/// A group whose own option was replaced shows only by being like another. A finished schedule may leave all at rate 0.
[[gnu::cold]] inline void refuse_overwritten_groups(torch::optim::Optimizer& optimizer) {
  std::vector<std::vector<double>> seen;
  for (auto& group : optimizer.param_groups()) {
    std::vector<double> values;
    if (!visit_known_options(group.options(), [&](const char*, double& value) { values.push_back(value); })) return;
    if (dynamic_cast<Unmerged*>(&group.options()) || group.options().get_lr() == 0) continue;
    if (std::ranges::find(seen, values) != seen.end() && libtorch_overwrites_group_options()) {
      fail(
          {"two of the optimizer's parameter groups have the same options. This LibTorch replaces a group's option "
           "with the optimizer's if it equals its default, such as weight_decay(0) or a rate of 1e-3; add the groups "
           "with lockstep::add_group(optimizer, parameters, options)"});
    }
    seen.push_back(std::move(values));
  }
}

}  // namespace detail

/// LibTorch 2.14's own way gives the group the optimizer's value for each option that equals its default, such as
/// `weight_decay(0)` under SGD, or a rate of 1e-3 under AdamW.
template <std::derived_from<torch::optim::OptimizerOptions> Options>
void add_group(torch::optim::Optimizer& optimizer, Tensors parameters, const Options& options) {
  if (!dynamic_cast<const Options*>(&optimizer.defaults()))
    throw Error("add_group() was given the options of another kind of optimizer");
  optimizer.add_param_group(std::move(parameters));
  optimizer.param_groups().back().set_options(std::make_unique<detail::UnmergedOptions<Options>>(options));
}

}}  // namespace lockstep::LOCKSTEP_ABI
