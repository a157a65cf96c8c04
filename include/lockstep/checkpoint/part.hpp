// One rank's file: named values in LibTorch's zip container. Nothing in it is pickled.
#pragma once

#include <caffe2/serialize/inline_container.h>

#include <map>
#include <string>

#include "lockstep/checkpoint/checkpointable.hpp"
#include "lockstep/checkpoint/manifest.hpp"
#include "lockstep/checkpoint/record.hpp"
#include "lockstep/compat/zip_writer.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Throws if a reader would refuse it.
[[gnu::cold]] inline std::string index_of_part(const Values& values) {
  std::vector<IndexEntry> entries;
  for (const auto& [name, value] : values) entries.push_back(index_entry(name, value));
  std::string index = print_index(entries);
  if (index.size() > max_metadata_bytes || entries.size() > max_index_entries)
    fail({"a checkpoint cannot hold ", entries.size(), " values with such names"});
  return index;
}

/// Returns once the file is on the disk.
[[gnu::cold]] inline Manifest::Part write_part(File file, const std::string& index, const Values& values) {
  Xxh64 checksum;
  std::int64_t written = 0;
  const auto write = [&](std::string_view bytes) {
    file.write(bytes);
    checksum.add(bytes);
    written += std::ssize(bytes);
  };
  write_zip(write, [&](AddRecord add) {
    std::size_t position = 0;
    for (const auto& [name, value] : values) add(text({"data/", position++}), bytes_of(to_record(value)));
    add("index", index);
  });
  file.sync_and_close();
  return {written, hex(checksum.value())};
}

/// Reads the values under one prefix at a time, from a file that is already open and must outlive it.
class PartReader final : public SavedValues {
 public:
  [[gnu::cold]] PartReader(const File& file, std::int64_t version)
      : bytes_(static_cast<std::int64_t>(file.size())), archive_(new_shared<Source>(file)) {
    const std::size_t size = archive_.getRecordSize("index");
    if (size > max_metadata_bytes) fail({"its index is larger than ", max_metadata_bytes, " bytes"});
    std::string index(size, '\0');
    archive_.getRecord("index", index.data(), size);
    entries_ = parse_index(index);
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const std::string& name = entries_[i].name;
      const bool moved = version == 1 && (name.starts_with("random/") || name.starts_with("round/"));
      positions_[moved ? rank_section + name : name] = i;
    }
  }

  PartReader& section(std::string prefix) {
    section_ = std::move(prefix);
    return *this;
  }

  bool has(const std::string& name) const override { return positions_.contains(section_ + name); }

  [[gnu::cold]] c10::IValue read(const std::string& name) override {
    if (!has(name)) fail({"it lacks ", section_, name});
    const std::size_t position = positions_[section_ + name];
    const IndexEntry& entry = entries_[position];
    const std::string record = text({"data/", position});
    const auto type = record_type(entry.type);
    if (!type) fail({entry.name, " has an unknown type"});
    const std::int64_t bytes = entry.elements * static_cast<std::int64_t>(c10::elementSize(*type));
    if (bytes > bytes_ || std::cmp_not_equal(bytes, archive_.getRecordSize(record)))
      fail({"the size of ", entry.name, " does not match its data"});
    const at::Tensor tensor = at::empty(entry.sizes, *type);
    if (bytes > 0) archive_.getRecord(record, tensor.mutable_data_ptr(), bytes);
    return from_record(entry.type, tensor);
  }

  [[gnu::cold]] Strings names(const std::string& prefix) const override {
    const std::string start = section_ + prefix;
    Strings found;
    for (auto at = positions_.lower_bound(start); at != positions_.end() && at->first.starts_with(start); ++at) {
      found.push_back(at->first.substr(start.size()));
    }
    return found;
  }

 private:
  class Source final : public caffe2::serialize::ReadAdapterInterface {
   public:
    explicit Source(const File& file) : file_(file) {}
    std::size_t size() const override { return file_.size(); }

    /// The zip library is C, so an error must reach it as a short read.
    std::size_t read(std::uint64_t offset, void* into, std::size_t bytes, const char*) const override {
      try {
        return file_.read_at(offset, static_cast<char*>(into), bytes);
      } catch (const Error&) {
        return 0;
      }
    }

   private:
    const File& file_;
  };

  std::int64_t bytes_;
  caffe2::serialize::PyTorchStreamReader archive_;
  std::vector<IndexEntry> entries_;
  std::map<std::string, std::size_t> positions_;
  std::string section_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
