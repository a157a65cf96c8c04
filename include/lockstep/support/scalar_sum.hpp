// A sum of numbers, some of which may be on a GPU.
#pragma once

#include <ATen/ATen.h>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What lives on a GPU is added up there, so that the host need not wait for it.
class ScalarSum {
 public:
  void add(double number) { host_ += number; }

  /// A tensor of one element.
  void add(const at::Tensor& scalar) {
    if (scalar.is_cpu()) {
      host_ += scalar.item<double>();
    } else {
      add_on_device(scalar.detach().reshape({}).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true));
    }
  }

  void add(const ScalarSum& other) {
    host_ += other.host_;
    if (!other.on_host()) add_on_device(other.device_);
  }

  bool on_host() const { return !device_.defined(); }
  double read() const { return on_host() ? host_ : host_ + device_.item<double>(); }

  at::Tensor tensor(at::Device device) const {
    return on_host() ? at::full({}, host_, at::dtype(at::kDouble).device(device)) : device_.to(device) + host_;
  }

 private:
  void add_on_device(const at::Tensor& value) { device_ = on_host() ? value : device_ + value.to(device_.device()); }

  double host_ = 0;
  at::Tensor device_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
