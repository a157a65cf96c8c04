// A plan: what a step does, in order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

enum class Op : std::uint8_t {
  set_rate,
  keep_buffers,
  anchor,
  probe,
  perturb,
  sweep,
  sweep_each,
  restore,
  normalise,
  measure,
  adapt_scale,
  skip_non_finite,
  clip,
  before_update,
  vote,
  update,
  hand_out,
  average,
  outer_step,
  tick,
  next_rate,
  after_step,
};
inline constexpr std::size_t op_count = static_cast<std::size_t>(Op::after_step) + 1;

/// Who takes part. `sharing` is the ranks of this step's last sweep.
enum class Scope : std::uint8_t { rank, group, sharing, world };

enum class When : std::uint8_t { always, in_warmup, after_warmup, unless_skipped, round_end };

struct Entry {
  Op op = Op::tick;
  Scope scope = Scope::rank;
  When when = When::always;

  constexpr bool operator==(const Entry&) const = default;
};

/// All that decides which entries run. The ranks that an entry involves always agree on it.
struct Regime {
  bool warmup = false;
  bool skipped = false;
  bool round_end = false;

  constexpr bool runs(When when) const {
    switch (when) {
      case When::in_warmup:
        return warmup;
      case When::after_warmup:
        return !warmup;
      case When::unless_skipped:
        return !skipped;
      case When::round_end:
        return round_end;
      default:
        return true;
    }
  }
};

class Plan {
 public:
  constexpr void add(Entry entry) { entries_.at(size_++) = entry; }

  constexpr std::size_t size() const { return size_; }
  constexpr const Entry& operator[](std::size_t index) const { return entries_[index]; }
  constexpr const Entry* begin() const { return entries_.data(); }
  constexpr const Entry* end() const { return entries_.data() + size_; }

 private:
  std::array<Entry, 32> entries_{};
  std::size_t size_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
