// A checkpoint's folder, and the order of writes that keeps a whole checkpoint in it at every moment:
//
//   checkpoint-NEW.draft    is made empty, and marks the files of generation NEW as ours to remove
//   part-NEW-RANK.zip       are written
//   checkpoint-OLD.draft    is made empty, and marks those of the checkpoint that is being replaced
//   checkpoint-NEW.draft    gets the manifest, and is renamed to checkpoint.lockstep
//
// Then the files of every marked generation are removed, and last its mark. No other file is ever removed.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "lockstep/checkpoint/manifest.hpp"
#include "lockstep/support/file.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Runs `work`, and names the file in whatever it throws.
[[gnu::cold]] inline void while_loading(const std::string& file, c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception&) {
    const std::string cause = current_cause();
    fail({cause.starts_with("cannot load ") ? "" : text({"cannot load ", file, ": "}), cause});
  }
}

/// A checkpoint's file never changes, so a hard link serves where the file system has those.
[[gnu::cold]] inline void link_or_copy(const std::string& from, const std::string& to) {
  ::unlink(to.c_str());
  if (::link(from.c_str(), to.c_str()) != 0) std::filesystem::copy_file(from, to);
  File(to, O_RDONLY).sync();
}

class Folder {
 public:
  /// A background save leaves this beside a finished part, for rank 0 to find.
  static constexpr const char* receipt_suffix = ".receipt";

  Folder() = default;
  explicit Folder(std::string path) : path_(std::move(path)) {
    if (path_.empty()) fail({"a checkpoint needs the path of a folder, and this one is empty"});
  }

  const std::string& path() const { return path_; }
  std::string file(const std::string& name) const { return text({path_, "/", name}); }

  /// Nothing if no save has ever completed here.
  [[gnu::cold]] std::optional<Manifest> manifest() const {
    const std::string path = file(Manifest::file);
    if (::access(path.c_str(), F_OK) != 0 && errno == ENOENT) return std::nullopt;
    std::optional<Manifest> found;
    while_loading(path, [&] { found = Manifest::parse(File(path, O_RDONLY).contents(max_metadata_bytes + 1)); });
    return found;
  }

  /// For a folder without a manifest. To start afresh there would lose a run in silence.
  [[gnu::cold]] void refuse_orphans() const {
    for (const std::string& name : names_in(path_)) {
      const std::string generation = generation_of_part(name);
      if (generation.empty() || path_exists(mark(generation)) || path_exists(file(Manifest::file))) continue;
      fail({path_, " holds parts of a checkpoint, such as ", name, ", but its manifest ", Manifest::file,
            " is missing; restore that, or remove the parts to start afresh"});
    }
  }

  /// Every rank calls this, since NFS may remember on its machine that the folder was absent.
  [[gnu::cold]] void create() const {
    if (make_folders(path_)) File(file(".."), O_RDONLY).sync();
  }

  [[gnu::cold]] void copy_to(const Folder& target) const {
    const Manifest copied = manifest().value();
    target.create();
    for (std::size_t rank = 0; rank < copied.parts.size(); ++rank)
      link_or_copy(file(copied.part_file(rank)), target.file(copied.part_file(rank)));
    ::unlink(target.file(Manifest::file).c_str());  // A rename onto another link of the same file does nothing.
    link_or_copy(file(Manifest::file), target.mark(copied.generation));
    publish(target.mark(copied.generation), target.file(Manifest::file));
  }

  /// The mark survives a power cut once `sync` has been called.
  void mark_for_removal(const std::string& generation) const { create_empty(mark(generation)); }

  void sync() const { File(path_, O_RDONLY).sync(); }

  /// Frees the room that replaced checkpoints and interrupted saves take. A mark on `kept` is withdrawn.
  [[gnu::cold]] void remove_marked_but(const std::string& kept) const {
    const Strings all = names_in(path_);
    for (const std::string& name : all) {
      const std::string generation = name.substr(std::min(name.size(), mark_prefix.size()), 16);
      if (!is_hex(generation) || file(name) != mark(generation)) continue;
      bool removed = true;
      for (const std::string& part : all) {
        if (generation == kept || generation_of_part(part) != generation) continue;
        if (::unlink(file(part).c_str()) != 0) removed = false;
      }
      if (removed) ::unlink(file(name).c_str());
    }
  }

  /// The one step at which the new checkpoint replaces the old, whose generation is `replaced` if it has one.
  [[gnu::cold]] void commit(const Manifest& manifest, const std::string& replaced) const {
    for (std::size_t rank = 0; rank < manifest.parts.size(); ++rank) {
      if (path_exists(file(manifest.part_file(rank)))) continue;
      fail({"rank 0 cannot see ", file(manifest.part_file(rank)),
            "; all ranks must save to one folder on a shared file system"});
    }
    const std::string content = manifest.print();
    while_loading(mark(manifest.generation), [&] { Manifest::parse(content); });
    if (!replaced.empty()) mark_for_removal(replaced);
    File draft(mark(manifest.generation), O_WRONLY | O_CREAT | O_TRUNC);
    draft.write(content);
    draft.sync_and_close();
    sync();
    publish(mark(manifest.generation), file(Manifest::file));
    remove_marked_but(manifest.generation);
  }

 private:
  static constexpr std::string_view mark_prefix = "checkpoint-";

  std::string mark(const std::string& generation) const { return file(text({mark_prefix, generation, ".draft"})); }

  /// Empty unless the name has the exact form of a part's or a receipt's.
  static std::string generation_of_part(std::string_view name) {
    if (take_until(name, '-') != "part") return {};
    const std::string_view generation = take_until(name, '-');
    if (!is_hex(generation) || take_number(name, '.') < 0) return {};
    return name == "zip" || name == text({"zip", receipt_suffix}) ? std::string(generation) : std::string();
  }

  std::string path_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
