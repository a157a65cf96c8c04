// A checkpoint's parts as one rank can make them alone: from its replica, and from what each rank has told it.
#pragma once

#include <string>
#include <vector>

#include "lockstep/checkpoint/selection.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// An index, and then the records. The tensors are on the CPU.
[[gnu::cold]] inline std::string pack_values(const Values& values) {
  std::string records;
  for (const auto& [name, value] : values) records += bytes_of(to_record(value));
  return pack_strings({index_of_part(values), records});
}

[[gnu::cold]] inline Values unpack_values(std::string_view packed) {
  const Strings fields = unpack_strings(packed);
  std::string_view records = fields[1];
  Values values;
  for (const IndexEntry& entry : parse_index(fields[0])) {
    const at::Tensor record = from_bytes(records, entry.sizes, record_type(entry.type).value());
    records.remove_prefix(record.nbytes());
    values[entry.name] = from_record(entry.type, record);
  }
  return values;
}

/// It takes all replicas to be equal, and holds the live tensors.
class LoneSave {
 public:
  /// `own` has the names of this rank's values that are not every rank's.
  [[gnu::cold]] LoneSave(const CheckpointMembers& members, bool omit_frozen, int ranks, const std::string& generation,
                         const Values& own) {
    manifest_.generation = manifest_.writer = generation;
    manifest_.parts.assign(ranks, {.checksum = hex(0)});
    for (std::size_t position = 0; position < members.size(); ++position) {
      const MemberState& state = states_.emplace_back(members[position], position, omit_frozen);
      Manifest::Member& member =
          manifest_.members.emplace_back(Manifest::Member{members[position].name, state.summary});
      for (int rank = 0; rank < ranks; ++rank)
        member.owners.push_back({0, static_cast<int>(rank % state.summary.shard_size), 0});
      add_with_prefix(in_every_part_, "", state.of_rank);
    }
    for (const auto& [name, value] : own) in_every_part_.erase(name);
  }

  /// Without the parts' sizes and checksums.
  const Manifest& manifest() const { return manifest_; }

  /// For a rank that has this rank's shards.
  [[gnu::cold]] Values part_of(int rank, Values its_own) const {
    add_with_prefix(its_own, "", in_every_part_);
    for (std::size_t position = 0; position < states_.size(); ++position) {
      for (std::size_t section = 0; section < shared_sections.size(); ++section) {
        if (manifest_.members[position].owners[rank][section] != rank) continue;
        add_with_prefix(its_own, "", states_[position].shared[section]);
      }
    }
    return its_own;
  }

 private:
  Manifest manifest_;
  std::vector<MemberState> states_;
  Values in_every_part_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
