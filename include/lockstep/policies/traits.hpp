// How a type takes part in a trainer.
#pragma once

#include "lockstep/engine/ops.hpp"
#include "lockstep/plan/spec.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Fills no slot, and may be repeated: the other arm of a `std::conditional_t`.
struct None {};

namespace detail {

/// A policy specialises this with `slot` and `contribute(Spec&)`, and whichever of these it needs:
///
///     static constexpr bool needs_settings      it has a field with no default
///     configure(const P&, Settings&)            checks its fields, and tells the engine
///     run(Do<op>, P&, Engine&, Communicator&)          the executor of one of its ops
///     unwind(P&, Engine&)                       the step has thrown
///     title(), save(P&, Engine&), load(P&, Engine&, const Values&)
template <class P>
struct Traits {
  static constexpr Slot slot = Slot::none;
  static constexpr void contribute(Spec& spec) {
    spec.refuse(BareModule<P> ? Fault::module_not_holder : Fault::unknown_type);
  }
};

template <>
struct Traits<None> {
  static constexpr Slot slot = Slot::none;
  static constexpr void contribute(Spec&) {}
};

constexpr Precision precision_of(at::ScalarType type) {
  if (type == at::kBFloat16) return Precision::bfloat16;
  return type == at::kHalf ? Precision::float16 : Precision::unsupported;
}

/// A policy's copy of a parameter follows it to another device or type, and never has fewer than 32 bits.
inline const at::Tensor& follow(at::Tensor& state, const at::Tensor& parameter) {
  state = state.to(parameter.device(), widened(parameter.scalar_type()));
  return state;
}

inline at::Tensor wide_copy(const at::Tensor& parameter) {
  return parameter.detach().to(widened(parameter.scalar_type()), /*non_blocking=*/false, /*copy=*/true);
}

/// The tensor that `values` holds for a parameter, if any.
[[gnu::cold]] inline at::Tensor saved_for(const Values& values, const char* prefix, const NamedTensor& parameter) {
  const auto found = values.find(prefix + parameter.name);
  if (found == values.end()) return {};
  if (!found->second.isTensor() || found->second.toTensor().sizes() != parameter.tensor.sizes()) {
    fail({"the saved ", found->first, " does not fit the parameter"});
  }
  return found->second.toTensor();
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
