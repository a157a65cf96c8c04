// Looks for two silent mistakes at a trainer's steps 1, 2, 4, 8, ..., at no collective of its own.
#pragma once

#include "lockstep/step/generators.hpp"
#include "lockstep/step/replicas.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class SpotChecks {
 public:
  void begin_step() {
    ++steps_;
    due_ = (steps_ & (steps_ - 1)) == 0;
  }

  /// Runs a step's first forward. Ranks that draw from equal generators there drop the same units.
  void watch_forward(at::Device device, c10::function_ref<void()> forward) {
    if (!due_ || warned_) return forward();
    const std::uint64_t before = generator_checksum(device);
    forward();
    if (generator_checksum(device) != before) generators_.offer(before);
  }

  /// A Codec, an update rule or an optimizer's `step()` may depend on what no rank can see, so the result is compared.
  void watch_weights(const NamedTensors& parameters) {
    if (!due_) return;
    Hash hash;
    for (const NamedTensor& each : parameters) {
      if (each.tensor.requires_grad()) hash.word(checksum(each.tensor));
    }
    weights_.offer(hash.value());
  }

  /// Other ranks share the gradient from now on.
  void forget_weights() { weights_.withdraw(); }

  void describe_generators(Trailer& trailer) { generators_.describe(trailer); }
  void describe_weights(Trailer& trailer) { weights_.describe(trailer); }

  /// After the trailer has been read.
  void judge_generators(int world_rank) {
    warned_ = warned_ || generators_.found_equal();
    if (generators_.found_equal() && world_rank == 0) {
      warn(
          {"the ranks' random generators are in the same state, so they all draw the same dropout and noise; call "
           "ls::seed(world, n) in place of torch::manual_seed(n)"});
    }
    generators_.withdraw();
  }

  void judge_weights(Communicator& group, Registry& registry, std::int64_t step) {
    const bool different = weights_.found_different();
    weights_.withdraw();
    if (!different) return;
    verify_replicas(group, registry, step, ", so the options, state or random numbers of an optimizer or a codec do");
  }

 private:
  static std::uint64_t generator_checksum(at::Device device) { return checksum(generator_state(device)); }

  std::uint64_t steps_ = 0;
  bool due_ = false;
  bool warned_ = false;
  EqualityCheck generators_;
  EqualityCheck weights_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
