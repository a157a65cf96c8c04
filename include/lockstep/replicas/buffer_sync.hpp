// Keeps the sharing ranks' buffers equal, and sends only those that have changed.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "lockstep/parameters/registry.hpp"
#include "lockstep/replicas/broadcast.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The most bytes of buffers that travel in the trailer.
inline constexpr std::int64_t riding_buffer_bytes = 32768;

/// After `finish`, all ranks have the buffers of the lowest one that ran a batch, and agree on which buffers ride next.
///
/// Rank 0 has nearly always run a batch, and the buffers that changed in one step mostly do in the next. So rank 0's
/// copies of those ride in the trailer, and only a surprise costs a collective.
class BufferSync {
  struct Record {
    std::uint64_t fingerprint = 0;  // When the ranks last agreed on it.
    std::size_t riding_bytes = 0;
    bool changed = true;  // On this rank, and once the trailer has been delivered, on any.
  };

 public:
  /// What `save` goes by.
  using History = std::vector<Record>;

  explicit BufferSync(Registry& registry) : registry_(registry) {}

  /// Forgets all: every buffer counts as changed.
  void reset() {
    records_.assign(registry_.buffers().replicated.size(), {});
    choose_riders(registry_.buffers().replicated);
  }

  std::int64_t size() const { return std::ssize(records_); }

  void join(Trailer& trailer, const Communicator& group, bool has_run) {
    const Registry::Buffers& buffers = registry_.buffers();
    const NamedTensors& all = buffers.replicated;
    if (all.empty()) return;
    if (records_.size() != all.size()) reset();  // A script has tied or untied two of them.
    look_for_changes(buffers);
    root_.join(trailer, group, has_run);
    trailer.flag(irregular_);
    cargo_.resize(all.size());
    for (std::size_t i = 0; i < all.size(); ++i) {
      Record& record = records_[i];
      cargo_[i].assign(record.riding_bytes + record.riding_bytes % 2, 0);
      if (group.rank() == 0 && !irregular_ && record.riding_bytes > 0)
        std::memcpy(cargo_[i].data(), all[i].tensor.const_data_ptr(), record.riding_bytes);
      trailer.flag(record.changed);
      trailer.bytes(cargo_[i]);
    }
  }

  /// After the trailer has been delivered.
  void finish(Communicator& group, const Label& label) {
    const NamedTensors& all = registry_.buffers().replicated;
    if (all.empty()) return;
    const int root = root_.get();
    NamedTensors rest;
    for (std::size_t i = 0; i < all.size(); ++i) {
      const Record& record = records_[i];
      const bool has_ridden = record.changed && record.riding_bytes > 0 && root == 0 && !irregular_;
      if (has_ridden && group.rank() != 0)
        std::memcpy(all[i].tensor.mutable_data_ptr(), cargo_[i].data(), record.riding_bytes);
      if (!has_ridden && (record.changed || i < unsaved_)) rest.push_back(all[i]);
    }
    if (irregular_) broadcast_shapes(group, rest, root, label);
    broadcast_tensors(group, rest, root, label);
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (records_[i].changed || i < unsaved_) records_[i].fingerprint = fingerprint(all[i].tensor);
    }
    unsaved_ = 0;
    choose_riders(all);
  }

  /// Which buffers ride sets the trailer's length, and with it the order in which Gloo adds up.
  [[gnu::cold]] void save(Values& values) const {
    const NamedTensors& all = registry_.buffers().replicated;
    if (records_.size() != all.size()) return;
    Strings rows;
    for (std::size_t i = 0; i < all.size(); ++i) {
      const bool changed = records_[i].fingerprint != fingerprint(all[i].tensor);
      rows.push_back(text({records_[i].riding_bytes, " ", changed ? 1 : 0, " ", all[i].name}));
    }
    values["round/buffers"] = pack_strings(rows);
  }

  const History& history() const { return records_; }
  void go_back_to(const History& history) { records_ = history; }

  /// Once the buffers have their saved values.
  [[gnu::cold]] void load(const Values& values) {
    reset();
    const Registry::Buffers& buffers = registry_.buffers();
    const NamedTensors& all = buffers.replicated;
    const Strings rows =
        values.contains("round/buffers") ? unpack_strings(values.at("round/buffers").toStringRef()) : Strings{};
    if (rows.size() != all.size()) return;
    unsaved_ = buffers.frozen.size();
    for (std::size_t i = 0; i < all.size(); ++i) {
      std::string_view row = rows[i];
      const std::int64_t bytes = take_number(row);
      const bool changed = take_number(row) != 0;
      if (row != all[i].name || bytes < 0 || bytes > riding_buffer_bytes) return reset();
      records_[i] = {changed ? 0 : fingerprint(all[i].tensor), static_cast<std::size_t>(bytes)};
    }
  }

 private:
  /// On the CPU, the contents. Reading a GPU's would stall the host, so there it is autograd's count of writes.
  static std::uint64_t fingerprint(const at::Tensor& buffer) {
    Hash hash;
    add_shape(hash, buffer);
    if (buffer.is_cpu()) return hash.bytes(bytes_of(can_ride(buffer) ? buffer : on_host(buffer))).value();
    hash.word(reinterpret_cast<std::uintptr_t>(buffer.const_data_ptr()));
    return hash.word(write_count(buffer)).value();
  }

  static bool can_ride(const at::Tensor& buffer) {
    return buffer.is_cpu() && buffer.is_contiguous() && !buffer.is_conj() && !buffer.is_neg();
  }

  void look_for_changes(const Registry::Buffers& buffers) {
    const NamedTensors& all = buffers.replicated;
    const std::size_t frozen = buffers.frozen.size();
    irregular_ = hash_of_shapes(all) != shapes_;
    bool frozen_moved = false;
    for (std::size_t i = 0; i < all.size(); ++i) {
      const at::Tensor& buffer = all[i].tensor;
      Record& record = records_[i];
      record.changed = record.fingerprint != fingerprint(buffer);
      frozen_moved = frozen_moved || (record.changed && i < frozen);
      irregular_ =
          irregular_ || (record.riding_bytes > 0 && !(can_ride(buffer) && buffer.nbytes() == record.riding_bytes));
    }
    // Batch norm's kernels write their statistics without counting it. A frozen model's move with its counter of
    // batches.
    for (std::size_t i = frozen_moved ? 0 : frozen; i < all.size(); ++i) {
      const at::Tensor& buffer = all[i].tensor;
      const bool may_be_statistics = !buffer.is_cpu() && buffer.is_floating_point() && buffer.numel() <= 16384;
      records_[i].changed = records_[i].changed || may_be_statistics;
    }
  }

  /// It depends only on what the ranks agree on.
  void choose_riders(const NamedTensors& all) {
    std::size_t total = 0;
    for (std::size_t i = 0; i < all.size(); ++i) {
      const at::Tensor& buffer = all[i].tensor;
      const bool rides = records_[i].changed && can_ride(buffer) && total + buffer.nbytes() < riding_buffer_bytes;
      records_[i].riding_bytes = rides ? buffer.nbytes() : 0;
      total += rides ? buffer.nbytes() + 1 : 0;
    }
    shapes_ = hash_of_shapes(all);
  }

  Registry& registry_;
  std::vector<Record> records_;
  Strings cargo_;  // By buffer: what rides in this step's trailer.
  std::uint64_t shapes_ = 0;
  /// After a load, so many are frozen models'. They are sent once, without counting as changed.
  std::size_t unsaved_ = 0;
  LowestActiveRank root_;
  bool irregular_ = false;  // Some rank's buffers are not shaped or placed as the trailer expects.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
