// Keeping the job's file descriptors apart from the program's standard streams and from its child processes.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "lockstep/support/file.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Opens /dev/null for each closed standard stream. A file of ours would take its number, and then whatever is printed.
[[gnu::cold]] inline void fill_standard_streams() {
  for (int number = 0; number <= STDERR_FILENO; ++number) {
    if (::fcntl(number, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

/// The network sockets that the process opens after this object is made. c10d does not tell which are its own.
class NewSockets {
 public:
  NewSockets() {
    for (const int socket : all()) known_.push_back(inode_of(socket));
  }

  [[gnu::cold]] std::vector<int> list() const {
    std::vector<int> fresh;
    for (const int socket : all()) {
      if (std::find(known_.begin(), known_.end(), inode_of(socket)) == known_.end()) fresh.push_back(socket);
    }
    return fresh;
  }

  /// Peers learn of this rank's death when its connections close, which a child that inherited them would prevent.
  [[gnu::cold]] void hide_from_children() const {
    [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, close_hidden);
    for (const int socket : list()) {
      ::fcntl(socket, F_SETFD, FD_CLOEXEC);
      auto* const entry = new Hidden{socket, inode_of(socket), hidden_.load()};
      while (!hidden_.compare_exchange_weak(entry->next, entry)) {
      }
    }
  }

 private:
  /// A list that only grows, so that a forked child can walk it without a lock.
  struct Hidden {
    int socket;
    std::int64_t inode;  // The descriptor may have been closed since, and its number reused.
    Hidden* next;
  };

  static void close_hidden() {
    for (const Hidden* entry = hidden_.load(); entry; entry = entry->next) {
      if (inode_of(entry->socket) == entry->inode) ::close(entry->socket);
    }
  }

  /// Negative for what is no socket.
  static std::int64_t inode_of(int descriptor) {
    struct stat status{};
    return ::fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? static_cast<std::int64_t>(status.st_ino)
                                                                         : -1;
  }

  [[gnu::cold]] static std::vector<int> all() {
    std::vector<int> sockets;
    for (const std::string& name : names_in("/proc/self/fd")) {
      const int descriptor = parse_number<int>(name).value_or(-1);
      int family = 0;
      socklen_t length = sizeof family;
      if (descriptor < 0 || ::getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &family, &length) != 0) continue;
      if (family == AF_INET || family == AF_INET6) sockets.push_back(descriptor);
    }

    return sockets;
  }

  static inline std::atomic<Hidden*> hidden_{nullptr};
  std::vector<std::int64_t> known_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
