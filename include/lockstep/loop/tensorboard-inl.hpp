// An event file is a list of records, each holding one protocol buffer. These are the fields that we write:
//
//   record   = length (8 bytes), masked CRC of the length (4), Event, masked CRC of the Event (4); little-endian
//   Event    = 1: wall_time (double), 2: step, and one of 3: file_version, 5: Summary, 7: SessionLog
//   Summary  = 1: Value, repeated
//   Value    = 1: tag, 2: simple_value (float)
//   SessionLog = 1: status, where 1 is START
#pragma once

#include <bit>
#include <chrono>

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/scores.hpp"
#include "lockstep/loop/tensorboard.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail::tfevents {

inline std::string little_endian(std::uint64_t number, int bytes) {
  std::string out;
  for (; bytes > 0; --bytes, number >>= 8U) out += static_cast<char>(number & 0xffU);
  return out;
}

inline std::string varint(std::uint64_t number) {
  std::string out;
  for (; number >= 0x80; number >>= 7U) out += static_cast<char>(number | 0x80U);
  return out + static_cast<char>(number);
}

// A field starts with its number and, in the low three bits, its wire type.

inline std::string integer_field(unsigned field, std::int64_t value) { return varint(field << 3U) + varint(value); }

inline std::string double_field(unsigned field, double value) {
  return varint(field << 3U | 1U) + little_endian(std::bit_cast<std::uint64_t>(value), 8);
}

inline std::string bytes_field(unsigned field, const std::string& bytes) {
  return varint(field << 3U | 2U) + varint(bytes.size()) + bytes;
}

inline std::string float_field(unsigned field, float value) {
  return varint(field << 3U | 5U) + little_endian(std::bit_cast<std::uint32_t>(value), 4);
}

/// CRC-32C, rotated and offset as the format asks. Records are short, so it goes bit by bit.
inline std::string masked_crc(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1U ^ ((crc & 1U) != 0 ? 0x82f63b78U : 0);
  }
  return little_endian(std::rotr(~crc, 15) + 0xa282ead8U, 4);
}

inline double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

inline std::string record(std::int64_t step, const std::string& content) {
  const std::string event = double_field(1, wall_time()) + integer_field(2, step) + content;
  const std::string length = little_endian(event.size(), 8);
  return length + masked_crc(length) + event + masked_crc(event);
}

/// TensorBoard reads a folder's files in the order of their names, so the new one comes last whatever the clock says.
inline std::string next_file(const std::string& folder) {
  constexpr std::string_view prefix = "events.out.tfevents.";
  auto seconds = static_cast<std::int64_t>(wall_time());
  for (const std::string& name : names_in(folder)) {
    if (!name.starts_with(prefix)) continue;
    std::string_view rest = std::string_view(name).substr(prefix.size(), 11);
    seconds = std::max(seconds, take_number(rest, '.') + 1);
  }
  return text({folder, "/", prefix, seconds, ".lockstep.", hex(nonce())});
}

}  // namespace detail::tfevents

LOCKSTEP_INLINE TensorBoardLog::TensorBoardLog(const World& world, const std::string& folder, std::int64_t steps) {
  namespace events = detail::tfevents;
  if (folder.empty()) detail::fail({"a TensorBoardLog needs the path of a folder, and this one is empty"});
  if (world.rank() != 0) return;
  detail::make_folders(folder);
  file_.emplace(events::next_file(folder), O_WRONLY | O_CREAT | O_EXCL);
  // At a START, TensorBoard forgets what it has read for that step and later ones.
  file_->write(events::record(0, events::bytes_field(3, "brain.Event:2")) +
               events::record(steps + 1, events::bytes_field(7, events::integer_field(1, 1))));
}

LOCKSTEP_INLINE void TensorBoardLog::write(std::int64_t steps, const StepResult& result,
                                           const std::map<std::string, double>& more) {
  namespace events = detail::tfevents;
  using detail::add_scalar, detail::printable;
  if (!file_) return;
  std::map<std::string, double> scalars;
  if (result.loss.defined()) scalars["loss"] = result.loss.item<double>();
  if (result.grad_norm.defined()) scalars["grad_norm"] = result.grad_norm.item<double>();
  for (const auto& [name, value] : result.metrics)
    add_scalar(scalars, "metrics/" + printable(name), value.item<double>());
  for (const auto& [name, value] : more) add_scalar(scalars, printable(name), value);

  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary += events::bytes_field(1, events::bytes_field(1, tag) + events::float_field(2, static_cast<float>(value)));
  file_->write(events::record(steps, events::bytes_field(5, summary)));
}

}}  // namespace lockstep::LOCKSTEP_ABI
