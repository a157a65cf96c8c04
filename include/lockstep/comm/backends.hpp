// Making c10d's Gloo and NCCL backends.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "lockstep/comm/c10d.hpp"

#if LOCKSTEP_WITH_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#endif
#if LOCKSTEP_WITH_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A store for one backend. All members meet first, since a backend's own waits cannot be interrupted by a failure.
[[gnu::cold]] inline StorePointer meet_for(const char* backend, Watch& watch, Block block) {
  const std::string key = text({backend, "/", block.first, "+", block.size, "/"});
  watch.post(text({key, watch.rank()}), "here");
  for (int peer = block.first; peer < block.first + block.size; ++peer)
    watch.await(text({key, peer}), peer, "connecting");
  return c10::make_intrusive<c10d::PrefixStore>(key, watch.store());
}

/// A backend's own timeout is only a last resort: ours comes first, and explains more.
inline std::chrono::milliseconds last_resort(const Watch& watch) { return milliseconds(watch.timeout() + 30); }

#if LOCKSTEP_WITH_GLOO

/// Gloo pairs operations by a counter, and so would add up whatever two ranks send. With a hash of the label in that
/// counter, different operations never pair, at no cost in messages.
struct GlooCounter : c10d::ProcessGroupGloo {
  static void set(c10d::Backend& backend, std::uint32_t tag) {
    static_cast<c10d::ProcessGroupGloo&>(backend).*(&GlooCounter::collectiveCounter_) = tag;
  }
};

[[gnu::cold]] inline std::unique_ptr<Transport> connect_gloo(Watch& watch, Block block, bool loopback) {
  using Gloo = c10d::ProcessGroupGloo;
  c10::intrusive_ptr<Gloo::Options> options;
  try {
    options = loopback ? Gloo::Options::create(last_resort(watch)) : Gloo::Options::create_default(last_resort(watch));
    if (loopback) options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  } catch (const std::exception&) {
    watch.fail_job(text(
        {"rank ", watch.rank(), " has no network interface for Gloo; check GLOO_SOCKET_IFNAME: ", current_cause()}));
  }
  auto gloo =
      c10::make_intrusive<Gloo>(meet_for("gloo", watch, block), watch.rank() - block.first, block.size, options);
  return std::make_unique<C10dTransport>(
      std::move(gloo), C10dTransport::Manner{.tag = GlooCounter::set, .scatters = false}, watch, block);
}

#else

inline std::unique_ptr<Transport> connect_gloo(Watch&, Block, bool) {
  fail(
      {"this job needs Gloo, and this build has none; link the CMake target lockstep::lockstep, with a LibTorch that "
       "has it"});
}

#endif
#if LOCKSTEP_WITH_NCCL

[[gnu::cold]] inline std::unique_ptr<Transport> connect_nccl(Watch& watch, Block block, at::Device device) {
  auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = last_resort(watch);
  options->group_name = text({"lockstep-", block.first, "+", block.size});
  for (int rank = block.first; rank < block.first + block.size; ++rank) options->global_ranks_in_group.push_back(rank);
  auto nccl = c10::make_intrusive<c10d::ProcessGroupNCCL>(meet_for("nccl", watch, block), watch.rank() - block.first,
                                                          block.size, options);
  return std::make_unique<C10dTransport>(std::move(nccl), C10dTransport::Manner{.stream_device = device}, watch, block);
}

#else

inline std::unique_ptr<Transport> connect_nccl(Watch&, Block, at::Device) { fail({"this build has no NCCL"}); }

#endif

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
