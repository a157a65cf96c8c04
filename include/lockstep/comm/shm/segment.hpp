// Memory that other processes of the same user can map.
//
// A segment is a memfd, which peers open through /proc. It has no name in any file system, so nothing is left behind
// however the job ends, two jobs cannot meet, and the size of /dev/shm does not limit it.
#pragma once

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "lockstep/comm/descriptors.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// All that a peer needs to map a segment.
struct Address {
  std::uint64_t id = 0;  // Descriptors are reused; this is not.
  std::size_t bytes = 0;
  int process = 0;
  int descriptor = -1;

  std::string path() const { return text({"/proc/", process, "/fd/", descriptor}); }
};

[[gnu::cold]] inline Descriptor anonymous_file() {
  fill_standard_streams();
  Descriptor file(::memfd_create("lockstep", MFD_CLOEXEC));
  if (!file || ::fchmod(file.get(), S_IRUSR | S_IWUSR) != 0)
    fail({"cannot create shared memory: ", last_system_error()});
  return file;
}

class Segment : Immovable {
 public:
  /// Creates a zeroed segment. Its pages are reserved now, so a shortage is an error here and never a bus error later.
  [[gnu::cold]] explicit Segment(std::size_t bytes) : file_(anonymous_file()), owned_(true) {
    address_ = {.id = nonce() | 1U, .bytes = bytes, .process = ::getpid(), .descriptor = file_.get()};
    rlimit limit{};
    // Past this limit the kernel would send a signal.
    if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
      fail({"cannot reserve ", bytes, " bytes of shared memory: the limit on file size (ulimit -f) is lower"});
    }
    while (::fallocate(file_.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
      if (errno != EINTR) fail({"cannot reserve ", bytes, " bytes of shared memory: ", last_system_error()});
    }
    map();
  }

  /// Maps a peer's segment.
  [[gnu::cold]] explicit Segment(const Address& address) : address_(address) {
    fill_standard_streams();
    file_ = Descriptor(::open(address.path().c_str(), O_RDWR | O_CLOEXEC));
    struct stat status{};
    if (!file_ || ::fstat(file_.get(), &status) != 0 || static_cast<std::size_t>(status.st_size) != address.bytes) {
      fail({"cannot open another rank's memory, ", address.path(), ": ", last_system_error()});
    }
    map();
  }

  ~Segment() {
    // Peers keep their mappings, so the pages have to be given back explicitly.
    if (owned_ && address_.process == ::getpid()) ::madvise(data_, address_.bytes, MADV_REMOVE);
    ::munmap(data_, address_.bytes);
  }

  char* data() const { return data_; }
  const Address& address() const { return address_; }

  /// Lets the contents outlive this object, for as long as a peer maps them.
  void disown() { owned_ = false; }

  /// Keeps the mapping without its descriptor, which only marks and peers need.
  void close_descriptor() { file_ = Descriptor(); }

  /// Holds mark number `index` until this object or its process ends, however that happens. The lock is of the kind
  /// that a forked child does not inherit, and that ends if the process closes any descriptor of this segment.
  void mark(int index) {
    struct flock lock = lock_for(index);
    if (::fcntl(file_.get(), F_SETLK, &lock) != 0) fail({"cannot lock shared memory: ", last_system_error()});
  }

  bool marked(int index) const {
    struct flock lock = lock_for(index);
    return ::fcntl(file_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

 private:
  static struct flock lock_for(int index) {
    struct flock lock{};
    lock.l_type = F_WRLCK;
    lock.l_whence = SEEK_SET;
    lock.l_start = index;
    lock.l_len = 1;
    return lock;
  }

  void map() {
    void* const mapped = ::mmap(nullptr, address_.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    if (mapped == MAP_FAILED) fail({"cannot map ", address_.bytes, " bytes of shared memory: ", last_system_error()});
    data_ = static_cast<char*>(mapped);
  }

  Descriptor file_;
  Address address_;
  bool owned_ = false;
  char* data_ = nullptr;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
