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
  [[gnu::cold]] StateComparison(ManagedOptimizer& optimizer, Communicator& sharing, Communicator& replicas, Label label)
      : optimizer_(optimizer), group_(&sharing), label_(std::move(label)) {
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
      if (first) bytes = archive_bytes(optimizer_.rule() ? contents_.leaves : optimizer_.opaque().save());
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

  static std::string prefix_of(const HeldParameter& each) { return OpaqueContents::mark(each.index) + "/"; }

  [[gnu::cold]] void read() {
    contents_ = optimizer_.rule() ? OpaqueContents{.leaves = {}, .from_save = true} : optimizer_.opaque().contents();
    if (!optimizer_.rule()) return;
    add_with_prefix(contents_.leaves, "shared/", optimizer_.rule()->shared_state());
    for (const HeldParameter& each : optimizer_.held)
      add_with_prefix(contents_.leaves, prefix_of(each), optimizer_.rule()->state_of(each.tensor));
  }

  [[gnu::cold]] void install(const Values& values) {
    if (!optimizer_.rule()) return optimizer_.opaque().replace_state(values);
    optimizer_.rule()->set_shared_state(under_prefix(values, "shared/"));
    for (const HeldParameter& each : optimizer_.held) {
      Values state = under_prefix(values, prefix_of(each));
      for (auto& [field, value] : state) {
        if (value.isTensor()) value = value.toTensor().to(each.tensor.device());
      }
      optimizer_.rule()->set_state(each.tensor, state);
    }
  }

  /// State that a sharded trainer has left differs by design. Flat pieces show by their shape, and are judged when they
  /// are aligned. Whole parameters show by being on one rank each.
  [[gnu::cold]] bool is_sharded_already() const {
    const NamedTensors& parameters = optimizer_.weights().parameters();
    const ShardMap& shards = optimizer_.weights().shards();
    bool in_pieces = false;
    bool of_others = false;
    std::vector<double> holders(parameters.size());
    contents_.visit([&](std::size_t i, const c10::IValue& value) {
      holders[i] = 1;
      of_others = of_others || !shards.owns(i);
      in_pieces = in_pieces || (value.isTensor() && value.toTensor().sizes() != parameters[i].tensor.sizes());
    });
    if (optimizer_.is_elementwise()) return group_->any(in_pieces, label_);
    if (shards.sharded() && !group_->any(of_others, label_)) return true;

    holders.push_back(std::count(holders.begin(), holders.end(), 1) > 0 ? 1 : 0);
    group_->all_reduce(holders, label_);
    const double ranks_with_state = holders.back();
    holders.pop_back();
    if (ranks_with_state > 1 && *std::max_element(holders.begin(), holders.end()) == 1) {
      refuse("looks sharded; to change how it is sharded, go through trainer.save() and load()");
    }
    return false;
  }

  ManagedOptimizer& optimizer_;
  Communicator* group_;  // The ranks whose state must be equal.
  Label label_;
  OpaqueContents contents_;
};

/// A collective over the sharing ranks, which all take the optimizer state of the first.
[[gnu::cold]] inline void equalise_state(OptimizerSet& optimizers, Topology& topology, const Label& label) {
  for (ManagedOptimizer& optimizer : optimizers.all()) {
    if (topology.sharing().size() == 1) break;
    StateComparison comparison(optimizer, topology.sharing(), topology.replicas(), label);
    if (comparison.differs()) comparison.adopt_first();
  }
  topology.note_equal_state(topology.sharing().size());
}

/// A collective over the ranks that hold the same shard.
[[gnu::cold]] inline void refuse_unequal_state(OptimizerSet& optimizers, const Topology& topology, const Label& label) {
  for (ManagedOptimizer& optimizer : optimizers.all()) {
    if (!StateComparison(optimizer, topology.replicas(), topology.replicas(), label).differs()) continue;
    fail({"the state of the optimizer ", optimizer.name(),
          " was loaded or erased between steps, and now differs between ranks; do that alike on all ranks"});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
