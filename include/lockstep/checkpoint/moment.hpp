// A checkpoint's member as it was between two steps, kept at a cost that every step can bear.
#pragma once

#include <algorithm>

#include "lockstep/checkpoint/manifest.hpp"
#include "lockstep/checkpoint/rank_state.hpp"
#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/parameters/tensor_lists.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Buffers are copied. Weights are too large for that, so a moment lasts only as long as they stay as they are.
///
/// As it is, this serves a module or a rank's own state. No method communicates.
class Moment {
 public:
  explicit Moment(Checkpointable& member) : member_(member) {}
  virtual ~Moment() = default;

  /// Why no rank holds all of the next step's state, if that is so. It is the same on all ranks.
  virtual const char* obstacle() const { return nullptr; }

  /// Adds what belongs to this rank alone, as it is now, under its names in a part. `position` is the member's.
  virtual void add_own_values(Values& values, std::size_t position) const {
    if (const RankStateHandle* state = member_.rank_state())
      add_with_prefix(values, section_prefix(position, rank_section), state->save());
  }

  virtual void take() {
    const ModelTensors model = member_.tensors();
    begin(model.buffers);
    for (const NamedTensor& each : model.parameters) watch(each.tensor);
    for (const NamedTensor& each : model.buffers) compare(each.tensor);
  }

  /// It differs between ranks whose moments differ, as far as a sample shows.
  std::uint64_t digest() const { return digest_.value(); }

  virtual bool can_restore() const {
    Hash now;
    for (const at::Tensor& tensor : watched_) now.word(stamp_of(tensor));
    return now.value() == stamps_.value();
  }

  virtual void restore() { buffers_.restore(dense_only(member_.tensors().buffers)); }

  /// A hash that changes with every write that autograd sees, however few elements that reaches.
  virtual std::uint64_t writes() const {
    Hash hash;
    for (const at::Tensor& tensor : watched_) add_shape(hash, tensor).word(write_count(tensor));
    return hash.value();
  }

 protected:
  void begin(const NamedTensors& buffers) {
    buffers_.take(dense_only(buffers));
    watched_.clear();
    stamps_ = digest_ = {};
  }

  /// The moment is over once this tensor has changed. All ranks should have the same.
  void watch(const at::Tensor& tensor) {
    const std::uint64_t stamp = stamp_of(watched_.emplace_back(tensor));
    stamps_.word(stamp);
    if (can_sample(tensor)) digest_.word(stamp);
  }

  /// All ranks should have the same.
  void compare(const at::Tensor& tensor) {
    if (can_sample(tensor)) digest_.word(stamp_of(tensor));
  }

  Snapshot buffers_;
  Hash digest_;

 private:
  static bool can_sample(const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_non_overlapping_and_dense();
  }

  /// On the CPU, a sample of the bytes. Reading a GPU's would stall the host, so there it is autograd's count of
  /// writes.
  static std::uint64_t stamp_of(const at::Tensor& tensor) {
    constexpr std::size_t samples = 4, sample_bytes = 64;
    if (!can_sample(tensor)) return write_count(tensor);
    const std::string_view bytes = bytes_of(tensor);
    const std::size_t stride = std::max(bytes.size() / samples, sample_bytes);
    Hash hash;
    for (std::size_t at = 0; at < bytes.size(); at += stride) hash.bytes(bytes.substr(at, sample_bytes));
    return hash.value();
  }

  Checkpointable& member_;
  Tensors watched_;
  Hash stamps_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
