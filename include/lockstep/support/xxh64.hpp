// XXH64 with seed 0, the checksum that `xxhsum -H64` prints. It guards against accidents, not against forgery.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The value does not depend on how the bytes are divided among calls of `add`.
class Xxh64 {
 public:
  Xxh64& add(std::string_view bytes) {
    const std::size_t held = total_ % stripe;
    total_ += bytes.size();
    if (held > 0) {
      const std::size_t taken = bytes.copy(tail_ + held, stripe - held);
      if (held + taken < stripe) return *this;
      bytes.remove_prefix(taken);
      consume(tail_, stripe);
    }
    const std::size_t whole = bytes.size() / stripe * stripe;
    consume(bytes.data(), whole);  // NOLINT(bugprone-suspicious-stringview-data-usage)
    bytes.copy(tail_, stripe, whole);
    return *this;
  }

  std::uint64_t value() const {
    std::uint64_t hash = prime5;
    if (total_ >= stripe) {
      hash = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) + std::rotl(lanes_[3], 18);
      for (const std::uint64_t lane : lanes_) hash = (hash ^ mix(0, lane)) * prime1 + prime4;
    }
    hash += total_;
    const char* next = tail_;
    const char* const end = tail_ + total_ % stripe;
    for (; end - next >= 8; next += 8) hash = std::rotl(hash ^ mix(0, load(next, 8)), 27) * prime1 + prime4;
    for (; end - next >= 4; next += 4) hash = std::rotl(hash ^ (load(next, 4) * prime1), 23) * prime2 + prime3;
    for (; next < end; ++next) hash = std::rotl(hash ^ (load(next, 1) * prime5), 11) * prime1;
    hash = (hash ^ (hash >> 33U)) * prime2;
    hash = (hash ^ (hash >> 29U)) * prime3;
    return hash ^ (hash >> 32U);
  }

 private:
  static_assert(std::endian::native == std::endian::little, "lockstep: files are little-endian, and this CPU is not.");
  static constexpr std::size_t stripe = 32;
  static constexpr std::uint64_t prime1 = 0x9e3779b185ebca87U;
  static constexpr std::uint64_t prime2 = 0xc2b2ae3d27d4eb4fU;
  static constexpr std::uint64_t prime3 = 0x165667b19e3779f9U;
  static constexpr std::uint64_t prime4 = 0x85ebca77c2b2ae63U;
  static constexpr std::uint64_t prime5 = 0x27d4eb2f165667c5U;

  [[gnu::always_inline]] static std::uint64_t load(const char* from, std::size_t bytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, from, bytes);
    return word;
  }

  [[gnu::always_inline]] static std::uint64_t mix(std::uint64_t lane, std::uint64_t word) {
    lane += word * prime2;
    return ((lane << 31U) | (lane >> 33U)) * prime1;
  }

  /// The lanes are copied to locals, since stores to members could alias the input and would stay in memory.
  [[gnu::hot, gnu::noinline]] void consume(const char* from, std::size_t bytes) {
    std::uint64_t a = lanes_[0], b = lanes_[1], c = lanes_[2], d = lanes_[3];
    for (std::size_t at = 0; at < bytes; at += stripe) {
      a = mix(a, load(from + at, 8));
      b = mix(b, load(from + at + 8, 8));
      c = mix(c, load(from + at + 16, 8));
      d = mix(d, load(from + at + 24, 8));
    }
    lanes_[0] = a;
    lanes_[1] = b;
    lanes_[2] = c;
    lanes_[3] = d;
  }

  std::uint64_t lanes_[4] = {prime1 + prime2, prime2, 0, 0 - prime1};
  std::uint64_t total_ = 0;
  char tail_[stripe] = {};
};

inline std::uint64_t xxh64(std::string_view bytes) { return Xxh64().add(bytes).value(); }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
