// A model that lockstep_export has compiled from Python.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/config.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

namespace exported {
struct CompiledModel;
}

/// Has the Python model's submodules, which do nothing but hold its parameters and buffers under their names.
class ExportedModule : public torch::nn::Module {
 public:
  explicit ExportedModule(const std::string& path, at::Device device = at::kCPU);

  /// Every tensor that the Python model returns, in order.
  Tensors outputs(at::TensorList inputs);
  Tensors outputs(const std::convertible_to<at::Tensor> auto&... inputs) { return outputs(at::TensorList{inputs...}); }

  /// The first of them.
  at::Tensor forward(const auto&... inputs) { return outputs(inputs...).front(); }

  /// As in Python, and unlike Module's, this lists a tied parameter once.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  Tensors parameters(bool recurse = true) const;

 private:
  std::shared_ptr<exported::CompiledModel> compiled_;
  Tensors state_;  // Each parameter, buffer and constant once, in the order that the graphs take them.
  std::vector<std::shared_ptr<torch::nn::Module>> submodules_;
};

}  // namespace detail

/// `Exported net("net.lockstep", device)` is a module holder whose forward and backward are compiled code from the
/// file. `net(tensors...)` returns the first output, and `net->outputs(tensors...)` all. It starts in train mode.
class Exported : public torch::nn::ModuleHolder<detail::ExportedModule> {
 public:
  using ModuleHolder::ModuleHolder;

  // ModuleHolder's cannot see a forward that is a template.
  at::Tensor operator()(const auto&... inputs) { return get()->forward(inputs...); }
};

}}  // namespace lockstep::LOCKSTEP_ABI
