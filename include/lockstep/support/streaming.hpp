// Copies that go past the caches. An ordinary store first fetches the line that it overwrites, which for a block that
// is too large to stay cached is a third of the traffic.
#pragma once

#include <cstdint>
#include <cstring>

#include "lockstep/support/kernels.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Smaller blocks are better left in the cache.
inline constexpr std::size_t streaming_bytes = std::size_t{512} * 1024;

inline void store_past_cache(Lanes<float>::Vector* to, Lanes<float>::Vector value) {
#if defined(__x86_64__) && defined(__clang__)
  using Aligned = float __attribute__((vector_size(16)));
  __builtin_nontemporal_store(static_cast<Aligned>(value), reinterpret_cast<Aligned*>(to));
#elif defined(__x86_64__)
  __builtin_ia32_movntps(reinterpret_cast<float*>(to), value);
#else
  *to = value;
#endif
}

/// Copies bytes as they are, or with `Scales` floats times `factor`.
template <bool Scales = false>
void stream_into(void* to, const void* from, std::size_t bytes, float factor = 1) {
  auto* const target = static_cast<char*>(to);
  const auto* const source = static_cast<const char*>(from);
  const auto plainly = [&](std::size_t begin, std::size_t end) {
    if constexpr (Scales) {
      scale_into(reinterpret_cast<float*>(target + begin), reinterpret_cast<const float*>(source + begin),
                 (end - begin) / sizeof(float), factor, false);
    } else if (begin < end) {
      std::memcpy(target + begin, source + begin, end - begin);
    }
  };
  if (bytes < streaming_bytes) return plainly(0, bytes);

  constexpr std::size_t line = 64;
  std::size_t i = -reinterpret_cast<std::uintptr_t>(to) % line;
  plainly(0, i);
  for (; i + line <= bytes; i += line) {
    Lanes<float>::Vector values[4];  // NOLINT(modernize-avoid-c-arrays)
    std::memcpy(values, source + i, line);
    auto* const lanes = reinterpret_cast<Lanes<float>::Vector*>(target + i);
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) store_past_cache(lanes + k, Scales ? values[k] * factor : values[k]);
  }
  plainly(i, bytes);
#if defined(__x86_64__)
  __builtin_ia32_sfence();  // No other fence is sure to order these stores.
#endif
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
