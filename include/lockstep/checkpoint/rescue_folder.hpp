// Where the survivors of a failure write a checkpoint, without a collective and without touching the one that stands:
//
//   FOLDER/MOMENT-SHARE.RANK/   a draft: some of the parts, and a manifest that has their sizes and checksums
//   FOLDER/MOMENT-SHARE/        the same once it is whole
//   FOLDER/lock-SHARE           by which the survivors take turns
//   FOLDER/taken                made by the one survivor that moves the checkpoint to its place
//
// Unless the optimizer is sharded there is one share. Share k has the parts of the ranks with shard k, and any of those
// can write it.
#pragma once

#include <numeric>
#include <optional>
#include <string>

#include "lockstep/checkpoint/ownership.hpp"
#include "lockstep/checkpoint/part.hpp"
#include "lockstep/support/clock.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline int count_shares(const Manifest& manifest) {
  std::int64_t shares = 1;
  for (const Manifest::Member& member : manifest.members) shares = std::lcm(shares, member.summary.shard_size);
  return static_cast<int>(shares);
}

class RescueFolder {
 public:
  /// A checkpoint of which all shares are there.
  struct Whole {
    std::int64_t moment = 0;
    Manifest manifest;
  };

  explicit RescueFolder(std::string path) : path_(std::move(path)) {}

  /// Waits for those that write the same share. The turn ends with the result, or with this process.
  [[gnu::cold]] File take_turn(int share, double timeout) const {
    make_folders(path_);
    File lock(text({path_, "/lock-", share}), O_RDWR | O_CREAT);
    for (Stopwatch waited; !try_lock(lock); waited.pause()) {
      if (waited.seconds() > timeout) fail({"another rank has been writing to ", path_, " for ", timeout, " s"});
    }
    return lock;
  }

  /// Writes the share of `rank`, unless that is there. `manifest` lacks only the parts' sizes and checksums.
  [[gnu::cold]] void write_share(std::int64_t moment, int rank, Manifest manifest, mode_t permissions,
                                 c10::function_ref<Values(int)> values_of_part) const {
    const int shares = count_shares(manifest);
    const Folder whole = folder_of(moment, rank % shares), draft(text({whole.path(), ".", rank}));
    if (path_exists(whole.path())) return;
    draft.create();
    for (int part = rank % shares; part < std::ssize(manifest.parts); part += shares) {
      const Values values = values_of_part(part);
      File file(draft.file(manifest.part_file(part)), O_WRONLY | O_CREAT | O_EXCL, permissions);
      manifest.parts[part] = write_part(std::move(file), index_of_part(values), values);
    }
    File file(draft.file(Manifest::file), O_WRONLY | O_CREAT | O_EXCL);
    file.write(manifest.print());
    file.sync_and_close();
    draft.sync();
    publish(draft.path(), whole.path());
  }

  /// The survivors may have stood at different moments.
  [[gnu::cold]] std::optional<Whole> latest_whole() const {
    std::optional<Whole> latest;
    for (const std::string& name : names_in(path_)) {
      std::string_view share = name;
      const std::int64_t moment = take_number(share, '-');
      if (moment < 0 || share != "0" || (latest && latest->moment > moment)) continue;
      if (auto manifest = joined_manifest(moment)) latest = {moment, std::move(*manifest)};
    }
    return latest;
  }

  /// True for one caller only, even where locks do not reach from one machine to another.
  bool take() const {
    return static_cast<bool>(Descriptor(::open((path_ + "/taken").c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0666)));
  }

  /// Replaces the checkpoint in `target`, as a save does.
  [[gnu::cold]] void commit(const Whole& whole, const Folder& target) const {
    const Manifest& manifest = whole.manifest;
    SaveLock lock;
    lock.acquire(target);
    const std::string replaced = target.manifest().value_or(Manifest{}).generation;
    target.remove_marked_but(replaced);
    target.mark_for_removal(manifest.generation);
    target.sync();
    for (int rank = 0; rank < std::ssize(manifest.parts); ++rank) {
      const std::string part = manifest.part_file(rank);
      link_or_copy(folder_of(whole.moment, rank % count_shares(manifest)).file(part), target.file(part));
    }
    target.commit(manifest, replaced);
  }

  /// What cannot be removed now is met again at the next start.
  [[gnu::cold]] void remove() const {
    for (const std::string& name : names_in(path_)) {
      const Folder inner(text({path_, "/", name}));
      for (const std::string& file : names_in(inner.path())) std::remove(inner.file(file).c_str());
      std::remove(inner.path().c_str());
    }
    std::remove(path_.c_str());
  }

 private:
  Folder folder_of(std::int64_t moment, int share) const { return Folder(text({path_, "/", moment, "-", share})); }

  [[gnu::cold]] std::optional<Manifest> joined_manifest(std::int64_t moment) const {
    std::optional<Manifest> joined = folder_of(moment, 0).manifest();
    const int shares = joined ? count_shares(*joined) : 0;
    for (int share = 1; share < shares; ++share) {
      const std::optional<Manifest> other = folder_of(moment, share).manifest();
      if (!other) return std::nullopt;
      for (std::size_t rank = share; rank < joined->parts.size(); rank += shares)
        joined->parts[rank] = other->parts.at(rank);
    }
    return joined;
  }

  std::string path_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
