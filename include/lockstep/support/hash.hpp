// A 64-bit hash by which ranks compare what they hold. It also keys the order of samples and is the checksum of format
// 1, so it may never change.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "lockstep/support/xxh64.hpp"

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

  Hash& bytes(std::string_view bytes) { return word(xxh64(bytes)); }

  std::uint64_t value() const { return scramble(state_); }

 private:
  std::uint64_t state_ = 1;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
