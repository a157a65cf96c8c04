// Making c10d's Gloo and NCCL backends.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "lockstep/comm/c10d/transport.hpp"
#include "lockstep/compat/gloo_tags.hpp"
#include "lockstep/compat/nccl.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A store for one backend. All members meet first, since a backend's own waits cannot be interrupted by a failure.
[[gnu::cold]] inline StorePointer store_for(const char* backend, Monitor& monitor, const CallLog& log) {
  const std::string key = text({backend, "/", log.id, "/"});
  monitor.post(text({key, monitor.rank()}), "here");
  for (const int peer : log.ranks) monitor.await(text({key, peer}), peer, "connecting");
  return c10::make_intrusive<c10d::PrefixStore>(key, monitor.store());
}

#if LOCKSTEP_WITH_GLOO

/// Without an `address`, Gloo goes by GLOO_SOCKET_IFNAME or else by the host's name.
[[gnu::cold]] inline std::unique_ptr<Transport> connect_gloo(Monitor& monitor, CallLog& log,
                                                             const std::string& address) {
  using Gloo = c10d::ProcessGroupGloo;
  c10::intrusive_ptr<Gloo::Options> options;
  try {
    // All members have just met. If one fails to connect, the others cannot see that from inside Gloo.
    const auto timeout = std::min(monitor.last_resort(), milliseconds(60.0 + log.size()));
    options = address.empty() ? Gloo::Options::create_default(timeout) : Gloo::Options::create(timeout);
    if (!address.empty()) options->devices.push_back(Gloo::createDeviceForHostname(address));
  } catch (const std::exception&) {
    monitor.fail_job(text(
        {"rank ", monitor.rank(), " has no network interface for Gloo; check GLOO_SOCKET_IFNAME: ", current_cause()}));
  }
  auto gloo = c10::make_intrusive<Gloo>(store_for("gloo", monitor, log), log.own, log.size(), options);
  // Once connected, only our timeout applies. Gloo's would count the time before a wait, and that of a suspension.
  gloo->setTimeout(std::chrono::hours(24 * 365));
  return std::make_unique<C10dTransport>(std::move(gloo), BackendTraits{.tag = GlooTags::set_next, .scatters = false},
                                         monitor, log);
}

#else

inline std::unique_ptr<Transport> connect_gloo(Monitor&, CallLog&, const std::string&) {
  fail(
      {"this job needs Gloo, and this build has none; link the CMake target lockstep::lockstep, with a LibTorch that "
       "has it"});
}

#endif
#if LOCKSTEP_WITH_NCCL

[[gnu::cold]] inline std::unique_ptr<Transport> connect_nccl(Monitor& monitor, CallLog& log, at::Device device) {
  require_nccl_header();
  auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = monitor.last_resort();
  options->group_name = "lockstep-" + log.id;
  for (const int rank : log.ranks) options->global_ranks_in_group.push_back(rank);
  auto nccl =
      c10::make_intrusive<c10d::ProcessGroupNCCL>(store_for("nccl", monitor, log), log.own, log.size(), options);
  return std::make_unique<C10dTransport>(std::move(nccl), BackendTraits{.stream_device = device}, monitor, log);
}

#else

inline std::unique_ptr<Transport> connect_nccl(Monitor&, CallLog&, at::Device) { fail({"this build has no NCCL"}); }

#endif

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
