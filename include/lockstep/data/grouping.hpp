// Batches that are made by the rows' lengths.
//
// An epoch's order of rows is cut into pools of some hundred batches. Each pool is divided by itself, when it is
// wanted, so memory holds one pool and a number for each. Nothing here knows of ranks. Resumed runs depend on all of
// it, so it may never change.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "lockstep/data/order.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class RowLengths : Immovable {
 public:
  struct Row {
    std::int64_t index = 0, length = 0;
  };

  virtual ~RowLengths() = default;
  virtual std::int64_t length(std::int64_t row) const = 0;
  /// What a sequence of this length is padded to, at least.
  virtual std::int64_t rounded(std::int64_t length) const = 0;

  void require_room(const char* limit, std::int64_t room) const {
    if (longest.length > room)
      fail({"row ", longest.index, " has a length of ", longest.length, ", but ", limit, " is ", room});
  }

  std::int64_t rows = 0;
  std::int64_t total = 0;
  Row longest;
  std::uint64_t checksum = 0;
};

class GroupingByLength final : public Grouping {
 public:
  GroupingByLength(std::shared_ptr<const RowLengths> lengths, SamplerOptions options, LengthOptions by_length)
      : lengths_(std::move(lengths)), options_(options), by_length_(by_length), rows_(lengths_->rows) {
    const auto [group, tokens, pack] = by_length;
    if (tokens < 0 || pack < 0) fail({"a sampler's tokens and pack cannot be negative"});
    if (options.global_batch_size != 0) fail({"batches by length cannot have a global_batch_size; give a batch_size"});
    if (tokens > 0 && options.batch_size > 1) fail({"give a sampler its batch_size or its tokens, not both"});
    if (lengths_->total == 0 && rows_ > 0) fail({"a sampler that goes by length needs a data set with a .pad"});
    if (pack > 0) lengths_->require_room("the sampler's .pack", pack);
    if (tokens > 0) lengths_->require_room("the sampler's .tokens", tokens);
    const std::int64_t widest = lengths_->rounded(std::max(pack, lengths_->longest.length));
    if (tokens > 0 && widest > tokens) fail({"a sampler's .tokens of ", tokens, " cannot hold a sequence of ", widest});

    const std::int64_t mean = std::max<std::int64_t>(lengths_->total / std::max<std::int64_t>(rows_, 1), 1);
    const auto at_most_all = [&](std::int64_t count) { return std::clamp<std::int64_t>(count, 1, rows_ + 1); };
    const std::int64_t in_batch = at_most_all(options.batch_size) * at_most_all(std::max(tokens, pack) / mean);
    pool_rows_ = in_batch * std::max<std::int64_t>(256, divide_up(4096, in_batch));
    if (options.drop_last) rows_ -= rows_ % options.batch_size;
    facts = text({"batches by length (", group ? "grouped, " : "", "size ", options.batch_size, ", tokens ", tokens,
                  ", pack ", pack, ", lengths ", hex(Hash().word(lengths_->checksum).word(widest).word(rows_).value()),
                  ")"});
  }

  std::int64_t batches(std::int64_t epoch) override {
    const std::scoped_lock lock(mutex_);
    return first_batches(epoch).back();
  }

  std::int64_t batch_at(Position position) override {
    const std::scoped_lock lock(mutex_);
    if (position.sample >= rows_) return first_batches(position.epoch).back();
    if (position == located_.first) return located_.second;
    std::int64_t number = first_batches(position.epoch)[position.sample / pool_rows_];
    std::int64_t left = position.sample % pool_rows_;
    for (const BatchSamples& batch : pool(position.epoch, position.sample / pool_rows_)) {
      left -= std::ssize(batch.samples);
      number += left >= 0 ? 1 : 0;
    }
    located_ = {position, number};
    return number;
  }

  std::pair<std::int64_t, BatchSamples> batch(std::int64_t epoch, std::int64_t number) override {
    const std::scoped_lock lock(mutex_);
    const std::vector<std::int64_t>& firsts = first_batches(epoch);
    const std::int64_t index = std::upper_bound(firsts.begin(), firsts.end(), number) - firsts.begin() - 1;
    const std::vector<BatchSamples>& all = pool(epoch, index);
    std::int64_t before = index * pool_rows_;
    for (std::int64_t i = 0; i < number - firsts[index]; ++i) before += std::ssize(all[i].samples);
    return {before, all[number - firsts[index]]};
  }

 private:
  using Row = RowLengths::Row;

  struct Sequence {
    std::vector<std::int64_t> rows;
    std::int64_t length = 0;
  };

  bool has_fixed_size() const { return by_length_.tokens == 0 && by_length_.pack == 0; }

  /// The number of each pool's first batch, and then the count of all.
  const std::vector<std::int64_t>& first_batches(std::int64_t epoch) {
    if (!options_.shuffle) epoch = 0;
    if (counted_epoch_ == epoch) return first_batches_;
    counted_epoch_.reset();
    first_batches_ = {0};
    for (std::int64_t index = 0; index * pool_rows_ < rows_; ++index) {
      const std::int64_t rows = std::min(pool_rows_, rows_ - index * pool_rows_);
      const auto count = has_fixed_size() ? divide_up(rows, options_.batch_size) : std::ssize(pool(epoch, index));
      first_batches_.push_back(first_batches_.back() + count);
    }
    counted_epoch_ = epoch;
    return first_batches_;
  }

  const std::vector<BatchSamples>& pool(std::int64_t epoch, std::int64_t index) {
    if (held_ == std::pair(epoch, index)) return pool_;
    const Order order(lengths_->rows, options_.seed, epoch, options_.shuffle);
    std::vector<Row> rows;
    for (std::int64_t i = index * pool_rows_; i < rows_ && std::ssize(rows) < pool_rows_; ++i) {
      const std::int64_t row = order[i];
      rows.push_back({row, lengths_->length(row)});
    }
    const bool sorts = by_length_.group || by_length_.pack > 0;
    if (sorts) std::stable_sort(rows.begin(), rows.end(), [](Row a, Row b) { return a.length > b.length; });
    std::vector<Sequence> sequences = fill_sequences(rows);
    if (options_.drop_last) unpack_to_fill_batches(sequences);
    std::vector<BatchSamples> made = fill_batches(sequences);
    const Order shuffled(std::ssize(made), order.seed_of(index), epoch, sorts && options_.shuffle);
    pool_.clear();
    for (std::int64_t i = 0; i < std::ssize(made); ++i) pool_.push_back(std::move(made[shuffled[i]]));
    held_ = {epoch, index};
    return pool_;
  }

  /// Packing is best-fit decreasing: each row, from the longest on, goes into the fullest sequence that has room.
  std::vector<Sequence> fill_sequences(const std::vector<Row>& rows) const {
    std::vector<Sequence> sequences;
    std::multimap<std::int64_t, std::size_t> by_room;
    for (const Row row : rows) {
      const auto best = by_room.lower_bound(row.length);
      const std::size_t chosen = best == by_room.end() ? sequences.size() : by_room.extract(best).mapped();
      Sequence& sequence = chosen == sequences.size() ? sequences.emplace_back() : sequences[chosen];
      sequence.rows.push_back(row.index);
      sequence.length += row.length;
      if (by_length_.pack > 0) by_room.emplace(by_length_.pack - sequence.length, chosen);
    }
    return sequences;
  }

  /// Gives rows sequences of their own until the last batch is full, since dropping it would lose mostly short rows.
  /// There are enough, as a pool's rows are a multiple of the batch size.
  void unpack_to_fill_batches(std::vector<Sequence>& sequences) const {
    for (std::size_t i = sequences.size() - 1; std::ssize(sequences) % options_.batch_size != 0;) {
      while (sequences[i].rows.size() == 1) --i;
      const std::int64_t row = sequences[i].rows.back(), length = lengths_->length(row);
      sequences[i].rows.pop_back();
      sequences[i].length -= length;
      sequences.push_back({{row}, length});
    }
  }

  std::vector<BatchSamples> fill_batches(const std::vector<Sequence>& sequences) const {
    std::vector<BatchSamples> batches;
    std::int64_t width = 0;
    for (const Sequence& sequence : sequences) {
      const std::int64_t own_width = lengths_->rounded(std::max<std::int64_t>(sequence.length, 1));
      width = std::max(width, own_width);
      const std::int64_t room = by_length_.tokens > 0 ? by_length_.tokens / width : options_.batch_size;
      if (batches.empty() || std::ssize(batches.back().packs) >= room) {
        batches.emplace_back();
        width = own_width;
      }
      batches.back().samples.insert(batches.back().samples.end(), sequence.rows.begin(), sequence.rows.end());
      batches.back().packs.push_back(std::ssize(sequence.rows));
    }
    return batches;
  }

  std::shared_ptr<const RowLengths> lengths_;
  SamplerOptions options_;
  LengthOptions by_length_;
  std::int64_t rows_;  // Of an epoch.
  std::int64_t pool_rows_ = 0;

  std::mutex mutex_;
  std::optional<std::int64_t> counted_epoch_;
  std::vector<std::int64_t> first_batches_;
  std::optional<std::pair<std::int64_t, std::int64_t>> held_;  // The epoch and the index of `pool_`.
  std::vector<BatchSamples> pool_;
  std::pair<Position, std::int64_t> located_;  // A pass asks for its start with every batch.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
