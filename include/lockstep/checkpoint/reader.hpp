// One process's view of a checkpoint, which another job may replace at any moment.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "lockstep/checkpoint/fit_history.hpp"
#include "lockstep/checkpoint/part.hpp"
#include "lockstep/checkpoint/series.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class CheckpointReader {
 public:
  /// How often a load starts again because the checkpoint was replaced under it.
  static constexpr int most_attempts = 1000;

  /// Call it once. Reads the manifest, and returns whether there is one. An open file stays readable when a save
  /// removes it, so the parts are opened at once, unless they are so many that descriptors could run out.
  [[gnu::cold]] bool open(const std::string& path) {
    path_ = FitHistories::of_process().as_it_was(path);
    auto found = locate(folder_);
    if (!found) return false;
    manifest_ = std::move(*found);
    if (manifest_.parts.size() > 128) return true;
    for (std::size_t rank = 0; rank < manifest_.parts.size(); ++rank)
      while_loading(path_of(rank), [&] { files_.push_back(file(rank)); });
    return true;
  }

  const Folder& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  std::string manifest_path() const { return folder_.file(Manifest::file); }

  /// Whether a save has completed since `open`, so that a failed load is worth another attempt.
  [[gnu::cold]] bool replaced() const {
    try {
      Folder folder;
      const auto now = locate(folder);
      return now && now->generation != manifest_.generation;
    } catch (const Error&) {
      return false;
    }
  }

  [[gnu::cold]] void verify(std::size_t rank) const {
    while_loading(path_of(rank), [&] {
      const std::shared_ptr<File> part = file(rank);
      const Manifest::Part& wanted = manifest_.parts[rank];
      if (std::cmp_not_equal(part->size(), wanted.bytes))
        fail({"it has ", part->size(), " bytes, but was saved with ", wanted.bytes});
      const std::uint64_t found =
          manifest_.version == 1 ? checksum_of<Format1Checksum>(*part) : checksum_of<Xxh64>(*part);
      if (hex(found) != wanted.checksum) fail({"its checksum is wrong, so it was altered"});
    });
  }

  /// A section of the part of `rank` itself.
  [[gnu::cold]] void read(std::size_t rank, std::size_t member, const char* section, SavedState::Reader reader) const {
    while_loading(path_of(rank), [&] {
      const std::shared_ptr<File> part = file(rank);
      reader(PartReader(*part, manifest_.version).section(section_prefix(member, section)));
    });
  }

  /// Its values whose names start with `prefix`, without it.
  [[gnu::cold]] Values read_all(std::size_t rank, std::size_t member, const char* section,
                                const std::string& prefix = "") const {
    Values values;
    read(rank, member, section, [&](SavedValues& saved) { values = saved.read_all(prefix); });
    return values;
  }

  /// A shared section as `rank` had it, from whichever part holds it.
  void read(std::size_t rank, std::size_t member, SharedSection section, SavedState::Reader reader) const {
    read(manifest_.members[member].owners[rank][section], member, shared_sections[section], [&](SavedValues& saved) {
      WithPiecesJoined joined(*this, saved, member, section);
      reader(joined);
    });
  }

 private:
  class WithPiecesJoined final : public SavedValues {
   public:
    WithPiecesJoined(const CheckpointReader& reader, SavedValues& section, std::size_t member, SharedSection kind)
        : reader_(reader),
          section_(section),
          shards_(reader.manifest_.members[member].summary.shard_size),
          prefix_(text({section_prefix(member, rank_section), pieces_prefix, shared_sections[kind]})) {}

    bool has(const std::string& name) const override { return section_.has(name); }
    Strings names(const std::string& prefix) const override { return section_.names(prefix); }

    [[gnu::cold]] c10::IValue read(const std::string& name) override {
      c10::IValue value = section_.read(name);
      if (!value.isString() || !value.toStringRef().starts_with(pieces_mark)) return value;
      while (std::ssize(parts_) < shards_) {
        files_.push_back(reader_.file(parts_.size()));
        parts_.emplace_back(*files_.back(), reader_.manifest_.version).section(prefix_);
      }
      Tensors pieces;
      for (PartReader& part : parts_) pieces.push_back(part.read(name).toTensor());
      return at::cat(pieces).view(unpack_numbers(value.toStringRef().substr(pieces_mark.size())));
    }

   private:
    const CheckpointReader& reader_;
    SavedValues& section_;
    std::int64_t shards_;
    std::string prefix_;
    std::vector<std::shared_ptr<File>> files_;
    std::deque<PartReader> parts_;
  };

  /// A path stands for the checkpoint in it, or for the newest of its series if it has none or the series continues it.
  [[gnu::cold]] std::optional<Manifest> locate(Folder& folder) const {
    const Series series(path_);
    while (true) {
      folder = Folder(path_);
      std::optional<Manifest> found = folder.manifest();
      const std::string newest = !found || series.continues(*found) ? series.newest() : "";
      if (newest.empty()) return found;
      folder = Folder(newest);
      found = folder.manifest();
      if (found) return found;  // Otherwise it has just been pruned.
    }
  }

  std::string path_of(std::size_t rank) const { return folder_.file(manifest_.part_file(rank)); }

  std::shared_ptr<File> file(std::size_t rank) const {
    return rank < files_.size() ? files_[rank] : new_shared<File>(path_of(rank), O_RDONLY);
  }

  template <class Checksum>
  static std::uint64_t checksum_of(const File& file) {
    std::string block(Format1Checksum::block_bytes, '\0');
    Checksum checksum;
    std::size_t offset = 0;
    while (const std::size_t got = file.read_at(offset, block.data(), block.size())) {
      checksum.add(std::string_view(block).substr(0, got));
      offset += got;
    }
    return checksum.value();
  }

  std::string path_;
  Folder folder_;
  Manifest manifest_;
  std::vector<std::shared_ptr<File>> files_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
