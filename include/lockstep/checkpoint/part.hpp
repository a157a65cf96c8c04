// One rank's file: named values in LibTorch's zip container. Nothing in it is pickled.
#pragma once

#include <caffe2/serialize/inline_container.h>

#include <exception>
#include <map>
#include <string>

#include "lockstep/checkpoint/format.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/support/tensors.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A value as a record. Numbers and strings pass through tensors, and only their type's name tells them apart.
struct Record {
  std::string type;
  at::Tensor tensor;

  [[gnu::cold]] static Record of(const std::string& name, const c10::IValue& value) {
    if (value.isInt()) return {"int", at::scalar_tensor(value.toInt(), at::kLong)};
    if (value.isDouble()) return {"double", at::scalar_tensor(value.toDouble(), at::kDouble)};
    if (value.isBool()) return {"bool", at::scalar_tensor(value.toBool(), at::kByte)};
    if (value.isString())
      return {"string", from_bytes(value.toStringRef(), {std::ssize(value.toStringRef())}, at::kByte)};
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().layout() == at::kStrided) {
      const char* const type = c10::toString(value.toTensor().scalar_type());
      if (storage_type(type)) return {type, on_host(value.toTensor())};
    }
    fail({"cannot save ", name,
          "; a value must be a dense tensor of an ordinary type, an integer, a double, a bool or a string"});
  }

  static std::optional<at::ScalarType> storage_type(std::string_view type) {
    if (type == "int") return at::kLong;
    if (type == "double") return at::kDouble;
    if (type == "bool" || type == "string") return at::kByte;
    for (const at::ScalarType known :
         {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt, at::kShort, at::kChar, at::kByte,
          at::kBool, at::kComplexFloat, at::kComplexDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
      if (type == c10::toString(known)) return known;
    }
    return std::nullopt;
  }

  [[gnu::cold]] c10::IValue value() const {
    if (type == "int") return tensor.item<std::int64_t>();
    if (type == "double") return tensor.item<double>();
    if (type == "bool") return tensor.item<bool>();
    return type == "string" ? c10::IValue(std::string(bytes_of(tensor))) : c10::IValue(tensor);
  }
};

[[gnu::cold]] inline std::uint64_t checksum(const Values& values) {
  Hash hash;
  for (const auto& [name, value] : values) {
    const Record record = Record::of(name, value);
    hash.bytes(name).bytes(record.type).word(checksum(record.tensor));
  }
  return hash.value();
}

/// A file's size and checksum, as the disk has them.
[[gnu::cold]] inline Manifest::Part measure_file(const std::string& path) {
  File file(path, O_RDONLY);
  std::string block(std::size_t{1} << 20U, '\0');
  Manifest::Part part;
  Hash hash;
  while (const std::size_t got = file.read(block.data(), block.size())) {
    hash.bytes(std::string_view(block).substr(0, got));
    part.bytes += static_cast<std::int64_t>(got);
  }
  part.checksum = hex(hash.value());
  return part;
}

[[gnu::cold]] inline void write_part(const std::string& path, const Values& values) {
  File file(path, O_WRONLY | O_CREAT | O_EXCL);
  // The writer finishes the archive in its destructor, where a throw would end the process. So it never hears of one.
  std::exception_ptr error;
  {
    caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, std::size_t size) {
      try {
        if (!error) file.write({static_cast<const char*>(data), size});
      } catch (const Error&) {
        error = std::current_exception();
      }
      return size;
    });
    std::vector<IndexEntry> entries;
    for (const auto& [name, value] : values) {
      const Record record = Record::of(name, value);
      const std::string_view bytes = bytes_of(record.tensor);
      writer.writeRecord(text({"data/", entries.size()}), bytes.data(), bytes.size());
      entries.push_back({name, record.type, record.tensor.sizes().vec()});
    }
    const std::string index = print_index(entries);
    writer.writeRecord("index", index.data(), index.size());
  }
  if (error) std::rethrow_exception(error);
  file.sync();
}

class PartReader {
 public:
  [[gnu::cold]] PartReader(const std::string& path, std::int64_t bytes) : bytes_(bytes), archive_(path) {
    const std::size_t size = archive_.getRecordSize("index");
    if (size > max_index_bytes) fail({"its index is larger than ", max_index_bytes, " bytes"});
    std::string index(size, '\0');
    archive_.getRecord("index", index.data(), size);
    entries_ = parse_index(index);
    for (std::size_t i = 0; i < entries_.size(); ++i) positions_[entries_[i].name] = i;
  }

  bool has(const std::string& name) const { return positions_.contains(name); }

  [[gnu::cold]] c10::IValue read(const std::string& name) {
    if (!has(name)) fail({"it lacks ", name});
    const IndexEntry& entry = entries_[positions_[name]];
    const std::string record = text({"data/", positions_[name]});
    const auto type = Record::storage_type(entry.type);
    if (!type) fail({name, " has an unknown type"});
    const std::int64_t bytes = entry.elements * static_cast<std::int64_t>(c10::elementSize(*type));
    if (bytes > bytes_ || std::cmp_not_equal(bytes, archive_.getRecordSize(record)))
      fail({"the size of ", name, " does not match its data"});
    const at::Tensor tensor = at::empty(entry.sizes, *type);
    if (bytes > 0) archive_.getRecord(record, tensor.mutable_data_ptr(), bytes);
    return Record{entry.type, tensor}.value();
  }

  /// The names that start with `prefix`, without it.
  [[gnu::cold]] Strings names(const std::string& prefix) const {
    Strings found;
    for (auto at = positions_.lower_bound(prefix); at != positions_.end() && at->first.starts_with(prefix); ++at) {
      found.push_back(at->first.substr(prefix.size()));
    }
    return found;
  }

  [[gnu::cold]] Values section(const std::string& prefix) {
    Values values;
    for (const std::string& name : names(prefix)) values[name] = read(prefix + name);
    return values;
  }

 private:
  std::int64_t bytes_;
  caffe2::serialize::PyTorchStreamReader archive_;
  std::vector<IndexEntry> entries_;
  std::map<std::string, std::size_t> positions_;
};

inline void add_section(Values& all, const std::string& prefix, const Values& section) {
  for (const auto& [name, value] : section) all[prefix + name] = value;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
