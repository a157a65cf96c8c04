// Saving a checkpoint: every rank writes its own part, and then rank 0 the manifest.
#pragma once

#include <memory>
#include <string>

#include "lockstep/checkpoint/members.hpp"
#include "lockstep/checkpoint/ownership.hpp"
#include "lockstep/checkpoint/part.hpp"
#include "lockstep/checkpoint/selection.hpp"
#include "lockstep/comm/agree.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One save to one folder, in three stages: `begin`, `write` and `finish`. The first and the last are collectives.
/// Between them, another thread may have the object to itself.
class Save {
 public:
  /// Takes the folder. Nothing is written if it throws.
  [[gnu::cold]] void begin(Communicator& world, const CheckpointMembers& members, const std::string& path,
                           const PartContents& contents) {
    rank_ = world.rank();
    manifest_.parts.resize(world.size());
    manifest_.members = contents.members;
    values_ = contents.values;
    index_ = contents.index;
    run_on_all_ranks(world, label_, [&] { folder_ = Folder(std::filesystem::absolute(Folder(path).path()).string()); });
    run_on_all_ranks(world, label_, [&] {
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
      abandon();
      throw;
    }
    const Strings receipts = gather_text(world, receipt(), label_);
    if (rank_ == 0 && !commit_tried_) commit(receipts);
    // Before the last collective, so that no rank returns to a folder that is still changing.
    if (rank_ != 0) ::unlink(receipt_path(rank_).c_str());
    run_on_all_ranks(world, label_, raise);
  }

  /// Removes the parts of a save that will not be committed, once all ranks have written theirs.
  [[gnu::cold]] void abandon() const {
    if (rank_ == 0 && !commit_tried_) folder_.remove_marked_but(replaced_);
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
  [[gnu::cold]] void take_folder(const Tensors& model) {
    Ownership& ownership = Ownership::of_process();
    reservation_ = ownership.reserve(folder_);
    lock_.acquire(folder_);
    manifest_.generation = hex(nonce());
    std::optional<Manifest> old;
    try {
      old = folder_.manifest();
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
