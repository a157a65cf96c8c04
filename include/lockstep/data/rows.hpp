// A batch of a data set.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string_view>
#include <tuple>
#include <vector>

#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A padded column is [sequences, length, ...], and any other [rows, ...]. A sequence is one row, or several that are
/// packed end to end. All but `[]` is for padded columns.
class Rows {
 public:
  const at::Tensor& operator[](std::string_view column) const;
  /// True for what is not padding.
  const at::Tensor& mask(std::string_view column) const { return padded(column).mask; }
  /// Each element's place in its own row, and 0 for padding.
  const at::Tensor& positions(std::string_view column) const { return padded(column).positions; }
  /// How many numbers are neither padding nor the -100 that `cross_entropy_loss` ignores. `prefetch` leaves it on the
  /// host.
  const at::Tensor& count(std::string_view column) const { return padded(column).count; }
  /// Where those numbers lie in the flattened column.
  at::Tensor places(std::string_view column) const;

  /// What `prefetch` moves.
  auto tensors() {
    std::vector<std::tuple<at::Tensor&, at::Tensor&, at::Tensor&>> all;
    all.reserve(columns_.size());
    for (Column& column : columns_) all.emplace_back(column.values, column.mask, column.positions);
    return all;
  }

 private:
  friend class Dataset;
  friend auto varying_parts(Rows& rows) { return std::tie(rows.columns_); }

  struct Column {
    at::Tensor values, mask, positions, count;

    at::Tensor counted() const;
  };

  const Column& find(std::string_view column) const;
  const Column& padded(std::string_view column) const;

  std::shared_ptr<const detail::Strings> names_;
  std::vector<Column> columns_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
