// Loading a checkpoint. Every rank reads and checks all that it needs before any changes anything.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/checkpoint/members.hpp"
#include "lockstep/checkpoint/ownership.hpp"
#include "lockstep/checkpoint/reader.hpp"
#include "lockstep/comm/agree.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One member of a checkpoint, as this rank takes it up.
class SavedMember final : public SavedState {
 public:
  SavedMember(const CheckpointReader& reader, std::size_t position, const Communicator& world, Checkpointable& into)
      : reader_(reader), position_(position), member_(reader.manifest().members[position]), rank_(world.rank()) {
    const auto fits = [&](std::int64_t step) {
      return step > 0 && summary().group_size % into.sharing_size(step) == 0;
    };
    // Groups that the policy itself widens at the next step are joined there, as in an unbroken run.
    regrouped_ = ranks() != world.size() || !(fits(summary().steps + 1) || fits(summary().steps));
  }

  const CheckpointSummary& summary() const override { return member_.summary; }
  int ranks() const override { return static_cast<int>(member_.owners.size()); }
  int replica() const override { return regrouped_ ? 0 : rank_; }
  bool regrouped() const override { return regrouped_; }

  void read_optimizer(std::int64_t shard, Reader reader) override {
    const std::int64_t size = summary().shard_size;
    reader_.read(replica() / size * size + (rank_ + shard) % size, position_, optimizer_section, reader);
  }
  void read_policies(std::int64_t shard_size, Reader reader) override {
    const bool keeps_place = regrouped_ && shard_size == summary().shard_size;
    reader_.read(keeps_place ? rank_ % shard_size : replica(), position_, policies_section, reader);
  }
  Values read_rank(int rank, const std::string& prefix) override {
    return reader_.read_all(rank, position_, rank_section, prefix);
  }

  /// A buffer may have become local since it was saved, or have ceased to be, and is then rank 0's.
  [[gnu::cold]] void read_model(ModelTensors model, PendingTensors& into) const {
    reader_.read(0, position_, rank_section, [&](SavedValues& saved) {
      if (!saved.has("round/edited")) return;
      for (const std::string& name : unpack_strings(saved.read("round/edited").toStringRef()))
        model.edited.push_back(name);
    });
    Values local = reader_.read_all(0, position_, local_buffers_section);
    if (rank_ >= ranks()) {
      for (const NamedTensor& buffer : model.local_buffers) local.erase(buffer.name);
    } else if (!model.local_buffers.empty()) {
      reader_.read(rank_, position_, local_buffers_section, [&](SavedValues& saved) {
        for (const NamedTensor& buffer : model.local_buffers) {
          if (saved.has(buffer.name)) local[buffer.name] = saved.read(buffer.name);
        }
      });
    }
    reader_.read(replica(), position_, model_section, [&](SavedValues& saved) {
      local.merge(read_held_part(saved, model));
      into.add(model, std::move(local));
    });
  }

  /// Ranks that are regrouped all continue from rank 0.
  [[gnu::cold]] void check_replicas_equal() const {
    for (const Manifest::Owners& owners : member_.owners) {
      if (owners[model_section] == 0) continue;
      fail({"its ", ranks(), " replicas", member_.name.empty() ? "" : " of ", member_.name,
            " differ, so it loads only on that many ranks, grouped as they were; ",
            "call synchronize() before save() to lift that"});
    }
    if (!member_.has_one_replica() && rank_ == 0)
      warn(
          {"the saved ranks had equal weights but their own optimizer or policy state; all continue with the first "
           "replica's"});
  }

 private:
  const CheckpointReader& reader_;
  std::size_t position_;
  const Manifest::Member& member_;
  int rank_;
  bool regrouped_ = false;
};

/// One attempt to load. Its methods are collectives.
class Load {
 public:
  Load(Communicator& world, const CheckpointMembers& members) : world_(world), members_(members) {}

  /// Nothing if there is no checkpoint.
  [[gnu::cold]] std::optional<Values> run(const std::string& path) {
    bool found = false;
    run_on_all_ranks(world_, label_, [&] {
      for (const CheckpointMember& member : members_) member.state->refresh();
      found = reader_.open(path);
      if (!found && world_.rank() == 0) reader_.folder().refuse_orphans();
    });
    agree(world_, {found ? "checkpoint " + reader_.manifest().generation : "no checkpoint"}, label_,
          text({"the ranks see different things in ", path}).c_str());
    if (!found) return std::nullopt;

    run_on_all_ranks(world_, label_, [&] {
      for (std::size_t part = world_.rank(); part < reader_.manifest().parts.size(); part += world_.size())
        reader_.verify(part);
    });
    on_all_ranks([&] { read(); });
    try {
      on_all_ranks([&] {
        for (const auto& pending : pending_) pending->install_what_may_refuse();
      });
    } catch (const Error&) {
      for (std::size_t i = pending_.size(); i-- > 0;) pending_[i]->undo();
      throw;
    }
    tensors_.install();
    for (const auto& pending : pending_) pending->install();
    Ownership::of_process().claim(reader_.manifest().writer, identity_of(members_));
    return std::move(extra_);
  }

  const Manifest& manifest() const { return reader_.manifest(); }
  const Tensors& left_out() const { return tensors_.left_out(); }

  /// After `run` threw: whether another job's save may be the cause.
  bool overtaken() { return world_.any(reader_.replaced(), label_); }

 private:
  void on_all_ranks(c10::function_ref<void()> work) {
    run_on_all_ranks(world_, label_, [&] { while_loading(reader_.manifest_path(), work); });
  }

  [[gnu::cold]] void read() {
    const Manifest& manifest = reader_.manifest();
    for (const Manifest::Member& saved : manifest.members) {
      bool wanted = false;
      for (const CheckpointMember& member : members_) wanted = wanted || member.name == saved.name;
      if (!wanted) fail({"it also holds '", saved.name, "'; give that to checkpoint_with() before you load"});
    }
    saved_.reserve(members_.size());  // The pending loads point into it.
    for (const auto& [name, state] : members_) {
      std::size_t position = 0;
      while (position < manifest.members.size() && manifest.members[position].name != name) ++position;
      if (position == manifest.members.size()) fail({"it was saved without '", name, "'"});
      SavedMember& saved = saved_.emplace_back(reader_, position, world_, *state);
      try {
        if (saved.regrouped()) saved.check_replicas_equal();
        state->with_access([&, state = state] { saved.read_model(state->tensors(), tensors_); });
        if (auto pending = state->read(saved)) pending_.push_back(std::move(pending));
      } catch (const Error&) {
        if (name.empty()) throw;
        fail({current_cause(), " (in '", name, "')"});
      }
    }
    read_extra(static_cast<int>(manifest.parts.size()));
  }

  Values extra_of(int rank) const { return reader_.read_all(rank, 0, extra_section); }

  /// On another number of ranks, a value that differed between them is nobody's, so each goes by its rank's number.
  [[gnu::cold]] void read_extra(int saved_ranks) {
    extra_ = extra_of(saved_ranks == world_.size() ? world_.rank() : 0);
    // In its own checkpoints, `fit` works out what rank 0's position means for the new ranks.
    if (saved_ranks == world_.size() || extra_.contains("fit/order")) return;
    std::map<std::string, std::vector<std::pair<int, c10::IValue>>> by_key;
    for (int rank = 0; rank < saved_ranks; ++rank) {
      for (const auto& [key, value] : extra_of(rank)) by_key[key].emplace_back(rank, value);
    }
    for (const auto& [key, values] : by_key) {
      const auto is_like_first = [first = fingerprint(to_record(values[0].second))](const auto& each) {
        return fingerprint(to_record(each.second)) == first;
      };
      if (std::ssize(values) == saved_ranks && std::ranges::all_of(values, is_like_first)) continue;
      extra_.erase(key);
      for (const auto& [rank, value] : values) extra_[text({"rank ", rank, "/", key})] = value;
      if (world_.rank() == 0)
        warn({"the extra value ", key, " differs between the saved ranks, and is now \"rank N/", key, "\""});
    }
  }

  Communicator& world_;
  const CheckpointMembers& members_;
  Label label_{"trainer.load()"};
  CheckpointReader reader_;
  std::vector<SavedMember> saved_;
  std::vector<std::unique_ptr<PendingLoad>> pending_;
  PendingTensors tensors_;
  Values extra_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
