// Opening the c10d store through which ranks find each other.
#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "lockstep/comm/monitor.hpp"
#include "lockstep/comm/shm/segment.hpp"
#include "lockstep/launch/environment.hpp"
#include "lockstep/support/hash.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A store, with the file that it needs to stay open.
struct OpenStore {
  Descriptor file;
  std::string name;  // The file's, while it has one.
  StorePointer store;
};

/// Going through the descriptor keeps the store working once the file has no name.
[[gnu::cold]] inline OpenStore file_store(Descriptor file, std::string name = {}) {
  auto store = c10::make_intrusive<c10d::FileStore>(text({"/proc/self/fd/", file.get()}), -1);
  return {std::move(file), std::move(name), std::move(store)};
}

/// For ranks that mpirun or srun started on one machine. They have one parent, and so agree on a name.
[[gnu::cold]] inline OpenStore job_file_store(const std::string& job) {
  const std::uint64_t id = Hash().bytes(job).word(::getuid()).word(job == "job  " ? ::getppid() : 0).value();
  const std::string name = "/tmp/lockstep-" + hex(id);
  Descriptor file(::open(name.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) fail({"cannot create ", name, ": ", last_system_error()});
  if (status.st_uid != ::geteuid()) fail({name, " belongs to another user; set MASTER_ADDR and MASTER_PORT instead"});
  return file_store(std::move(file), name);
}

/// Left to itself, a TCPStore listens on every interface, even for a job that names the loopback address.
[[gnu::cold]] inline std::optional<int> loopback_socket(const std::string& host, int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(static_cast<std::uint16_t>(port));
  if (!host.starts_with("127.") || ::inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) return std::nullopt;
  const Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    fail({last_system_error()});
  return ::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0);
}

[[gnu::cold]] inline OpenStore tcp_store(const Placement& place, double timeout) {
  const std::string host = place.address == "localhost" && !place.launcher_serves ? "127.0.0.1" : place.address;
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(place.port);
  options.isServer = place.rank == 0 && !place.launcher_serves;
  options.waitWorkers = false;
  options.timeout = milliseconds(timeout);
  try {
    if (options.isServer) options.masterListenFd = loopback_socket(host, place.port);
    return {Descriptor(), "", c10::make_intrusive<c10d::TCPStore>(host, options)};
  } catch (const std::exception&) {
    fail({"cannot ", options.isServer ? "listen on" : "reach", " MASTER_ADDR=", place.address,
          " MASTER_PORT=", place.port, ": ", current_cause()});
  }
}

[[gnu::cold]] inline OpenStore open_store(const Placement& place, double timeout) {
  if (!place.address.empty()) return tcp_store(place, timeout);
  if (!place.job.empty()) return job_file_store(place.job);
  if (place.store_descriptor < 0) return file_store(anonymous_file());
  const std::string path = Address{.process = ::getppid(), .descriptor = place.store_descriptor}.path();
  Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) fail({"cannot open the launcher's store, ", path, ": ", last_system_error()});
  return file_store(std::move(file));
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
