// Gradients in half the bytes.
#pragma once

#include <cmath>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Gradients travel as `torch::kBFloat16` or `torch::kFloat16`. Counts and flags keep their precision. So do weights,
/// unless `rounds` is set: then a local policy sends their change since the last averaging, in 16 bits too.
template <at::ScalarType Type>
struct Compress {
  bool rounds = false;

  static constexpr Declaration declaration{.name = Type == at::kHalf ? "Compress<kFloat16>" : "Compress<kBFloat16>",
                                           .slot = Slot::wire,
                                           .valid = Type == at::kHalf || Type == at::kBFloat16,
                                           .traits = Type == at::kHalf ? Trait::needs_count : Trait::none,
                                           .hooks = {.configure = true}};
  static void refuse() {
    static_assert(declaration.valid,
                  "lockstep: Autocast and Compress take a 16-bit type. Write torch::kBFloat16 or torch::kFloat16.");
  }

  void fields(Fields& field) { field("rounds", rounds); }
  void configure(StepSettings& settings) const { settings.compress_rounds = rounds; }

  at::Tensor encode(const at::Tensor& values, double count) const {
    if (scale(count) != 1) values.mul_(scale(count));
    return values.to(Type);
  }

  void decode(const at::Tensor& code, const at::Tensor& values, double count) const {
    values.copy_(code);
    if (scale(count) != 1) values.mul_(1 / scale(count));
  }

 private:
  /// fp16 has too little range for a sum that is not yet divided by its count. A power of two changes no digit.
  static double scale(double count) { return count > 0 ? std::exp2(std::floor(-std::log2(count))) : 1; }
};

}}  // namespace lockstep::LOCKSTEP_ABI
