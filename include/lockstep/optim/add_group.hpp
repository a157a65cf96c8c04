// Parameter groups that have exactly the options that they were given.
#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/support/error.hpp"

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

}  // namespace detail

/// LibTorch 2.14's own way gives the group the optimizer's value for each option that equals its default, such as
/// `weight_decay(0)` under SGD, or a rate of 1e-3 under AdamW.
template <std::derived_from<torch::optim::OptimizerOptions> Options>
void add_group(torch::optim::Optimizer& optimizer, std::vector<at::Tensor> parameters, const Options& options) {
  if (!dynamic_cast<const Options*>(&optimizer.defaults()))
    throw Error("add_group() was given the options of another kind of optimizer");
  optimizer.add_param_group(std::move(parameters));
  optimizer.param_groups().back().set_options(std::make_unique<detail::UnmergedOptions<Options>>(options));
}

}}  // namespace lockstep::LOCKSTEP_ABI
