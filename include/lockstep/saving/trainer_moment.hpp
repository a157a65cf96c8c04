// A trainer as it was between two steps: all that the next may change before its update.
#pragma once

#include <vector>

#include "lockstep/checkpoint/moment.hpp"
#include "lockstep/compose/policy_state.hpp"
#include "lockstep/step/parts.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class TrainerMoment final : public Moment {
 public:
  TrainerMoment(Checkpointable& trainer, TrainerParts& parts) : Moment(trainer), parts_(parts) {}

  const char* obstacle() const override {
    const int ranks = parts_.job.size();
    if (parts_.weights.keeps_pieces()) return "the weights are sharded";
    if (ranks > 1 && parts_.weights.shards().ranks() == ranks) return "each rank has its own shard of the optimizer";
    const bool steps_apart = parts_.replicas.apart() || parts_.policies.is_local(parts_.clock.steps() + 1);
    if (steps_apart || parts_.topology.ranks_with_equal_state() < ranks) return "the ranks take local steps";
    return parts_.policies.codec() ? "each rank has its own state of the codec" : nullptr;
  }

  [[gnu::cold]] void add_own_values(Values& values, std::size_t position) const override {
    add_with_prefix(values, section_prefix(position, rank_section) + "random/",
                    Generators::read(parts_.weights.device()).save());
    for (const auto& [name, tensor] : parts_.registry.buffers().local)
      values[section_prefix(position, local_buffers_section) + name] = tensor;
  }

  [[gnu::cold]] void take() override {
    const PlainMath plain;
    Registry& registry = parts_.registry;
    begin(registry.buffers().replicated);
    for (const NamedTensor& each : registry.parameters()) watch(each.tensor);
    for (const NamedTensor& each : registry.frozen()) watch(each.tensor);
    steps_ = parts_.clock.steps();
    metrics_ = parts_.metrics;
    buffer_history_ = parts_.replicas.buffers.history();
    settings_ = parts_.starting_values.list();
    for (const double setting : settings_) digest_.real(setting);
    policies_ = {};
    for (const PolicyHandle& policy : parts_.policies.all()) {
      if (policy.save) keep(policy);
    }
  }

  [[gnu::cold]] bool can_restore() const override {
    return Moment::can_restore() && parts_.clock.steps() == steps_ &&
           parts_.starting_values.list().size() == settings_.size();
  }

  [[gnu::cold]] void restore() override {
    const PlainMath plain;
    buffers_.restore(parts_.registry.buffers().replicated);
    parts_.metrics = metrics_;
    parts_.replicas.buffers.go_back_to(buffer_history_);
    parts_.starting_values.go_back_to(settings_);
    policies_.restore(Step(parts_));
    if (parts_.confirm_replays) parts_.confirm_replays();
  }

  [[gnu::cold]] std::uint64_t writes() const override {
    Hash hash;
    for (const ManagedOptimizer& optimizer : parts_.optimizers.all()) {
      hash.word(optimizer.optimizer().state().size());
      for (std::size_t i = 0; optimizer.rule() && i < optimizer.held.size(); ++i) {
        for (const auto& [field, value] : optimizer.rule()->state_of(optimizer.held[i].tensor)) {
          if (!value.isTensor()) continue;
          const at::Tensor& state = value.toTensor();
          hash.word(reinterpret_cast<std::uintptr_t>(state.const_data_ptr())).word(write_count(state));
        }
      }
    }
    return hash.word(Moment::writes()).value();
  }

 private:
  /// A tensor of one element is copied, like a number.
  [[gnu::cold]] void keep(const PolicyHandle& policy) {
    Values state = policy.save(policy.policy, Step(parts_));
    for (auto& [name, value] : state) {
      if (!value.isTensor()) {
        digest_.word(c10::IValue::hash(value));
      } else if (value.toTensor().numel() > 1) {
        watch(value.toTensor());
      } else {
        compare((value = value.toTensor().clone()).toTensor());
      }
    }
    policies_.add(policy, std::move(state));
  }

  TrainerParts& parts_;
  std::int64_t steps_ = 0;
  MetricExchange metrics_;
  BufferSync::History buffer_history_;
  std::vector<double> settings_;
  PolicySnapshot policies_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
