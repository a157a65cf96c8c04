// The owner of what keeps the ranks' copies of the models equal, or knows how they have parted.
#pragma once

#include <memory>
#include <vector>

#include "lockstep/gradients/gradients.hpp"
#include "lockstep/replicas/buffer_sync.hpp"
#include "lockstep/replicas/spot_checks.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What has happened in the local steps since all ranks were last equal.
struct Divergence {
  explicit Divergence(std::size_t parameters = 0) : updated(parameters) {}

  [[gnu::cold]] Divergence(const Values& saved, const Registry& registry)
      : apart(saved.at("round/open").toBool()),
        has_run(saved.at("round/ran").toBool()),
        updated(registry.unpack_flags(saved.at("round/updated"))) {}

  [[gnu::cold]] void save(Values& values, const Registry& registry) const {
    values["round/open"] = apart;
    values["round/ran"] = has_run;
    values["round/updated"] = registry.pack_flags(updated);
  }

  void note_local_step(bool ran_a_batch) {
    apart = true;
    has_run = has_run || ran_a_batch;
  }

  void note_update(const Gradients& applied) {
    for (std::size_t i = 0; i < updated.size(); ++i) updated[i] = updated[i] || applied.has(i);
  }

  bool apart = false;         // The same on all ranks.
  bool has_run = false;       // A batch, on this rank itself. Buffers that it got at a meeting go stale while it idles.
  std::vector<bool> updated;  // By parameter: on this rank, or on one that it has met.
  bool met_all = false;       // The latest meeting was of all ranks.
};

class Replicas : Immovable {
 public:
  Replicas(Job& job, Registry& registry, bool has_local_policy) : buffers(registry), job_(job), registry_(registry) {
    record_->has_local_policy = has_local_policy;
    record_->ranks_are_apart = [this] { return apart(); };
    job.add_trainer(record_);
  }

  Divergence divergence;
  BufferSync buffers;
  SpotChecks spot_checks;

  bool apart() const { return divergence.apart; }
  void note_rejoined() { divergence = Divergence(registry_.parameters().size()); }
  CopiedBuffers& copied_buffers() { return record_->copied_buffers; }

  // The rest are collectives.

  /// At construction. The parameters travel in messages of about `message_bytes`.
  [[gnu::cold]] void copy_from_rank_0(const Label& label, std::int64_t message_bytes) {
    broadcast_tensors(job_.world(), registry_.parameters(), 0, label, message_bytes);
    broadcast_tensors(job_.world(), registry_.buffers().trained, 0, label);
    // A Frozen model may be that of another trainer, whose round this must not disturb.
    if (std::ranges::none_of(job_.trainers(), [](const auto& trainer) { return trainer->ranks_are_apart(); })) {
      broadcast_tensors(job_.world(), dense_only(registry_.frozen()), 0, label);
      broadcast_tensors(job_.world(), registry_.buffers().frozen, 0, label);
    }
    note_rejoined();
    buffers.reset();
  }

  void copy_buffers_from_rank_0(const Label& label) {
    const NamedTensors& trained = registry_.buffers().trained;
    broadcast_shapes(job_.world(), trained, 0, label);
    broadcast_tensors(job_.world(), trained, 0, label);
  }

  /// In a sweep, the sharing ranks make their buffers equal, and now and then compare their weights.
  void join(Trailer& trailer, const Communicator& group, bool has_run) {
    spot_checks.join(trailer, SpotChecks::Occasion::sweep);
    buffers.join(trailer, group, has_run);
  }

  /// After that trailer has been delivered.
  void finish(Communicator& group, const Label& label) {
    buffers.finish(group, label);
    note_copies(group);
    spot_checks.judge(group, SpotChecks::Occasion::sweep);
  }

  /// Before an averaging, the members pool what they have updated, and take the buffers of the lowest one that has run
  /// a batch.
  void meet(Communicator& group, const Label& label) {
    const NamedTensors& replicated = registry_.buffers().replicated;
    LowestActiveRank root;
    EqualityCheck shapes;
    shapes.offer(hash_of_shapes(replicated));
    Trailer message;
    message.flags(divergence.updated);
    root.join(message, group, divergence.has_run);
    shapes.join(message);
    spot_checks.join(message, SpotChecks::Occasion::meeting);
    message.exchange(group, label);

    if (shapes.found_different()) broadcast_shapes(group, replicated, root.get(), label);
    broadcast_tensors(group, replicated, root.get(), label);
    spot_checks.judge(group, SpotChecks::Occasion::meeting);
    note_copies(group);
    divergence.met_all = group.size() == job_.size();
  }

  /// Throws on every rank, naming the first weight that differs.
  [[gnu::cold]] void require_equal_weights(std::int64_t step) {
    require_equal_replicas(job_.world(), weight_checksums(registry_, job_), step);
  }

  /// The same for the parameters and the buffers.
  [[gnu::cold]] void verify(std::int64_t step) {
    Strings facts;
    add_checksums(facts, "parameter ", registry_.parameters());
    add_checksums(facts, "frozen parameter ", registry_.frozen());
    add_checksums(facts, "buffer ", registry_.buffers().replicated);
    require_equal_replicas(job_.world(), facts, step, /*causes=*/"");
  }

  void verify_if_asked(std::int64_t step) {
    if (job_.preferences().verify && !apart()) verify(step);
  }

 private:
  void note_copies(const Communicator& group) {
    if (group.size() > 1) copied_buffers().note(registry_.buffers().replicated);
  }

  Job& job_;
  Registry& registry_;
  std::shared_ptr<TrainerRecord> record_ = new_shared<TrainerRecord>();
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
