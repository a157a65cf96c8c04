// A 64-bit checksum. It guards against accidents, not against forgery. Checkpoints store it, so it may never change.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// SplitMix64's finaliser: a bijection in which every input bit reaches every output bit.
constexpr std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

class Hash {
 public:
  /// A bijection of the state and of the word, so a change to any one word always shows.
  Hash& word(std::uint64_t word) {
    state_ = (std::rotl(state_, 29) ^ word) * 0x9e3779b97f4a7c15U;
    return *this;
  }

  Hash& real(double number) { return word(std::bit_cast<std::uint64_t>(number)); }

  Hash& bytes(std::string_view bytes) {
    word(bytes.size());
    std::uint64_t next = 0;
    for (; bytes.size() >= sizeof next; bytes.remove_prefix(sizeof next)) {
      std::memcpy(&next, bytes.data(), sizeof next);
      word(next);
    }
    next = 0;
    if (!bytes.empty()) std::memcpy(&next, bytes.data(), bytes.size());
    return word(next);
  }

  std::uint64_t value() const { return scramble(state_); }

 private:
  std::uint64_t state_ = 1;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
