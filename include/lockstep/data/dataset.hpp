// Rows of named columns, from a file that lockstep_export.write_dataset has written.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/data/rows.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct DatasetOptions {
  /// The columns whose length may vary, each with the value that pads it.
  std::map<std::string, double> pad = {};
  /// If given, a batch is padded to the least of these lengths that holds it, and a longer row is an error.
  std::vector<std::int64_t> lengths = {};
};

/// Rows are read from the disk as they are wanted, by any thread. Copies share the open file.
class Dataset {
 public:
  explicit Dataset(const std::filesystem::path& path, DatasetOptions options = {});

  std::int64_t samples() const;
  /// That of the row's longest padded column.
  std::int64_t length(std::int64_t row) const;
  /// `packs` says how many of the rows each sequence takes in turn. By default that is one.
  Rows batch(at::IntArrayRef rows, at::IntArrayRef packs = {}) const;

 private:
  friend class Sampler;
  class Source;
  std::shared_ptr<const Source> source_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
