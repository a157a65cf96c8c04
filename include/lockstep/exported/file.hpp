// Reads the file that lockstep_export/file.py writes:
//
//   "lockstep exported 1\n" | the manifest | each tensor of the state | each AOTInductor package
//
// After the first line, each part is a record: its length in 8 bytes, its CRC-32 in 4, and its bytes. The manifest is a
// row of values, each followed by a space: a number in decimal, a text as LENGTH:BYTES, a list as its length and then
// its items. ExportedModule's constructor and `read_program` take them in order.
#pragma once

#include <sys/stat.h>
#include <sys/utsname.h>
#include <torch/version.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/exported/program.hpp"
#include "lockstep/support/cores.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/weights/zip.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

class RecordReader {
 public:
  explicit RecordReader(const std::string& path) : file_(path, O_RDONLY) {
    const std::string_view expected = "lockstep exported 1\n";
    const std::string start = file_.contents(expected.size());
    if (start.size() < expected.size() && expected.starts_with(start)) refuse_cut();
    if (!start.starts_with("lockstep exported ")) fail({"it was not written by lockstep_export.export"});
    if (start != expected) fail({"it has a newer format; export it with the lockstep_export of this lockstep"});
    offset_ = start.size();
  }

  std::string next() {
    std::string bytes(open_record(), '\0');
    read_record(bytes.data(), bytes.size());
    return bytes;
  }

  at::Tensor next_tensor(const Primal& primal) {
    const std::uint64_t size = open_record();
    if (size != at::empty(primal.sizes, at::device(at::kMeta).dtype(primal.type)).nbytes())
      fail({"it is damaged: the size of ", primal.name, " is wrong"});
    at::Tensor tensor = at::empty_permuted(primal.sizes, primal.order, primal.type);
    read_record(static_cast<char*>(tensor.mutable_data_ptr()), size);
    return tensor;
  }

 private:
  [[noreturn]] static void refuse_cut() { fail({"it is damaged: it ends too early"}); }

  void read(void* into, std::size_t size) {
    if (file_.read_at(offset_, static_cast<char*>(into), size) != size) refuse_cut();
    offset_ += size;
  }

  std::uint64_t open_record() {
    std::uint64_t size = 0;
    read(&size, sizeof size);
    read(&checksum_, sizeof checksum_);
    if (size > file_.size() - offset_) refuse_cut();
    return size;
  }

  void read_record(char* into, std::size_t size) {
    read(into, size);
    if (crc32_({into, size}) != checksum_) fail({"it is damaged: a checksum is wrong"});
  }

  File file_;
  std::size_t offset_ = 0;
  std::uint32_t checksum_ = 0;
  weights::Crc32 crc32_;
};

class ManifestReader {
 public:
  explicit ManifestReader(std::string_view manifest) : rest_(manifest) {}

  bool at_end() const { return rest_.empty(); }

  std::int64_t number(char separator = ' ') {
    const auto value = parse_number<std::int64_t>(take_until(rest_, separator));
    if (!value) fail({"it is damaged: its manifest is malformed"});
    return *value;
  }

  std::string word() {
    const auto length = static_cast<std::size_t>(number(':'));
    const std::string_view found = rest_.substr(0, length);
    rest_.remove_prefix(found.size());
    take_until(rest_, ' ');
    return std::string(found);
  }

  Numbers numbers() {
    Numbers list;
    for (std::int64_t left = number(); left > 0; --left) list.push_back(number());
    return list;
  }

  Strings words() {
    Strings list;
    for (std::int64_t left = number(); left > 0; --left) list.push_back(word());
    return list;
  }

  /// Undefined for an empty name.
  at::ScalarType type() {
    const std::string name = word();
    if (name.empty()) return at::ScalarType::Undefined;
    const weights::ElementType* element = weights::find_type(&weights::ElementType::python, name);
    if (element == nullptr) fail({"it has a tensor of the unsupported type ", name});
    return element->type;
  }

 private:
  std::string_view rest_;
};

[[gnu::cold]] inline Program read_program(ManifestReader& in) {
  Program program{.trains = in.number() != 0,
                  .evaluates = in.number() != 0,
                  .sizes = in.numbers(),
                  .formulas = in.words(),
                  .conditions = in.words(),
                  .package = in.number(),
                  .output_count = in.number(),
                  .updated = in.numbers(),
                  .read = in.numbers(),
                  .differentiable_primals = in.numbers(),
                  .differentiable_outputs = in.numbers()};
  for (std::int64_t left = in.number(); left > 0; --left) program.gradient_orders.push_back(in.numbers());
  for (std::int64_t left = in.number(); left > 0; --left) {
    program.backwards.push_back({.package = in.number(),
                                 .serves = in.numbers(),
                                 .arguments = in.numbers(),
                                 .receivers = in.numbers(),
                                 .sources = in.numbers()});
  }
  return program;
}

/// They end the manifest, except in the first release's files.
[[gnu::cold]] inline void read_casts(ManifestReader& in, std::vector<Program>& programs) {
  if (in.at_end() || in.number() != std::ssize(programs)) return;
  for (Program& program : programs) {
    for (std::int64_t left = in.number(); left > 0; --left)
      program.casts.push_back({in.number(), in.number(), in.numbers(), in.numbers(), in.number()});
  }
}

/// The first processor's entry in /proc/cpuinfo, with a space around each word.
[[gnu::cold]] inline std::string processor_description() {
  std::string description = system_file("/proc/cpuinfo").substr(0, std::size_t{1} << 14U);
  for (char& c : description) c = c == '\n' ? ' ' : c;
  return description;
}

/// Reads what the code was compiled for, and refuses it unless it can run here. Returns `device` with its index.
[[gnu::cold]] inline at::Device check_platform(ManifestReader& in, at::Device device) {
  if (const std::string version = in.word(); version != TORCH_VERSION) {
    fail({"it was exported with PyTorch ", version, ", but this program has LibTorch " TORCH_VERSION,
          "; export it again with that version"});
  }

  const char* const advice = "; export it again on this kind of machine";
  utsname system{};
  ::uname(&system);
  if (const std::string machine = in.word(); machine != system.machine)
    fail({"it was compiled for the processor type ", machine, ", but this one is ", +system.machine, advice});
  const std::string processor = processor_description();
  for (const std::string& feature : in.words()) {
    if (processor.find(text({" ", feature, " "})) == std::string::npos)
      fail({"it was compiled for a processor with ", feature, ", which this one lacks", advice});
  }

  if (const std::string type = in.word(); type != c10::DeviceTypeName(device.type(), /*lower_case=*/true)) {
    fail({"it was compiled for the device ", type, ", not for ", device.str(),
          "; move the Python model and its example there, and export it again"});
  }
  const std::int64_t capability = in.number();
  if (device.is_cpu()) return at::kCPU;
  device = at::empty({1}, device).device();  // This also starts the driver.
  if (const int ours = compute_capability(device.index()); ours != capability)
    fail({"it was compiled for a GPU of type sm_", capability, ", but this one is sm_", ours, advice});
  return device;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
