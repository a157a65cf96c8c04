// Ranks that share a gradient must have equal optimizer state, or their weights part in silence.
#pragma once

#include <string>
#include <vector>

#include "lockstep/comm/agree.hpp"
#include "lockstep/optim/optimizer_set.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One optimizer's state on the ranks that are about to share its gradients. Its methods are collectives.
class StateComparison {
 public:
  /// `replicas` are the sharing ranks that hold this rank's shard.
  [[gnu::cold]] StateComparison(ManagedOptimizer& optimizer, const Registry& registry, const ShardMap& shards,
                                Communicator& sharing, Communicator& replicas, Label label)
      : optimizer_(optimizer), registry_(registry), shards_(shards), group_(&sharing), label_(std::move(label)) {
    read();
    if (differs() && is_sharded_already()) group_ = &replicas;
  }

  [[gnu::cold]] bool differs() const {
    const auto digests = gather_numbers(*group_, static_cast<std::int64_t>(digest_of(contents_.leaves)), label_);
    return std::count(digests.begin(), digests.end(), digests[0]) != group_->size();
  }

  /// Gives every rank the state of the first.
  [[gnu::cold]] void adopt_first() {
    const bool first = group_->rank() == 0;
    std::string bytes;
    run_on_all_ranks(*group_, label_, [&] {
      if (!contents_.from_save) refuse("it cannot be copied; override its save() and load()");
      if (first) bytes = archive_bytes(optimizer_.rule() ? rule_values() : optimizer_.opaque(registry_).save());
    });
    bytes = std::move(gather_text(*group_, bytes, label_)[0]);
    run_on_all_ranks(*group_, label_, [&] {
      if (!first) install(archive_values(bytes));
    });
    read();
    if (differs()) refuse("its load() does not make it equal; use a new optimizer");
  }

 private:
  [[noreturn]] void refuse(const char* reason) const {
    fail({"the state of the optimizer ", optimizer_.name(), " differs between ranks, and ", reason});
  }

  /// Keys are those that an archive accepts.
  [[gnu::cold]] Values rule_values() const {
    Values values;
    for (const HeldParameter& each : optimizer_.held) {
      add_with_prefix(values, text({each.index, "/"}), optimizer_.rule()->state_of(parameter(each)));
    }
    return values;
  }

  [[gnu::cold]] void read() {
    if (!optimizer_.rule()) {
      contents_ = optimizer_.opaque(registry_).contents();
      return;
    }
    contents_ = {.leaves = {}, .from_save = true};
    for (const HeldParameter& each : optimizer_.held) {
      const Values state = optimizer_.rule()->state_of(parameter(each));
      add_with_prefix(contents_.leaves, OpaqueContents::mark(each.index) + "/", state);
    }
  }

  [[gnu::cold]] void install(const Values& values) {
    for (const HeldParameter& each : optimizer_.held) {
      optimizer_.forget(parameter(each));
      if (!optimizer_.rule()) continue;
      Values state = under_prefix(values, text({each.index, "/"}));
      for (auto& [field, value] : state) {
        if (value.isTensor()) value = value.toTensor().to(parameter(each).device());
      }
      optimizer_.rule()->set_state(parameter(each), state);
    }
    if (!optimizer_.rule()) optimizer_.opaque(registry_).load(values);
  }

  /// State that a sharded trainer has left differs by design. Flat pieces show by their shape, and are judged when they
  /// are aligned. Whole parameters show by being on one rank each.
  [[gnu::cold]] bool is_sharded_already() const {
    bool in_pieces = false;
    bool of_others = false;
    std::vector<double> holders(registry_.parameters().size());
    contents_.visit([&](std::size_t i, const c10::IValue& value) {
      holders[i] = 1;
      of_others = of_others || !shards_.owns(i);
      in_pieces =
          in_pieces || (value.isTensor() && value.toTensor().sizes() != registry_.parameters()[i].tensor.sizes());
    });
    if (optimizer_.is_elementwise()) return group_->any(in_pieces, label_);
    if (shards_.sharded() && !group_->any(of_others, label_)) return true;

    holders.push_back(std::count(holders.begin(), holders.end(), 1) > 0 ? 1 : 0);
    group_->all_reduce(holders, label_);
    const double ranks_with_state = holders.back();
    holders.pop_back();
    if (ranks_with_state > 1 && *std::max_element(holders.begin(), holders.end()) == 1) {
      refuse("looks sharded; to change how it is sharded, go through trainer.save() and load()");
    }
    return false;
  }

  const at::Tensor& parameter(const HeldParameter& each) const { return registry_.parameters()[each.index].tensor; }

  ManagedOptimizer& optimizer_;
  const Registry& registry_;
  const ShardMap& shards_;
  Communicator* group_;  // The ranks whose state must be equal.
  Label label_;
  OpaqueContents contents_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
