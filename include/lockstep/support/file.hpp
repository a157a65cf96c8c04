// File descriptors, and writes that survive a kill or a power cut.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "lockstep/support/error.hpp"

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
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// An open file whose errors name its path.
class File {
 public:
  File(std::string path, int flags) : path_(std::move(path)), file_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
    if (!file_) refuse("open");
  }

  /// Fills `into`, and returns less than `bytes` only at the end of the file.
  std::size_t read(char* into, std::size_t bytes) {
    std::size_t done = 0;
    while (done < bytes) {
      const ssize_t got = ::read(file_.get(), into + done, bytes - done);
      if (got == 0) break;
      if (got < 0 && errno != EINTR) refuse("read");
      if (got > 0) done += static_cast<std::size_t>(got);
    }
    return done;
  }

  void write(std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t put = ::write(file_.get(), bytes.data(), bytes.size());
      if (put < 0 && errno != EINTR) refuse("write");
      if (put > 0) bytes.remove_prefix(static_cast<std::size_t>(put));
    }
  }

  /// Waits until the contents are on the disk. For a folder, those are its names.
  void sync() {
    if (::fsync(file_.get()) != 0 && errno != EINVAL) refuse("flush");
  }

 private:
  [[noreturn]] void refuse(const char* action) const {
    fail({"cannot ", action, " ", path_, ": ", last_system_error()});
  }

  std::string path_;
  Descriptor file_;
};

/// Gives the finished file `draft` its final name, atomically and durably. Both lie in one folder.
inline void publish(const std::string& draft, const std::string& path) {
  File(draft, O_RDONLY).sync();
  if (std::rename(draft.c_str(), path.c_str()) != 0) fail({"cannot write ", path, ": ", last_system_error()});
  const std::size_t slash = path.rfind('/');
  File(slash == std::string::npos ? "." : path.substr(0, slash + 1), O_RDONLY).sync();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
