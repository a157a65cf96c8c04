// Random numbers for a pass over the data.
#pragma once

#include <ATen/ATen.h>

#include <optional>

#include "lockstep/support/generators.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/hash.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// While data is read, Torch's default generators are in a state of the data's own. So the batches of a pass depend on
/// its seed alone, and not on the dropout between them or on how far they are read ahead, and a resume can read them
/// again. With a seed of 0, the data draws from the defaults as they are.
class DataGenerators : Immovable {
 public:
  DataGenerators(std::int64_t seed, at::Device device) : seed_(seed), device_(device) {}
  ~DataGenerators() { leave(); }

  /// It follows from the CPU's default generator, which is left as it was, and from `steps`. It is never 0.
  static std::int64_t draw_seed(std::int64_t steps) {
    const at::Tensor before = generator_state(at::kCPU);
    const auto drawn = at::empty({}, at::kLong).random_().item<std::int64_t>();
    set_generator_state(at::kCPU, before);
    return static_cast<std::int64_t>(Hash().word(drawn).word(steps).value() | 1U);
  }

  /// The seed of one batch of an epoch. It is never 0.
  static std::int64_t batch_seed(std::int64_t seed, std::int64_t epoch, std::int64_t batch) {
    return static_cast<std::int64_t>(Hash().word(seed).word(epoch).word(batch).value() | std::uint64_t{1} << 62U);
  }

  void enter() {
    if (seed_ == 0) return;
    outside_ = Generators::read(device_);
    if (own_) return own_->write(device_);
    for (const at::Device device : {at::Device(at::kCPU), device_}) {
      at::Generator generator = default_generator(device);
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(seed_);
    }
  }

  void leave() {
    if (!outside_) return;
    own_ = Generators::read(device_);
    std::exchange(outside_, std::nullopt)->write(device_);
  }

 private:
  std::int64_t seed_;
  at::Device device_;
  std::optional<Generators> own_;
  std::optional<Generators> outside_;  // While the data's are in their place.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
