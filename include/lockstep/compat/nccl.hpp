// What LibTorch's NCCL backend needs from outside, and does not check itself.
#pragma once

#include <torch/cuda.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "lockstep/support/hash.hpp"
#include "lockstep/support/text.hpp"

#if LOCKSTEP_WITH_NCCL
#include <ATen/cuda/CUDAContextLight.h>
#include <torch/csrc/cuda/nccl.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// After an error the backend sets this key, without any prefix. Every backend that sees it later ends its process.
inline constexpr const char* nccl_dump_key = "exception_dump";

/// NCCL listens on an outward interface even within one machine, and only this variable tells it otherwise.
inline void keep_nccl_on_loopback() { ::setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0); }

/// The backend's options hold a struct of NCCL's, which grows with its minor versions. We allocate them and LibTorch
/// reads them. `library` is 2^32 major + 2^16 minor + patch.
[[gnu::cold]] inline void require_nccl_header(std::uint64_t major, std::uint64_t minor, std::uint64_t library) {
  if ((major << 16U | minor) >= library >> 16U) return;
  fail({"this program was compiled with the nccl.h of NCCL ", major, ".", minor, ", but LibTorch has NCCL ",
        library >> 32U, ".", library >> 16U & 0xffffU,
        "; rebuild with LOCKSTEP_NCCL_ROOT set to that version, or set LOCKSTEP_BACKEND=gloo"});
}

#if LOCKSTEP_WITH_NCCL
static_assert(std::string_view(nccl_dump_key) == c10d::kStoreDumpKey);

inline void require_nccl_header() { require_nccl_header(NCCL_MAJOR, NCCL_MINOR, torch::cuda::nccl::version()); }
#endif

/// A name for each visible GPU, from its UUID: a scheduler may show every task another GPU under the number 0.
/// Without NCCL it does not matter whether ranks share one, and the numbers will do.
[[gnu::cold]] inline Strings visible_gpus() {
  Strings gpus;
  for (int index = 0; index < static_cast<int>(torch::cuda::device_count()); ++index) {
#if LOCKSTEP_WITH_NCCL
    const auto& uuid = at::cuda::getDeviceProperties(static_cast<c10::DeviceIndex>(index))->uuid;
    gpus.push_back(hex(Hash().bytes({uuid.bytes, sizeof uuid.bytes}).value()));
#else
    gpus.push_back(text({index}));
#endif
  }
  return gpus;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
