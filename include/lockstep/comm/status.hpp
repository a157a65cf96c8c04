// What a rank tells the others, through the store, when it has waited long or has left.
#pragma once

#include <string>
#include <vector>

#include "lockstep/comm/call_log.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// As in "0-3, 8".
[[gnu::cold]] inline std::string rank_ranges(const std::vector<int>& ranks) {
  std::string ranges;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    ranges += text({first > 0 ? ", " : "", ranks[first]});
    if (last > first) ranges += text({"-", ranks[last]});
  }
  return ranges;
}

/// A status may be old when it is read. What it says was true at one moment, and conclusions rely on no more.
///
/// It is a list of strings: the fields below in their order, and then "call signature purpose" for each unfinished
/// call.
struct Status {
  std::string group;  // The id of the group that the rank waits in. Empty if it has left.
  std::int64_t sequence = 0;
  std::string members;  // Of that group, as `rank_ranges`.
  std::string purpose;
  std::string counts;  // "id started " for each of its groups.
  Strings unfinished;

  /// Names a call in the same way on all members.
  static std::string key(const CallLog& log, const Call& call) { return text({log.id, ":", call.sequence, " "}); }

  bool known() const { return !counts.empty(); }
  bool left() const { return known() && group.empty(); }

  /// Whether the rank had yet to start the call that `waiter` waits in.
  [[gnu::cold]] bool behind(const Status& waiter) const {
    const std::size_t found = counts.find(waiter.group + " ");
    if (found == std::string::npos) return true;
    std::string_view rest = std::string_view(counts).substr(found + waiter.group.size() + 1);
    return take_number(rest) <= waiter.sequence;
  }

  [[gnu::cold]] std::vector<int> member_ranks() const {
    std::vector<int> ranks;
    for (std::string_view rest = members; !rest.empty();) {
      std::string_view range = take_until(rest, ' ');
      range = take_until(range, ',');
      const std::int64_t first = take_number(range, '-');
      const std::int64_t last = range.empty() ? first : take_number(range);
      for (std::int64_t rank = first; rank <= last; ++rank) ranks.push_back(static_cast<int>(rank));
    }
    return ranks;
  }

  [[gnu::cold]] std::string pack() const {
    return pack_strings({group, text({sequence}), members, purpose, counts}) + pack_strings(unfinished);
  }

  [[gnu::cold]] static Status unpack(std::string_view packed) {
    const Strings fields = unpack_strings(packed);
    if (fields.size() < 5) return {};
    return {fields[0], parse_number<std::int64_t>(fields[1]).value_or(0), fields[2], fields[3],
            fields[4], Strings(fields.begin() + 5, fields.end())};
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
