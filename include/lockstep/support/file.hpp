// File descriptors, and writes that survive a kill or a power cut.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "lockstep/support/error.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline std::string last_system_error() { return std::generic_category().message(errno); }

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// An open file whose errors name its path.
class File {
 public:
  File(std::string path, int flags, mode_t permissions = 0666)
      : path_(std::move(path)), file_(::open(path_.c_str(), flags | O_CLOEXEC, permissions)) {
    if (!file_) refuse("open");
  }

  /// Fills `into` from `offset` on, and returns less than `bytes` only at the end of the file.
  std::size_t read_at(std::size_t offset, char* into, std::size_t bytes) const {
    std::size_t done = 0;
    while (done < bytes) {
      const ssize_t got = ::pread(file_.get(), into + done, bytes - done, static_cast<off_t>(offset + done));
      if (got == 0) break;
      if (got < 0 && errno != EINTR) refuse("read");
      if (got > 0) done += static_cast<std::size_t>(got);
    }
    return done;
  }

  /// For a part that the file is known to have had.
  void read_all(std::size_t offset, void* into, std::size_t bytes) const {
    if (read_at(offset, static_cast<char*>(into), bytes) < bytes) fail({"it has become shorter since it was opened"});
  }

  /// The whole file, or its first `most` bytes.
  std::string contents(std::size_t most) const {
    std::string bytes(size() < most ? size() : most, '\0');
    bytes.resize(read_at(0, bytes.data(), bytes.size()));
    return bytes;
  }

  struct stat status() const {
    struct stat found{};
    if (::fstat(file_.get(), &found) != 0) refuse("examine");
    return found;
  }

  std::size_t size() const { return static_cast<std::size_t>(status().st_size); }
  int descriptor() const { return file_.get(); }

  void write(std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t put = ::write(file_.get(), bytes.data(), bytes.size());
      if (put < 0 && errno != EINTR) refuse("write");
      if (put > 0) bytes.remove_prefix(static_cast<std::size_t>(put));
    }
  }

  void write_at(std::size_t offset, std::string_view bytes) {
    if (::lseek(file_.get(), static_cast<off_t>(offset), SEEK_SET) < 0) refuse("write");
    write(bytes);
  }

  /// Waits until the contents are on the disk. For a folder, those are its names.
  void sync() {
    if (::fsync(file_.get()) != 0 && errno != EINVAL) refuse("flush");
  }

  /// Ends a write. NFS and quotas may report that it failed only when the file is closed.
  void sync_and_close() {
    sync();
    if (::close(file_.release()) != 0 && errno != EINTR) refuse("write");
  }

 private:
  [[noreturn]] void refuse(const char* action) const {
    fail({"cannot ", action, " ", path_, ": ", last_system_error()});
  }

  std::string path_;
  Descriptor file_;
};

/// Opening a pipe would wait for its writer. The caller's message names the path.
[[gnu::cold]] inline File open_regular_file(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) fail({last_system_error()});
  if (!S_ISREG(status.st_mode)) fail({"it is not a regular file"});
  return {path, O_RDONLY};
}

/// A file's bytes, of which only those that are touched take memory.
class MappedFile : Immovable {
 public:
  explicit MappedFile(const File& file) : size_(file.size()) {
    if (size_ > 0) start_ = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
    if (start_ == MAP_FAILED) fail({last_system_error()});
  }
  ~MappedFile() { ::munmap(start_, size_); }

  std::string_view bytes() const { return {static_cast<const char*>(start_), size_}; }
  /// Gives that memory back. The bytes stay readable.
  void forget() const { ::madvise(start_, size_, MADV_DONTNEED); }

 private:
  std::size_t size_;
  void* start_ = nullptr;
};

inline bool path_exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

/// It becomes durable when its folder is flushed.
inline void create_empty(const std::string& path) { const File file(path, O_WRONLY | O_CREAT); }

/// Returns whether `path` is new.
[[gnu::cold]] inline bool make_folders(const std::string& path) {
  std::error_code error;
  const bool made = !path.empty() && std::filesystem::create_directories(path, error);
  if (error) fail({"cannot create ", path, ": ", error.message()});
  return made;
}

/// None if there is no such folder.
[[gnu::cold]] inline std::vector<std::string> names_in(const std::string& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error))
    names.push_back(entry.path().filename().string());
  const bool absent = error == std::errc::no_such_file_or_directory || error == std::errc::not_a_directory;
  if (error && !absent) fail({"cannot list ", folder, ": ", error.message()});
  return names;
}

/// Those of the file, for a new one that takes its place, or the usual ones if there is none.
inline mode_t permissions_of(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? status.st_mode & 0777U : 0666U;
}

/// Gives `draft`, which `sync_and_close` has ended, its final name, atomically and durably. Both lie in one folder.
/// It takes the permissions of the file that it replaces.
inline void publish(const std::string& draft, const std::string& path) {
  struct stat replaced{};
  if (::stat(path.c_str(), &replaced) == 0) ::chmod(draft.c_str(), replaced.st_mode & 0777U);
  if (std::rename(draft.c_str(), path.c_str()) != 0) fail({"cannot write ", path, ": ", last_system_error()});
  const std::size_t slash = path.rfind('/');
  File(slash == std::string::npos ? "." : path.substr(0, slash + 1), O_RDONLY).sync();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
