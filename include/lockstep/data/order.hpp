// An epoch's order of samples.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "lockstep/support/hash.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A permutation of [0, size) that is computed and not stored, so any position of any data set costs the same. Resumed
/// runs depend on it, so it may never change.
class Order {
 public:
  Order(std::int64_t size, std::uint64_t seed, std::int64_t epoch, bool shuffle)
      : size_(size),
        key_(Hash().word(seed).word(epoch).value()),
        half_bits_(std::max<unsigned>(2, (std::bit_width(size_) + 1) / 2)),
        shuffle_(shuffle) {}

  /// A Feistel network permutes a power of two; repeating it until the value is in range permutes the range.
  std::int64_t operator[](std::int64_t position) const {
    if (!shuffle_) return position;
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    auto value = static_cast<std::uint64_t>(position);
    do {
      for (std::uint64_t round = 0; round < 12; ++round) {
        const std::uint64_t low = value & mask;
        value = low << half_bits_ | (((value >> half_bits_) + scramble(key_ + (round << 40U) + low)) & mask);
      }
    } while (value >= size_);
    return static_cast<std::int64_t>(value);
  }

  /// The sample drawn at `position`, given the running sums of the samples' weights.
  std::int64_t draw(std::int64_t position, const double* cumulative) const {
    // In (0, 1], so the first sum to reach it is never that of a sample without weight.
    const double uniform = static_cast<double>((Hash().word(key_).word(position).value() >> 11U) + 1) * 0x1p-53;
    return std::lower_bound(cumulative, cumulative + size_, uniform * cumulative[size_ - 1]) - cumulative;
  }

  /// For a sample's own random numbers, which are unrelated to the order and the draws.
  std::uint64_t seed_of(std::uint64_t sample) const { return Hash().word(~key_).word(sample).value(); }

 private:
  std::uint64_t size_;
  std::uint64_t key_;
  unsigned half_bits_;
  bool shuffle_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
