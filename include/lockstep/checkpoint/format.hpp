// The two kinds of metadata in a checkpoint: its manifest, and each part's index. docs/checkpoints.md has the layout.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/launch/environment.hpp"
#include "lockstep/support/hash.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::int64_t checkpoint_version = 1;
inline constexpr std::size_t max_manifest_bytes = std::size_t{8} << 20U;
inline constexpr std::size_t max_index_bytes = std::size_t{64} << 20U;
inline constexpr std::size_t max_index_entries = 1'000'000;
inline constexpr std::int64_t max_dimensions = 64;

/// The sections that equal ranks store only once.
inline constexpr std::array<const char*, 3> shared_sections{"model/", "optimizer/", "policies/"};
enum Section : std::uint8_t { model_section, optimizer_section, policies_section };

/// Takes fields off the front of untrusted text.
class FieldParser {
 public:
  explicit FieldParser(std::string_view rest) : rest_(rest) {}
  bool empty() const { return rest_.empty(); }

  std::string_view word(char separator) {
    if (rest_.find(separator) == std::string_view::npos) fail({"it ends early"});
    return take_until(rest_, separator);
  }

  void expect(std::string_view key) {
    if (word(' ') != key) fail({"it lacks the field '", key, "'"});
  }

  std::int64_t number(char separator, std::int64_t least, std::int64_t most, const char* what) {
    const auto value = parse_number<std::int64_t>(word(separator));
    if (!value || *value < least || *value > most) fail({"its ", what, " is not a number from ", least, " to ", most});
    return *value;
  }

  std::int64_t field(const char* key, std::int64_t least, std::int64_t most) {
    expect(key);
    return number('\n', least, most, key);
  }

  std::string hex_digits(char separator) {
    const std::string_view digits = word(separator);
    if (digits.size() != 16 || digits.find_first_not_of("0123456789abcdef") != std::string_view::npos)
      fail({"it has a malformed checksum or name"});
    return std::string(digits);
  }

  /// Any bytes, after their length and before a newline.
  std::string counted() {
    const auto length = static_cast<std::size_t>(number(':', 0, max_index_bytes, "length of a name"));
    if (length >= rest_.size() || rest_[length] != '\n') fail({"it ends early"});
    std::string bytes(rest_.substr(0, length));
    rest_.remove_prefix(length + 1);
    return bytes;
  }

 private:
  std::string_view rest_;
};

struct Manifest {
  struct Part {
    std::int64_t bytes = 0;
    std::string checksum;
    std::array<int, shared_sections.size()> owners{};  // The parts that hold this rank's shared sections.
  };

  static constexpr const char* file = "checkpoint.lockstep";

  std::string generation;  // In the names of the parts, so that a save never touches the last one's.
  std::int64_t steps = 0;
  std::int64_t group_size = 1;  // Ranks in blocks of this size have the same weights and optimizer.
  bool sharded = false;
  std::string optimizer;
  std::vector<Part> parts;

  std::string part_file(std::size_t rank) const { return text({"part-", generation, "-", rank, ".zip"}); }

  [[gnu::cold]] std::string print() const {
    std::string out = text({"lockstep checkpoint ", checkpoint_version, "\ngeneration ", generation, "\nsteps ", steps,
                            "\nranks ", parts.size(), "\ngroup_size ", group_size, "\nsharded ", sharded ? 1 : 0,
                            "\noptimizer ", optimizer.size(), ":", optimizer, "\n"});
    for (const Part& part : parts) {
      out += text({"part ", part.bytes, " ", part.owners[0], " ", part.owners[1], " ", part.owners[2], " ",
                   part.checksum, "\n"});
    }
    return out + seal(out);
  }

  static std::string seal(std::string_view body) { return text({"checksum ", hex(Hash().bytes(body).value()), "\n"}); }

  [[gnu::cold]] static Manifest parse(std::string_view content) {
    constexpr std::string_view magic = "lockstep checkpoint ";
    constexpr std::int64_t most = std::int64_t{1} << 62;
    if (!content.starts_with(magic)) fail({"it is not a lockstep checkpoint"});
    if (content.size() > max_manifest_bytes) fail({"it is larger than ", max_manifest_bytes, " bytes"});
    const std::int64_t version = FieldParser(content.substr(magic.size())).number('\n', 1, most, "format version");
    if (version > checkpoint_version) {
      fail({"it has format version ", version, ", and this lockstep reads up to ", checkpoint_version,
            "; upgrade lockstep"});
    }
    const std::string_view body = content.substr(0, content.size() - std::min(content.size(), seal("").size()));
    if (content.substr(body.size()) != seal(body)) fail({"its checksum is wrong, so it was cut short or altered"});

    FieldParser fields(body);
    fields.word('\n');
    Manifest manifest;
    fields.expect("generation");
    manifest.generation = fields.hex_digits('\n');
    manifest.steps = fields.field("steps", 0, most);
    const std::int64_t ranks = fields.field("ranks", 1, max_ranks);
    manifest.group_size = fields.field("group_size", 1, ranks);
    manifest.sharded = fields.field("sharded", 0, 1) == 1;
    fields.expect("optimizer");
    manifest.optimizer = fields.counted();
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      Part& part = manifest.parts.emplace_back();
      fields.expect("part");
      part.bytes = fields.number(' ', 0, most, "size of a part");
      for (int& owner : part.owners) owner = static_cast<int>(fields.number(' ', 0, rank, "owner of a section"));
      part.checksum = fields.hex_digits('\n');
    }
    if (!fields.empty()) fail({"it goes on past its last part"});
    return manifest;
  }
};

/// What one record of a part holds. Tensors are stored contiguously, so there are no strides to distrust.
struct IndexEntry {
  std::string name;
  std::string type;
  std::vector<std::int64_t> sizes;
  std::int64_t elements = 1;
};

[[gnu::cold]] inline std::string print_index(const std::vector<IndexEntry>& entries) {
  std::string out;
  for (const IndexEntry& entry : entries) {
    out += text({entry.type, " ", entry.sizes.size(), " "});
    for (const std::int64_t size : entry.sizes) out += text({size, " "});
    out += text({entry.name.size(), ":", entry.name, "\n"});
  }
  if (out.size() > max_index_bytes || entries.size() > max_index_entries)
    fail({"a checkpoint cannot hold ", entries.size(), " values with such names"});
  return out;
}

[[gnu::cold]] inline std::vector<IndexEntry> parse_index(std::string_view content) {
  constexpr std::int64_t most = std::int64_t{1} << 56;
  std::vector<IndexEntry> entries;
  for (FieldParser fields(content); !fields.empty();) {
    if (entries.size() == max_index_entries) fail({"it has more than ", max_index_entries, " values"});
    IndexEntry& entry = entries.emplace_back();
    entry.type = fields.word(' ');
    std::int64_t extent = 1;  // Without the zeros, since strides must not overflow either.
    for (std::int64_t left = fields.number(' ', 0, max_dimensions, "number of dimensions"); left > 0; --left) {
      entry.sizes.push_back(fields.number(' ', 0, most / extent, "size of a tensor"));
      extent *= std::max<std::int64_t>(entry.sizes.back(), 1);
      entry.elements *= entry.sizes.back();
    }
    entry.name = fields.counted();
  }
  return entries;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
