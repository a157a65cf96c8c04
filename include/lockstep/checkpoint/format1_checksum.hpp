// The checksum of format 1, which is only read. It misses some pairs of flipped bits.
#pragma once

#include "lockstep/support/hash.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Format1Checksum {
 public:
  /// A part is added in blocks of this size, and a manifest at once.
  static constexpr std::size_t block_bytes = std::size_t{1} << 20U;

  Format1Checksum& add(std::string_view block) {
    hash_.word(block.size());
    std::uint64_t word = 0;
    for (; block.size() >= sizeof word; block.remove_prefix(sizeof word)) {
      std::memcpy(&word, block.data(), sizeof word);
      hash_.word(word);
    }
    word = 0;
    if (!block.empty()) std::memcpy(&word, block.data(), block.size());
    hash_.word(word);
    return *this;
  }

  std::uint64_t value() const { return hash_.value(); }

 private:
  Hash hash_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
