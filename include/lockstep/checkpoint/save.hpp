// Saving a checkpoint: every rank writes its own part, and then rank 0 the manifest.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/checkpoint/members.hpp"
#include "lockstep/checkpoint/ownership.hpp"
#include "lockstep/checkpoint/part.hpp"
#include "lockstep/checkpoint/staging.hpp"
#include "lockstep/comm/agree.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One save, in three stages: `begin`, `write` and `finish`. The first and the last are collectives. Between them,
/// another thread may have the object to itself.
class Save {
 public:
  /// Collects the state, decides which rank stores what, and takes the folder. Nothing is written if it throws.
  /// Given `staging`, it also copies the state there, so that training may go on.
  [[gnu::cold]] void begin(Communicator& world, const CheckpointMembers& members, const std::string& path,
                           const Values& extra, bool omit_frozen, Staging* staging) {
    staging_ = staging;
    rank_ = world.rank();
    manifest_.parts.resize(world.size());
    std::vector<Sections> shared(members.size());
    std::string identities;
    run_on_all_ranks(world, label_, [&] {
      folder_ = Folder(std::filesystem::absolute(Folder(path).path()).string());
      for (std::size_t i = 0; i < members.size(); ++i) identities += collect(members[i], i, omit_frozen, shared[i]);
      add(extra_section, extra);
    });
    const CheckpointSummary& summary = manifest_.members[0].summary;
    agree(world, {text({"step ", summary.steps})}, label_, "the ranks' trainers differ");
    choose_owners(gather_text(world, identities, label_), shared);

    run_on_all_ranks(world, label_, [&] {
      index_ = index_of_part(values_);
      if (staging_) stage_the_rest();
      folder_.create();
      if (rank_ == 0) take_folder(identity_of(members));
    });
    manifest_.generation = gather_text(world, manifest_.generation, label_)[0];
  }

  /// Writes this rank's part. `finish` throws what went wrong.
  [[gnu::cold]] void write() {
    attempt([&] {
      if (rank_ == 0) folder_.sync();  // For the mark, which `begin` does not wait for.
      File part(part_path(rank_), O_WRONLY | O_CREAT | O_EXCL, permissions_of(folder_.file(Manifest::file)));
      manifest_.parts[rank_] = write_part(std::move(part), index_, values_);
    });
    if (!error_.empty()) ::unlink(part_path(rank_).c_str());
    values_.clear();
  }

  [[gnu::cold]] void finish(Communicator& world) {
    const auto raise = [&] {
      if (!error_.empty()) fail({error_});
    };
    try {
      run_on_all_ranks(world, label_, raise);
    } catch (const Error&) {
      if (rank_ == 0 && !commit_tried_) folder_.remove_marked_but(replaced_);
      throw;
    }
    const Strings receipts = gather_text(world, receipt(), label_);
    if (rank_ == 0 && !commit_tried_) commit(receipts);
    // Before the last collective, so that no rank returns to a folder that is still changing.
    if (rank_ != 0) ::unlink(receipt_path(rank_).c_str());
    run_on_all_ranks(world, label_, raise);
  }

  /// What rank 0 must know of this rank's part: one line, which says "failed" if there is no part.
  std::string receipt() const {
    const Manifest::Part& part = manifest_.parts[rank_];
    return error_.empty() ? text({part.bytes, " ", part.checksum, "\n"}) : "failed\n";
  }

  /// On rank 0, with every rank's receipt.
  [[gnu::cold]] void commit(const Strings& receipts) {
    commit_tried_ = true;
    attempt([&] {
      for (std::size_t rank = 0; rank < receipts.size(); ++rank) {
        FieldParser fields(receipts[rank]);
        manifest_.parts[rank] = {fields.number(' ', 0, INT64_MAX, "size of a part"), fields.hex_digits('\n')};
      }
      folder_.commit(manifest_, replaced_);
    });
    // The error may have come before the rename or after it, and the manifest says which checkpoint stands.
    if (!error_.empty())
      attempt([&] { folder_.remove_marked_but(folder_.manifest().value_or(Manifest{}).generation); });
    lock_.release();
  }

  /// Keeps the first error for `finish`.
  void attempt(c10::function_ref<void()> work) {
    try {
      work();
    } catch (...) {
      if (error_.empty()) error_ = current_cause();
    }
  }

  int rank() const { return rank_; }
  std::size_t ranks() const { return manifest_.parts.size(); }
  const Folder& folder() const { return folder_; }
  std::string part_path(std::size_t rank) const { return folder_.file(manifest_.part_file(rank)); }
  /// Where a background save leaves a rank's receipt.
  std::string receipt_path(std::size_t rank) const { return part_path(rank) + Folder::receipt_suffix; }
  const std::string& error() const { return error_; }
  bool committed() const { return commit_tried_ && error_.empty(); }
  /// On rank 0, the lock that keeps other jobs out of the folder between saves.
  const std::shared_ptr<File>& reservation() const { return reservation_; }

 private:
  using Sections = std::array<Values, shared_sections.size()>;
  static constexpr std::size_t identity_digits = 16;

  void add(const std::string& prefix, const Values& section) {
    for (const auto& [name, value] : section) values_[prefix + name] = value;
  }

  /// Returns an identity for each shared section. Ranks with the same identity have the same values.
  [[gnu::cold]] std::string collect(const CheckpointMember& member, std::size_t position, bool omit_frozen,
                                    Sections& shared) {
    member.state->refresh();
    const ModelTensors model = member.state->tensors();
    CollectedState state = member.state->collect(omit_frozen);
    manifest_.members.push_back({member.name, state.summary, std::vector<Manifest::Owners>(ranks())});
    for (const auto& [name, tensor] : model.parameters) shared[model_section][name] = tensor;
    for (const auto& [name, tensor] : model.buffers) shared[model_section][name] = tensor;
    for (const auto& [name, tensor] : model.frozen)
      shared[model_section][name] = state.omitted.contains(name) ? state.omitted[name] : c10::IValue(tensor);
    shared[optimizer_section] = std::move(state.optimizer);
    shared[policies_section] = std::move(state.policies);
    add(section_prefix(position, rank_section), state.rank);
    for (const auto& [name, tensor] : model.local_buffers)
      values_[section_prefix(position, local_buffers_section) + name] = tensor;

    std::string identities;
    for (std::size_t section = 0; section < shared.size(); ++section) {
      Hash identity;
      if (section == optimizer_section) identity.word(rank_ % state.summary.shard_size);
      if (section == optimizer_section && !state.optimizer_comparable) {
        identity.word(rank_ / state.summary.group_size);
      } else if (ranks() > 1) {
        const bool surely_stored_here = rank_ < (section == optimizer_section ? state.summary.shard_size : 1);
        hash_section(shared[section], section_prefix(position, shared_sections[section]), surely_stored_here, identity);
      }
      identities += hex(identity.value());
    }
    return identities;
  }

  /// What this rank is sure to store is staged on the way, so that it is read only once.
  [[gnu::cold]] void hash_section(Values& section, const std::string& prefix, bool stored_here, Hash& identity) {
    for (auto& [name, value] : section) {
      identity.bytes(print_index({index_entry(prefix + name, value)}));
      const bool stages = staging_ && stored_here && value.isTensor();
      identity.word(stages ? staging_->replace_and_hash(prefix + name, value) : xxh64(bytes_of(to_record(value))));
    }
  }

  [[gnu::cold]] void stage_the_rest() {
    for (auto& [name, value] : values_) {
      if (value.isTensor()) staging_->replace(name, value);
    }
    staging_->keep_only(values_);
  }

  /// The lowest rank that has a section stores it.
  [[gnu::cold]] void choose_owners(const Strings& identities, const std::vector<Sections>& shared) {
    std::size_t offset = 0;
    for (std::size_t member = 0; member < shared.size(); ++member) {
      std::vector<Manifest::Owners>& owners = manifest_.members[member].owners;
      for (std::size_t section = 0; section < shared_sections.size(); ++section, offset += identity_digits) {
        std::map<std::string, std::size_t> first_with;
        for (std::size_t rank = 0; rank < ranks(); ++rank) {
          const auto first = first_with.emplace(identities[rank].substr(offset, identity_digits), rank).first;
          owners[rank][section] = static_cast<int>(first->second);
        }
        if (owners[rank_][section] == rank_)
          add(section_prefix(member, shared_sections[section]), shared[member][section]);
      }
    }
  }

  [[gnu::cold]] void take_folder(const std::vector<at::Tensor>& model) {
    Ownership& ownership = Ownership::of_process();
    reservation_ = ownership.reserve(folder_);
    lock_.acquire(folder_);
    manifest_.generation = hex(nonce());
    std::optional<Manifest> old;
    try {
      old = folder_.manifest();
      if (!old) folder_.warn_of_orphans();
    } catch (const Error&) {
      keep_unreadable_manifest();
    }
    manifest_.writer = old ? ownership.succeed(*old, model, folder_) : hex(nonce());
    ownership.claim(manifest_.writer, model);
    if (old) replaced_ = old->generation;
    folder_.remove_marked_but(replaced_);
    folder_.mark_for_removal(manifest_.generation);
  }

  /// It may be of a later format, or be mended. Its parts stay too, since nothing marks them.
  [[gnu::cold]] void keep_unreadable_manifest() const {
    const std::string cause = current_cause();
    const std::string copy = folder_.file(text({"unreadable-", manifest_.generation, ".lockstep"}));
    std::error_code error;
    std::filesystem::copy_file(folder_.file(Manifest::file), copy, error);
    if (error) fail({"will not save over a checkpoint that cannot be read: ", cause});
    warn({cause, ". The save goes on, and keeps that file as ", copy, ", with its parts"});
  }

  Label label_{"trainer.save()"};
  int rank_ = 0;
  Staging* staging_ = nullptr;  // Used only during `begin`.
  Folder folder_;
  Manifest manifest_;
  Values values_;
  std::string index_;
  std::string error_;

  // Only on rank 0.
  std::shared_ptr<File> reservation_;
  SaveLock lock_;
  std::string replaced_;
  bool commit_tried_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
