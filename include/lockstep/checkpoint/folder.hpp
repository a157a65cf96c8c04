// A checkpoint's folder: finding its manifest, opening its parts, and clearing out old ones.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/checkpoint/part.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Folder {
 public:
  explicit Folder(std::string path) : path_(std::move(path)) {
    if (path_.empty()) fail({"a checkpoint needs the path of a folder, and this one is empty"});
  }

  std::string file(const std::string& name) const { return text({path_, "/", name}); }

  /// Runs `work`, and names the file in whatever it throws.
  [[gnu::cold]] void reading(const std::string& name, c10::function_ref<void()> work) const {
    try {
      work();
    } catch (const std::exception&) {
      const std::string cause = current_cause();
      fail({cause.starts_with("cannot load ") ? "" : text({"cannot load ", file(name), ": "}), cause});
    }
  }

  /// Nothing if no save has ever completed here.
  [[gnu::cold]] std::optional<Manifest> manifest() const {
    if (::access(file(Manifest::file).c_str(), F_OK) != 0 && errno == ENOENT) return std::nullopt;
    std::optional<Manifest> found;
    reading(Manifest::file, [&] {
      File source(file(Manifest::file), O_RDONLY);
      std::string content(
          std::min<std::size_t>(std::filesystem::file_size(file(Manifest::file)), max_manifest_bytes) + 1, '\0');
      content.resize(source.read(content.data(), content.size()));
      found = Manifest::parse(content);
    });
    return found;
  }

  [[gnu::cold]] void verify(const Manifest& manifest, std::size_t rank) const {
    reading(manifest.part_file(rank), [&] {
      const Manifest::Part found = measure_file(file(manifest.part_file(rank)));
      const Manifest::Part& wanted = manifest.parts[rank];
      if (found.bytes != wanted.bytes) fail({"it has ", found.bytes, " bytes, but was saved with ", wanted.bytes});
      if (found.checksum != wanted.checksum) fail({"its checksum is wrong, so it was altered"});
    });
  }

  [[gnu::cold]] void read(const Manifest& manifest, std::size_t rank, c10::function_ref<void(PartReader&)> work) const {
    reading(manifest.part_file(rank), [&] {
      PartReader reader(file(manifest.part_file(rank)), manifest.parts[rank].bytes);
      work(reader);
    });
  }

  /// Makes the folder, and frees the room that interrupted saves have taken.
  [[gnu::cold]] void prepare() const {
    std::error_code error;
    if (std::filesystem::create_directories(path_, error)) File(file(".."), O_RDONLY).sync();
    if (error) fail({"cannot create ", path_, ": ", error.message()});
    try {
      remove_parts_but(manifest().value_or(Manifest{}).generation);
    } catch (const Error&) {
      return;  // Nobody can say which parts a manifest that we cannot read needs.
    }
  }

  /// The one step at which the new checkpoint replaces the old.
  [[gnu::cold]] void commit(const Manifest& manifest) const {
    for (std::size_t rank = 0; rank < manifest.parts.size(); ++rank) {
      if (::access(file(manifest.part_file(rank)).c_str(), F_OK) == 0) continue;
      fail({"rank 0 cannot see ", file(manifest.part_file(rank)),
            "; all ranks must save to one folder on a shared file system"});
    }
    File(path_, O_RDONLY).sync();
    const std::string draft = file(text({Manifest::file, ".draft"}));
    File(draft, O_WRONLY | O_CREAT | O_TRUNC).write(manifest.print());
    publish(draft, file(Manifest::file));
    remove_parts_but(manifest.generation);
  }

 private:
  /// Touches only files with the exact form of our names.
  [[gnu::cold]] void remove_parts_but(const std::string& generation) const {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(path_, ignored)) {
      const std::string name = entry.path().filename().string();
      std::string_view rest = name;
      if (take_until(rest, '-') != "part") continue;
      const std::string_view theirs = take_until(rest, '-');
      const bool ours = theirs.size() == 16 && take_number(rest, '.') >= 0 && rest == "zip";
      if (ours && theirs != generation) std::filesystem::remove(entry.path(), ignored);
    }
  }

  std::string path_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
