// Reading a data set. It is a safetensors file, in which a column of one shape is the tensor NAME, of [rows, ...]. One
// whose length varies has its rows end to end in NAME, and row i goes from NAME.offsets[i] to NAME.offsets[i + 1].
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "lockstep/data/dataset.hpp"
#include "lockstep/data/grouping.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/support/on_demand.hpp"
#include "lockstep/weights/safetensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class Dataset::Source final : public detail::RowLengths {
 public:
  Source(std::string path, DatasetOptions options) : path_(std::move(path)), options_(std::move(options)) {
    naming_the_file([&] {
      find_columns();
      check_lengths();
    });
  }

  std::int64_t length(std::int64_t row) const override {
    std::int64_t most = 0;
    naming_the_file([&] {
      for (const Column& column : columns_) most = std::max(most, column.pad ? span(column, row).length : 0);
    });
    return most;
  }

  std::int64_t rounded(std::int64_t length) const override {
    if (options_.lengths.empty()) return length;
    const auto found = std::lower_bound(options_.lengths.begin(), options_.lengths.end(), length);
    if (found == options_.lengths.end())
      detail::fail({"a sequence of ", length, " does not fit the greatest of .lengths, ", options_.lengths.back()});
    return *found;
  }

  Rows batch(at::IntArrayRef wanted, at::IntArrayRef packs) const {
    Rows made;
    made.names_ = names_;
    naming_the_file([&] {
      const bool all_hold_rows = std::all_of(packs.begin(), packs.end(), [](std::int64_t each) { return each > 0; });
      if (!all_hold_rows || c10::sum_integers(packs) != std::ssize(wanted))
        detail::fail({"the packs do not divide the batch's ", wanted.size(), " rows"});
      for (const Column& column : columns_)
        made.columns_.push_back(column.pad ? read_padded(column, wanted, packs) : read_whole(column, wanted));
    });
    return made;
  }

 private:
  static constexpr std::string_view offsets_suffix = ".offsets";

  struct Column {
    at::ScalarType type;
    std::vector<std::int64_t> sizes;  // As stored.
    std::int64_t values_at = 0;       // A byte of the file.
    std::optional<std::int64_t> offsets_at = {};
    std::optional<double> pad = {};
  };

  /// In a column's first dimension, or for one that has no offsets in its second.
  struct Span {
    std::int64_t first = 0, length = 0;
  };

  void naming_the_file(c10::function_ref<void()> work) const {
    detail::with_context({"cannot read the data set ", path_}, work);
  }

  void find_columns() {
    using detail::fail;
    const detail::MappedFile mapped(file_.emplace(detail::open_regular_file(path_)));
    if (!detail::weights::is_safetensors(mapped.bytes())) fail({"it is not a safetensors file"});
    std::map<std::string, Column> stored;
    for (const auto& tensor : detail::weights::read_safetensors(mapped.bytes())) {
      if (tensor.is_alias) continue;
      if (tensor.element == nullptr || tensor.sizes.empty()) fail({tensor.name, " has no rows of a known type"});
      const std::int64_t start = tensor.bytes.empty() ? 0 : tensor.bytes.data() - mapped.bytes().data();
      stored.emplace(tensor.name, Column{tensor.element->type, tensor.sizes, start});
    }
    detail::Strings all;
    for (auto [name, column] : stored) {
      if (name.ends_with(offsets_suffix)) continue;
      std::int64_t count = column.sizes[0];
      if (const auto offsets = stored.find(name + std::string(offsets_suffix)); offsets != stored.end()) {
        const Column& found = offsets->second;
        if (found.type != at::kLong || found.sizes.size() != 1 || found.sizes[0] < 1)
          fail({offsets->first, " is not a list of 64-bit integers"});
        column.offsets_at = found.values_at;
        count = found.sizes[0] - 1;
      }
      if (!all.empty() && count != rows) fail({name, " has ", count, " rows, but ", all[0], " has ", rows});
      rows = count;
      all.push_back(name);
      if (options_.pad.contains(name)) column.pad = options_.pad.at(name);
      if (column.pad && !column.offsets_at && column.sizes.size() < 2) fail({name, " has one number a row to pad"});
      if (column.offsets_at && !column.pad) continue;
      names_->push_back(name);
      columns_.push_back(column);
    }
    for (const auto& [name, value] : options_.pad) {
      if (std::count(all.begin(), all.end(), name) == 0)
        fail({"it has no column ", name, ", only ", detail::listed(all)});
    }
    if (columns_.empty()) fail({"it has no column of one shape, and .pad names none"});
  }

  /// One pass over the offsets, so that a bad row is an error now and not hours into a run.
  void check_lengths() {
    std::sort(options_.lengths.begin(), options_.lengths.end());
    detail::Hash hash;
    for (std::size_t i = 0; i < columns_.size(); ++i) {
      const Column& column = columns_[i];
      if (!column.pad) continue;
      const auto pad = at::scalar_tensor(*column.pad, at::kDouble).to(column.type).item<double>();
      if (!at::isFloatingType(column.type) && pad != *column.pad)
        detail::fail({(*names_)[i], " is ", c10::toString(column.type), ", which cannot hold ", *column.pad});
      std::array<std::int64_t, 4097> offsets{};
      for (std::int64_t row = 0; row < rows; ++row) {
        if (row % 4096 == 0) read_offsets(column, row, std::min<std::int64_t>(4096, rows - row) + 1, offsets.data());
        const std::int64_t length = checked(column, row, offsets[row % 4096], offsets[row % 4096 + 1]).length;
        if (length > longest.length) longest = {row, length};
        hash.word(length);
      }
      total = std::max(total, column.offsets_at ? column.sizes[0] : rows * column.sizes[1]);
    }
    checksum = hash.value();
    if (!options_.lengths.empty()) require_room("the greatest of .lengths", options_.lengths.back());
  }

  void read_offsets(const Column& column, std::int64_t row, std::int64_t count, std::int64_t* into) const {
    if (column.offsets_at) return file_->read_all(*column.offsets_at + 8 * row, into, 8 * count);
    for (std::int64_t i = 0; i < count; ++i) into[i] = (row + i) * column.sizes[1];
  }

  static Span checked(const Column& column, std::int64_t row, std::int64_t first, std::int64_t end) {
    if (first < 0 || end < first || (column.offsets_at && end > column.sizes[0]))
      detail::fail({"it is damaged: row ", row, " lies outside its column"});
    return {first, end - first};
  }

  void check_row(std::int64_t row) const {
    if (row < 0 || row >= rows) detail::fail({"it has ", rows, " rows, and so no row ", row});
  }

  Span span(const Column& column, std::int64_t row) const {
    check_row(row);
    std::array<std::int64_t, 2> offsets{};
    read_offsets(column, row, 2, offsets.data());
    return checked(column, row, offsets[0], offsets[1]);
  }

  Rows::Column read_whole(const Column& column, at::IntArrayRef wanted) const {
    std::vector<std::int64_t> sizes = column.sizes;
    sizes[0] = std::ssize(wanted);
    const at::Tensor values = at::empty(sizes, column.type);
    for (std::int64_t i = 0; i < sizes[0]; ++i) {
      check_row(wanted[i]);
      const auto bytes = static_cast<std::int64_t>(values.nbytes()) / sizes[0];
      file_->read_all(column.values_at + wanted[i] * bytes, static_cast<char*>(values.data_ptr()) + i * bytes, bytes);
    }
    return {values, {}, {}, {}};
  }

  Rows::Column read_padded(const Column& column, at::IntArrayRef wanted, at::IntArrayRef packs) const {
    std::vector<Span> spans;
    std::int64_t width = 1;
    for (const std::int64_t pack : packs) {
      std::int64_t filled = 0;
      for (std::int64_t i = 0; i < pack; ++i) filled += spans.emplace_back(span(column, wanted[spans.size()])).length;
      width = std::max(width, filled);
    }
    width = rounded(width);

    const at::IntArrayRef element = at::IntArrayRef(column.sizes).slice(column.offsets_at ? 1 : 2);
    const auto bytes = c10::multiply_integers(element) * static_cast<std::int64_t>(c10::elementSize(column.type));
    std::vector<std::int64_t> sizes{std::ssize(packs), width};
    Rows::Column made{{}, at::zeros(sizes, at::kBool), at::zeros(sizes, at::kLong), {}};
    sizes.insert(sizes.end(), element.begin(), element.end());
    made.values = at::full(sizes, column.pad.value_or(0), column.type);

    auto next = spans.begin();
    for (std::int64_t sequence = 0; sequence < sizes[0]; ++sequence) {
      std::int64_t place = sequence * width;
      for (const auto end = next + packs[sequence]; next != end; place += next++->length) {
        file_->read_all(column.values_at + next->first * bytes,
                        static_cast<char*>(made.values.data_ptr()) + place * bytes, next->length * bytes);
        std::fill_n(made.mask.data_ptr<bool>() + place, next->length, true);
        std::int64_t* const positions = made.positions.data_ptr<std::int64_t>() + place;
        std::iota(positions, positions + next->length, 0);
      }
    }
    made.count = made.counted().count_nonzero();
    return made;
  }

  std::string path_;
  DatasetOptions options_;
  std::optional<detail::File> file_;
  std::shared_ptr<detail::Strings> names_ = detail::new_shared<detail::Strings>();
  std::vector<Column> columns_;  // In the order of the names.
};

LOCKSTEP_INLINE Dataset::Dataset(const std::filesystem::path& path, DatasetOptions options)
    : source_(detail::new_shared<Source>(path.string(), std::move(options))) {}

LOCKSTEP_INLINE std::int64_t Dataset::samples() const { return source_->rows; }

LOCKSTEP_INLINE std::int64_t Dataset::length(std::int64_t row) const { return source_->length(row); }

LOCKSTEP_INLINE Rows Dataset::batch(at::IntArrayRef rows, at::IntArrayRef packs) const {
  return source_->batch(rows, packs.empty() ? std::vector<std::int64_t>(rows.size(), 1) : packs.vec());
}

LOCKSTEP_INLINE Sampler::Sampler(const World& world, const Dataset& data, SamplerOptions options,
                                 LengthOptions by_length)
    : Sampler(world, data.samples(), options) {
  if (by_length.group || by_length.tokens != 0 || by_length.pack != 0)
    state_->grouping = detail::new_shared<detail::GroupingByLength>(data.source_, options, by_length);
}

LOCKSTEP_INLINE const Rows::Column& Rows::find(std::string_view column) const {
  const auto found = std::find(names_->begin(), names_->end(), column);
  if (found != names_->end()) return columns_[found - names_->begin()];
  detail::fail({"the batch has no column ", column, ", only ", detail::listed(*names_),
                ". One whose length varies is read only if the data set's .pad names it"});
}

LOCKSTEP_INLINE const Rows::Column& Rows::padded(std::string_view column) const {
  const Column& found = find(column);
  if (!found.mask.defined()) detail::fail({"the column ", column, " is not padded; name it in the data set's .pad"});
  return found;
}

LOCKSTEP_INLINE const at::Tensor& Rows::operator[](std::string_view column) const { return find(column).values; }

LOCKSTEP_INLINE at::Tensor Rows::places(std::string_view column) const {
  return padded(column).counted().flatten().nonzero().flatten();
}

LOCKSTEP_INLINE at::Tensor Rows::Column::counted() const {
  std::vector<std::int64_t> sizes = mask.sizes().vec();
  sizes.resize(values.dim(), 1);
  const at::Tensor real = mask.view(sizes).expand_as(values);
  const bool may_be_ignored = at::isIntegralType(values.scalar_type(), /*includeBool=*/false) && values.is_signed();
  return may_be_ignored ? real & (values != -100) : real;
}

}}  // namespace lockstep::LOCKSTEP_ABI
