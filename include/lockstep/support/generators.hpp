// The state of Torch's random generators.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <mutex>

#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline at::Generator default_generator(at::Device device) { return at::globalContext().defaultGenerator(device); }

inline at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

inline void set_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

inline at::Tensor generator_state(at::Device device) { return state_of(default_generator(device)); }
inline void set_generator_state(at::Device device, const at::Tensor& state) {
  set_state(default_generator(device), state);
}

/// The CPU's, and that of the models' GPU if they are on one.
struct Generators {
  at::Tensor cpu;
  at::Tensor gpu;

  static Generators read(at::Device device) {
    return {generator_state(at::kCPU), device.is_cpu() ? at::Tensor() : generator_state(device)};
  }

  Values save() const {
    Values values{{"cpu", cpu}};
    if (gpu.defined()) values["gpu"] = gpu;
    return values;
  }

  static Generators load(const Values& values) {
    return {values.at("cpu").toTensor(), values.contains("gpu") ? values.at("gpu").toTensor() : at::Tensor()};
  }

  void write(at::Device device) const {
    if (cpu.defined()) set_generator_state(at::kCPU, cpu);
    if (gpu.defined() && !device.is_cpu()) set_generator_state(device, gpu);
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
