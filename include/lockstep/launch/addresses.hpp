// This machine's network addresses, as text.
#pragma once

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>

#include "lockstep/support/file.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Endpoint {
  std::string address = {};  // Numeric; empty if there is none.
  int port = 0;
};

[[gnu::cold]] inline Endpoint endpoint_of(const sockaddr* socket_address, socklen_t length) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const int flags = NI_NUMERICHOST | NI_NUMERICSERV;
  if (::getnameinfo(socket_address, length, host.data(), host.size(), port.data(), port.size(), flags) != 0) return {};
  std::string_view address = host.data();
  constexpr std::string_view ipv4_in_ipv6 = "::ffff:";
  if (address.starts_with(ipv4_in_ipv6)) address.remove_prefix(ipv4_in_ipv6.size());
  return {std::string(address), parse_number<int>(port.data()).value_or(0)};
}

/// One end of a connection. `ask` is getsockname or getpeername.
[[gnu::cold]] inline Endpoint endpoint_of(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  return ask(socket, address, &length) == 0 ? endpoint_of(address, length) : Endpoint{};
}

inline bool is_loopback(std::string_view host) {
  return host == "localhost" || host.starts_with("127.") || host == "::1";
}

/// Whether another machine could connect to this address.
inline bool is_external(std::string_view address) { return !address.empty() && !is_loopback(address); }

[[gnu::cold]] inline std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// The first address of `host` that belongs to this machine, as Gloo would choose it. Empty if there is none.
[[gnu::cold]] inline std::string own_address_of(const std::string& host) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &wanted, &found) != 0) return {};
  std::string address;
  for (const addrinfo* entry = found; entry && address.empty(); entry = entry->ai_next) {
    const Descriptor socket(::socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (socket && ::bind(socket.get(), entry->ai_addr, entry->ai_addrlen) == 0)
      address = endpoint_of(entry->ai_addr, entry->ai_addrlen).address;
  }
  ::freeaddrinfo(found);
  return address;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
