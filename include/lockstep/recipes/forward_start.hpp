// The state from which a forward started, so that it can be run again from there.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/compat/operator_watch.hpp"
#include "lockstep/step/generators.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The default generators, and the old values of the buffers that the forward changes in place. A function may use any
/// module, so they are found by listening to its operators.
class ForwardStart final : public OperatorWatch::Listener {
 public:
  ForwardStart() { add_device(at::kCPU); }

  void before_write(const at::Tensor& tensor) override {
    for (const at::Tensor& known : buffers_) {
      if (known.is_same(tensor)) return;
    }
    const PlainMath plain;
    buffers_.push_back(tensor);
    values_.push_back(tensor.clone());
  }

  void before_use(at::Device device) override {
    if (std::count(devices_.begin(), devices_.end(), device) == 0) add_device(device);
  }

  std::size_t buffers_written() const { return buffers_.size(); }

  /// The same generators and buffers, as they are now.
  ForwardStart present() const {
    ForwardStart now;
    for (const at::Device device : devices_) now.before_use(device);
    for (const at::Tensor& buffer : buffers_) now.before_write(buffer);
    return now;
  }

  /// Last to first, since two of them may be one thing under two names. Autograd does not count it as a change.
  void restore() const {
    const PlainMath plain;
    for (std::size_t i = devices_.size(); i-- > 0;) set_generator_state(devices_[i], generators_[i]);
    for (std::size_t i = buffers_.size(); i-- > 0;) {
      if (buffers_[i].sizes() == values_[i].sizes()) overwrite(buffers_[i].variable_data(), values_[i]);
    }
  }

 private:
  void add_device(at::Device device) {
    devices_.push_back(device);
    generators_.push_back(generator_state(device));
  }

  std::vector<at::Device> devices_;
  Tensors generators_;  // By device.
  Tensors buffers_;
  Tensors values_;  // By buffer.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
