// Replaces close() in a test program. If FAIL_CLOSE is set, closing a written file with that in its path fails, as it
// does on NFS once a quota is used up.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

extern "C" int close(int descriptor) {  // NOLINT(misc-definitions-in-headers)
  const char* const part = std::getenv("FAIL_CLOSE");
  bool fails = false;
  struct stat status{};
  if (part != nullptr && (::fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_WRONLY && ::fstat(descriptor, &status) == 0) {
    char link[32], path[4096] = {};
    std::snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    fails = status.st_size > 0 && ::readlink(link, path, sizeof path - 1) > 0 && std::strstr(path, part) != nullptr;
  }
  const long result = ::syscall(SYS_close, descriptor);
  if (fails) errno = EDQUOT;
  return fails ? -1 : static_cast<int>(result);
}
