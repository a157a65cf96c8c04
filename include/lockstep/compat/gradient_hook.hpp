// Hearing from autograd when a parameter's gradient is ready.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <utility>

#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Calls a listener after each accumulation into a leaf's `.grad`, for as long as it lives.
class GradientHook {
 public:
  struct Listener {
    virtual ~Listener() = default;
    virtual void on_gradient(std::size_t index) = 0;
  };

  GradientHook() = default;

  [[gnu::cold]] GradientHook(const at::Tensor& leaf, Listener& listener, std::size_t index)
      : node_(torch::autograd::impl::grad_accumulator(leaf)) {
    if (!node_) fail({"a parameter is computed from other tensors; register a leaf tensor instead"});
    key_ = node_->add_post_hook(std::unique_ptr<torch::autograd::FunctionPostHook>(new Call(listener, index)));
  }

  GradientHook(GradientHook&& other) noexcept : node_(std::move(other.node_)), key_(other.key_) {}
  GradientHook& operator=(GradientHook&& other) noexcept {
    std::swap(node_, other.node_);
    std::swap(key_, other.key_);
    return *this;
  }
  ~GradientHook() {
    if (node_) node_->del_post_hook(key_);
  }

  /// False once the leaf has been to another type or device, which gives it a new accumulator.
  bool listens_to(const at::Tensor& leaf) const {
    return node_ && torch::autograd::impl::try_get_grad_accumulator(leaf) == node_;
  }

 private:
  struct Call final : torch::autograd::FunctionPostHook {
    Call(Listener& listener, std::size_t index) : listener(listener), index(index) {}
    torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                              const torch::autograd::variable_list&) override {
      listener.on_gradient(index);
      return outputs;
    }
    Listener& listener;
    std::size_t index;
  };

  // The pointer's type differs between LibTorch versions.
  decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>())) node_;
  std::uintptr_t key_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
