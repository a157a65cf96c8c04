// The manifest, which says what files make up a checkpoint. docs/checkpoint-format.md has the layout.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "lockstep/checkpoint/field_parser.hpp"
#include "lockstep/checkpoint/format1_checksum.hpp"
#include "lockstep/checkpoint/summary.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::int64_t checkpoint_version = 2;

/// The sections that equal ranks store only once.
inline constexpr std::array<const char*, 3> shared_sections{"model/", "optimizer/", "policies/"};
enum SharedSection : std::uint8_t { model_section, optimizer_section, policies_section };
inline constexpr const char* rank_section = "rank/";
inline constexpr const char* local_buffers_section = "buffers/";
inline constexpr const char* aliases_section = "aliases/";
inline constexpr const char* extra_section = "extra/";

/// Where a section of the member with this position starts, in a part's names.
inline std::string section_prefix(std::size_t member, const char* section) {
  return member == 0 ? section : text({member, "/", section});
}

struct Manifest {
  /// One rank's file.
  struct Part {
    std::int64_t bytes = 0;
    std::string checksum = {};
  };

  /// For each shared section, the rank whose part holds it.
  using Owners = std::array<int, shared_sections.size()>;

  /// A trainer or a module. The first is the trainer that saved, and has no name.
  struct Member {
    std::string name = {};
    CheckpointSummary summary = {};
    std::vector<Owners> owners = {};  // By rank.

    /// Whether all ranks have rank 0's model and policies, and the optimizer's state of the first with their shard.
    bool has_one_replica() const {
      for (std::size_t rank = 0; rank < owners.size(); ++rank) {
        const int first_with_shard = owners[rank % summary.shard_size][optimizer_section];
        if (owners[rank] != Owners{0, first_with_shard, 0}) return false;
      }
      return true;
    }
  };

  static constexpr const char* file = "checkpoint.lockstep";

  std::int64_t version = checkpoint_version;
  std::string generation;  // In the names of the parts, so that a save never touches the last one's.
  std::string writer;      // Stays the same over the saves of one job to one folder.
  std::vector<Part> parts;
  std::vector<Member> members;

  std::string part_file(std::size_t rank) const { return text({"part-", generation, "-", rank, ".zip"}); }

  /// Always in the newest format.
  [[gnu::cold]] std::string print() const {
    std::string out = text(
        {magic, checkpoint_version, "\ngeneration ", generation, "\nwriter ", writer, "\nranks ", parts.size(), "\n"});
    for (const Part& part : parts) out += text({"part ", part.bytes, " ", part.checksum, "\n"});
    for (const auto& [name, summary, owners] : members) {
      out += text({"member ", name.size(), ":", name, "\nsteps ", summary.steps, "\ngroup_size ", summary.group_size,
                   "\nshard_size ", summary.shard_size, "\noptimizer ", summary.optimizer.size(), ":",
                   summary.optimizer, "\n"});
      for (const Owners& owner : owners) out += text({"owners ", owner[0], " ", owner[1], " ", owner[2], "\n"});
    }
    return out + seal(out, checkpoint_version);
  }

  /// The last line.
  static std::string seal(std::string_view body, std::int64_t version) {
    return text({"checksum ", hex(version == 1 ? Format1Checksum().add(body).value() : xxh64(body)), "\n"});
  }

  [[gnu::cold]] static Manifest parse(std::string_view content) {
    if (!content.starts_with(magic)) fail({"it is not a lockstep checkpoint"});
    if (content.size() > max_metadata_bytes) fail({"it is larger than ", max_metadata_bytes, " bytes"});
    Manifest manifest;
    manifest.version = FieldParser(content.substr(magic.size())).number('\n', 1, most, "format version");
    if (manifest.version > checkpoint_version) {
      fail({"it has format version ", manifest.version, ", and this lockstep reads up to ", checkpoint_version,
            "; upgrade lockstep"});
    }
    const std::string_view body = content.substr(0, content.size() - std::min(content.size(), seal("", 1).size()));
    if (content.substr(body.size()) != seal(body, manifest.version))
      fail({"its checksum is wrong, so it was cut short or altered"});

    FieldParser fields(body);
    fields.word('\n');
    fields.expect("generation");
    manifest.generation = fields.hex_digits('\n');
    if (manifest.version == 1) {
      manifest.parse_format_1(fields);
    } else {
      manifest.parse_format_2(fields);
    }
    return manifest;
  }

 private:
  static constexpr std::string_view magic = "lockstep checkpoint ";
  static constexpr std::int64_t most = std::int64_t{1} << 62;
  static constexpr std::int64_t most_ranks = 65536;

  static Owners parse_owners(FieldParser& fields, std::int64_t rank, char end) {
    Owners owners{};
    for (std::size_t i = 0; i < owners.size(); ++i)
      owners[i] = static_cast<int>(fields.number(i + 1 < owners.size() ? ' ' : end, 0, rank, "owner of a section"));
    return owners;
  }

  [[gnu::cold]] void parse_format_2(FieldParser& fields) {
    fields.expect("writer");
    writer = fields.hex_digits('\n');
    const std::int64_t ranks = fields.field("ranks", 1, most_ranks);
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      fields.expect("part");
      parts.push_back({fields.number(' ', 0, most, "size of a part"), fields.hex_digits('\n')});
    }
    while (members.empty() || !fields.empty()) {
      auto& [name, summary, owners] = members.emplace_back(Member{});
      fields.expect("member");
      name = fields.counted();
      summary.steps = fields.field("steps", 0, most);
      summary.group_size = fields.field("group_size", 1, ranks);
      summary.shard_size = fields.field("shard_size", 1, ranks);
      if (ranks % summary.shard_size != 0) fail({"its shard_size does not divide its ", ranks, " ranks"});
      fields.expect("optimizer");
      summary.optimizer = fields.counted();
      for (std::int64_t rank = 0; rank < ranks; ++rank) {
        fields.expect("owners");
        owners.push_back(parse_owners(fields, rank, '\n'));
      }
    }
  }

  [[gnu::cold]] void parse_format_1(FieldParser& fields) {
    writer = generation;
    auto& [name, summary, owners] = members.emplace_back(Member{});
    summary.steps = fields.field("steps", 0, most);
    const std::int64_t ranks = fields.field("ranks", 1, most_ranks);
    summary.group_size = fields.field("group_size", 1, ranks);
    summary.shard_size = fields.field("sharded", 0, 1) == 1 ? ranks : 1;
    fields.expect("optimizer");
    summary.optimizer = fields.counted();
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      fields.expect("part");
      const std::int64_t bytes = fields.number(' ', 0, most, "size of a part");
      owners.push_back(parse_owners(fields, rank, ' '));
      parts.push_back({bytes, fields.hex_digits('\n')});
    }
    if (!fields.empty()) fail({"it goes on past its last part"});
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
