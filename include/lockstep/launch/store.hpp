// Opening the c10d store through which ranks find each other.
#pragma once

#include <arpa/inet.h>
#include <c10/util/ScopeExit.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "lockstep/comm/descriptors.hpp"
#include "lockstep/comm/monitor.hpp"
#include "lockstep/comm/shm/segment.hpp"
#include "lockstep/launch/addresses.hpp"
#include "lockstep/launch/environment.hpp"
#include "lockstep/launch/file_store.hpp"
#include "lockstep/launch/one_job.hpp"
#include "lockstep/support/hash.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct OpenStore {
  StorePointer store;
  std::string file_name = {};    // To be removed once all ranks have opened it.
  std::string own_address = {};  // The two ends of the connection to a TCP store.
  std::string store_address = {};
  std::string hint = {};  // What may be wrong if other ranks do not come.
  int socket = -1;        // Of the connection to a TCP store.
  int loopback_port = 0;  // If this rank holds the store, and listens on loopback only.
};

/// For ranks that mpirun or srun started on one machine. They agree on a name from their job's, or from their launcher.
[[gnu::cold]] inline OpenStore job_file_store(const Placement& place) {
  // Under MPICH the name is Slurm's, and one step of Slurm's may run several mpiexec.
  const bool named = !place.job.empty() && place.rank_variable != "PMI_RANK";
  const std::int64_t launcher = named ? 0 : launcher_process(place.rank_variable);
  const std::string name = "/tmp/lockstep-" + hex(Hash().bytes(place.job).word(::getuid()).word(launcher).value());
  Descriptor file(::open(name.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) fail({"cannot create ", name, ": ", last_system_error()});
  if (status.st_uid != ::geteuid()) fail({name, " belongs to another user; set MASTER_ADDR and MASTER_PORT instead"});
  return {.store = c10::make_intrusive<AppendOnlyStore>(std::move(file)),
          .file_name = name,
          .hint = text({"; ranks meet in ", name, ", so if they do not share /tmp, set MASTER_ADDR and MASTER_PORT"})};
}

/// Left to itself, a TCPStore listens on every interface, even for a job that names the loopback address. It takes over
/// the socket that this binds. A port of 0 becomes a free one.
[[gnu::cold]] inline void listen_on_loopback(const std::string& host, c10d::TCPStoreOptions& options) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(options.port);
  if (!host.starts_with("127.") || ::inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) return;
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    fail({last_system_error()});
  options.port = static_cast<std::uint16_t>(endpoint_of(socket.get(), ::getsockname).port);
  options.masterListenFd = socket.release();
}

/// Notes the addresses of the store's connection, and limits its requests, which c10d lets wait for ever for a host
/// that is stopped or cut off.
[[gnu::cold]] inline void inspect_connection(const NewSockets& sockets, int port, double timeout, OpenStore& open) {
  const auto microseconds = static_cast<std::int64_t>(std::max(timeout, 1.0) * 1e6);
  const timeval limit{.tv_sec = microseconds / 1'000'000, .tv_usec = microseconds % 1'000'000};
  for (const int socket : sockets.list()) {
    const Endpoint peer = endpoint_of(socket, ::getpeername);
    if (peer.port != port) continue;
    ::setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    open.socket = socket;
    open.own_address = endpoint_of(socket, ::getsockname).address;
    open.store_address = peer.address;
  }
}

inline double seconds_before_reminder(double timeout) { return std::min(20.0, timeout / 2); }

[[gnu::cold]] inline OpenStore tcp_store(const Placement& place, double timeout) {
  const bool stays_here = !place.launcher_serves && (place.one_machine || is_loopback(place.address));
  const std::string host = stays_here && !place.address.starts_with("127.") ? "127.0.0.1" : place.address;
  const std::string where = text({"MASTER_ADDR=", place.address, " MASTER_PORT=", place.port});
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(place.port);
  options.isServer = place.serves_store();
  options.waitWorkers = false;
  options.timeout = milliseconds(timeout);
  const char* advice = is_loopback(host) ? "; if rank 0 runs on another machine, set MASTER_ADDR to its name"
                                         : "; with MASTER_ADDR=localhost, rank 0 would listen on loopback only";
  if (options.isServer) advice = "";

  OpenStore open;
  const NewSockets sockets;
  std::atomic<bool> is_over = false;
  std::thread reminder = start_thread([&] {
    Stopwatch waited;
    while (!is_over && waited.seconds() < std::max(seconds_before_reminder(timeout), 1.0)) waited.pause();
    if (!is_over) warn({"rank ", place.rank, " is still waiting for the job's store at ", where, advice});
  });
  const auto end_reminder = c10::make_scope_exit([&] {
    is_over = true;
    reminder.join();
  });
  try {
    if (options.isServer && !place.several_machines) listen_on_loopback(host, options);
    open.store = c10::make_intrusive<c10d::TCPStore>(host, options);
  } catch (const std::exception&) {
    fail({"cannot ", options.isServer ? "listen on " : "reach ", where, advice, ": ", current_cause()});
  }
  inspect_connection(sockets, options.port, timeout, open);
  if (options.masterListenFd) {
    open.loopback_port = options.port;
    open.hint = place.one_machine ? "; it listens on loopback only, since the launcher puts all ranks on this machine"
                                  : text({"; with MASTER_ADDR=", place.address,
                                          " it listens on loopback only, so for ranks on other machines give it this "
                                          "machine's name"});
  }
  return open;
}

/// For a job whose ranks have all joined from one machine. Until then rank 0 may have had to listen for other machines.
[[gnu::cold]] inline OpenStore move_to_loopback(const OpenStore& first, Placement place, const std::string& prefix,
                                                double timeout) {
  const char* const what = "joining the job";
  Monitor monitor(c10::make_intrusive<c10d::PrefixStore>(prefix, first.store), place.rank, place.size, timeout);
  place.address = "127.0.0.1";
  place.several_machines = false;
  if (place.rank != 0) {
    place.port = parse_number<int>(monitor.await("new port", 0, what)).value_or(0);
    if (place.port == 0) return first;
    OpenStore second = tcp_store(place, timeout);
    monitor.post(text({"moved/", place.rank}), "yes");
    return second;
  }
  if (first.loopback_port != 0) {
    monitor.post("new port", "none");
    return first;
  }
  place.port = 0;
  OpenStore second = tcp_store(place, timeout);
  monitor.post("new port", text({second.loopback_port}));
  for (int peer = 1; peer < place.size; ++peer) monitor.await(text({"moved/", peer}), peer, what);
  return second;
}

[[gnu::cold]] inline OpenStore open_store(const Placement& place, double timeout) {
  fill_standard_streams();
  if (!place.address.empty()) return tcp_store(place, timeout);
  if (place.store_descriptor < 0 && place.size == 1) return {c10::make_intrusive<AppendOnlyStore>(anonymous_file())};
  if (place.store_descriptor < 0) return job_file_store(place);
  const std::string path = Address{.process = ::getppid(), .descriptor = place.store_descriptor}.path();
  Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) fail({"cannot open the launcher's store, ", path, ": ", last_system_error()});
  return {c10::make_intrusive<AppendOnlyStore>(std::move(file))};
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
