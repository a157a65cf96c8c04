// Finds parameter groups whose options LibTorch has replaced.
#pragma once

#include <memory>
#include <vector>

#include "lockstep/optim/add_group.hpp"
#include "lockstep/optim/options.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline bool libtorch_overwrites_group_options() {
  using torch::optim::SGDOptions;
  torch::optim::SGD probe(std::vector<at::Tensor>(), SGDOptions(1).weight_decay(1));
  probe.add_param_group({{}, std::make_unique<SGDOptions>(1)});
  return static_cast<const SGDOptions&>(probe.param_groups().back().options()).weight_decay() != 0;
}

/// Nobody makes several groups to give them all the same options. A finished schedule may leave them so, at rate 0.
[[gnu::cold]] inline void refuse_overwritten_groups(torch::optim::Optimizer& optimizer) {
  auto& groups = optimizer.param_groups();
  std::vector<double> first;
  for (auto& group : groups) {
    std::vector<double> values;
    if (!visit_known_options(group.options(), [&](const char*, double& value) { values.push_back(value); })) return;
    if (dynamic_cast<Unmerged*>(&group.options()) || group.options().get_lr() == 0) return;
    if (first.empty()) first = values;
    if (values != first) return;
  }
  if (groups.size() < 2 || !libtorch_overwrites_group_options()) return;
  fail({"the optimizer's ", groups.size(),
        " parameter groups all have the same options. This LibTorch replaces a group's option with the optimizer's if "
        "it equals its default, such as weight_decay(0) or a rate of 1e-3; add the groups with "
        "lockstep::add_group(optimizer, parameters, options)"});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
