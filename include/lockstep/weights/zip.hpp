// The records of an uncompressed zip archive. LibTorch's own reader neither checks nor reveals their CRCs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>

#include "lockstep/weights/stored.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// Zip's CRC-32, eight bytes at a time.
class Crc32 {
 public:
  Crc32() {
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t crc = byte;
      for (auto& table : tables_) {
        for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0xedb88320 : 0);
        table[byte] = crc;
      }
    }
  }

  std::uint32_t operator()(std::string_view bytes) const {
    std::uint32_t crc = ~0U;
    const char* next = bytes.data();
    for (std::size_t words = bytes.size() / 8; words > 0; --words, next += 8) {
      std::uint64_t word = 0;
      std::memcpy(&word, next, 8);
      word ^= crc;
      crc = tables_[7][word & 255] ^ tables_[6][word >> 8 & 255] ^ tables_[5][word >> 16 & 255] ^
            tables_[4][word >> 24 & 255] ^ tables_[3][word >> 32 & 255] ^ tables_[2][word >> 40 & 255] ^
            tables_[1][word >> 48 & 255] ^ tables_[0][word >> 56];
    }
    for (const char byte : bytes.substr(bytes.size() / 8 * 8)) crc = (crc >> 8) ^ tables_[0][(crc ^ byte) & 255];
    return ~crc;
  }

 private:
  std::uint32_t tables_[8][256] = {};
};

using Records = std::map<std::string_view, std::string_view>;

inline constexpr std::string_view zip_magic = "PK\3\4";

struct ZipEntry {
  std::string_view name, contents;
  std::uint64_t crc = 0;
};

inline std::string_view zip_directory(std::string_view file) {
  const std::size_t end = file.rfind("PK\5\6");
  check_intact(end != std::string_view::npos && file.size() - end >= 22, "it ends too early");
  const bool zip64 = end >= 20 && file.substr(end - 20).starts_with("PK\6\7");
  Cursor in(file, zip64 ? Cursor(file, end - 12).number(8) : end);
  in.take(zip64 ? 40 : 12);
  const std::uint64_t size = in.number(zip64 ? 8 : 4);
  return Cursor(file, in.number(zip64 ? 8 : 4)).take(size);
}

/// Consumes one entry of the directory.
inline ZipEntry zip_entry(Cursor& directory, std::string_view file) {
  const std::string_view fixed = directory.take(46);
  const auto field = [&](std::size_t offset, std::size_t width) { return Cursor(fixed, offset).number(width); };
  check_intact(fixed.starts_with("PK\1\2"), "its zip directory is malformed");
  const std::string_view name = directory.take(field(28, 2));
  Cursor extras(directory.take(field(30, 2)));
  directory.take(field(32, 2));
  if (name.ends_with(".py")) fail({"it is a TorchScript archive; load it with torch::jit::load or torch::load"});
  if (field(10, 2) != 0) fail({"it is a compressed zip archive, which torch.save does not write; unpack it first"});

  // Numbers that do not fit in 32 bits are in an extra field, in this order.
  std::uint64_t size = field(24, 4), packed_size = field(20, 4), start = field(42, 4);
  while (extras.rest().size() >= 4) {
    const bool zip64 = extras.number(2) == 1;
    Cursor extra(extras.take(extras.number(2)));
    for (std::uint64_t* number : {&size, &packed_size, &start}) {
      if (zip64 && *number == 0xffffffff) *number = extra.number(8);
    }
  }

  Cursor local(file, start);
  check_intact(local.take(26).starts_with(zip_magic), "its zip directory points at no record");
  const std::uint64_t name_size = local.number(2), extras_size = local.number(2);
  check_intact(local.take(name_size) == name && size == packed_size, "its zip directory contradicts a record");
  local.take(extras_size);
  return {name, local.take(size), field(16, 4)};
}

/// Checks every record, and names it without the folder that torch.save puts them all in.
inline Records unzip(std::string_view file) {
  const Crc32 crc32;
  Records records;
  std::size_t total = 0;
  bool has_crcs = false;  // torch.serialization.set_crc32_options(False) leaves them all zero.
  std::string_view mismatch;
  for (Cursor directory(zip_directory(file)); !directory.rest().empty();) {
    const ZipEntry entry = zip_entry(directory, file);
    total += entry.contents.size();
    check_intact(total <= file.size(), "its zip records overlap");
    has_crcs = has_crcs || entry.crc != 0;
    if (crc32(entry.contents) != entry.crc) mismatch = entry.name;
    records[entry.name.substr(entry.name.find('/') + 1)] = entry.contents;
  }
  if (has_crcs && !mismatch.empty()) fail({"it is damaged: the checksum of ", mismatch, " is wrong"});
  return records;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
