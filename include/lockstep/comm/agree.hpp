// Collectives on text, by which ranks compare facts and share errors. After an error from here the world still works.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <string>

#include "lockstep/comm/communicator.hpp"
#include "lockstep/comm/difference.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Every rank's number, by rank.
[[gnu::cold]] inline std::vector<std::int64_t> gather_numbers(Communicator& group, std::int64_t own,
                                                              const Label& label) {
  std::vector<std::int64_t> all(group.size());
  all[group.rank()] = own;
  group.all_reduce(at::from_blob(all.data(), {group.size()}, at::kLong), label);
  return all;
}

/// Every rank's bytes, by rank.
[[gnu::cold]] inline Strings gather_text(Communicator& group, std::string_view own, const Label& label) {
  std::vector<std::int64_t> bounds{0};
  for (const std::int64_t length : gather_numbers(group, static_cast<std::int64_t>(own.size()), label)) {
    bounds.push_back(bounds.back() + length);
  }
  std::string joined(bounds.back(), '\0');
  own.copy(joined.data() + bounds[group.rank()], own.size());
  if (!joined.empty()) group.all_gather(at::from_blob(joined.data(), {bounds.back()}, at::kByte), bounds, label);

  Strings all;
  for (int rank = 0; rank < group.size(); ++rank)
    all.push_back(joined.substr(bounds[rank], bounds[rank + 1] - bounds[rank]));
  return all;
}

/// Throws on every rank, naming the first difference, unless all ranks have the same facts.
[[gnu::cold]] inline void agree(Communicator& group, const Strings& facts, const Label& label, const char* complaint) {
  const std::string packed = pack_strings(facts);
  const auto hashes = gather_numbers(group, static_cast<std::int64_t>(Hash().bytes(packed).value()), label);
  int odd = 0;
  while (odd < group.size() && hashes[odd] == hashes[0]) ++odd;
  if (odd == group.size()) return;
  const Strings all = gather_text(group, group.rank() == 0 || group.rank() == odd ? packed : "", label);
  fail({complaint, ": ", first_difference(0, unpack_strings(all[0]), odd, unpack_strings(all[odd]))});
}

/// Runs local work on every rank. If it throws on any, it throws on all, with the lowest such rank's cause.
[[gnu::cold]] inline void run_on_all_ranks(Communicator& group, const Label& label, c10::function_ref<void()> work) {
  std::string cause;
  try {
    work();
  } catch (...) {
    cause = "." + current_cause();
  }
  const Strings causes = gather_text(group, cause, label);
  for (int rank = 0; rank < group.size(); ++rank) {
    if (causes[rank].empty()) continue;
    const bool everywhere = std::count(causes.begin(), causes.end(), causes[rank]) == group.size();
    fail({std::string_view(causes[rank]).substr(1), everywhere ? "" : text({" (on rank ", rank, ")"})});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
