// The state from which a forward started, so that it can be run again from there.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/compat/custom_node.hpp"
#include "lockstep/compat/managed_memory.hpp"
#include "lockstep/compat/operator_watch.hpp"
#include "lockstep/support/generators.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The old states of the generators that the forward draws from, and the old values of the buffers that it changes in
/// place. A function may use any module, so they are found by listening to its operators. Other generators are left
/// alone, since a loader's threads may be drawing from them.
class ForwardStart final : public OperatorWatch::Listener {
 public:
  ForwardStart() = default;
  /// The memory of `inputs` lasts as long as this does, whoever owns it.
  explicit ForwardStart(Tensors inputs) : inputs_(std::move(inputs)) {}

  void before_write(const at::Tensor& tensor) override {
    if (!tensor.has_storage() || has_saved(tensor)) return;
    if (is_borrowed(tensor) && !is_among(inputs_, tensor)) return scratch_.push_back(tensor);
    save(whole_storage_of(tensor));  // The forward may write one slice and read others.
  }

  void before_read(const at::Tensor& tensor) override {
    for (const Read& known : reads_) {
      if (known.memory == memory_identity(tensor)) return;
    }
    reads_.push_back({tensor.detach(), memory_identity(tensor), write_count(tensor)});
  }

  void before_draw(const at::Generator& generator) override {
    for (const Draw& known : draws_) {
      if (known.generator == generator) return;
    }
    draws_.push_back({generator, state_of(generator)});
  }

  std::size_t buffers_written() const { return buffers_.size(); }

  /// A tensor that the forward read, that has been changed in place since, and that `restore` cannot put back.
  at::Tensor lost_input() const {
    for (const Read& read : reads_) {
      if (write_count(read.tensor) == read.changes) continue;
      if (!has_saved(read.tensor) && !is_among(scratch_, read.tensor)) return read.tensor;
    }
    return {};
  }

  bool has_drawn_on(at::DeviceType type) const {
    return std::any_of(draws_.begin(), draws_.end(), [&](const Draw& draw) {
      return draw.generator.device().type() == type && !state_of(draw.generator).equal(draw.state);
    });
  }

  /// Of the present states of the generators that it drew from on the CPU.
  std::uint64_t host_generators_hash() const {
    Hash hash;
    for (const Draw& draw : draws_) {
      if (draw.generator.device().is_cpu()) hash.bytes(bytes_of(state_of(draw.generator)));
    }
    return hash.value();
  }

  void forget_buffers_off(at::Device device) {
    std::erase_if(buffers_, [&](const Buffer& buffer) { return buffer.tensor.device() != device; });
  }

  /// The same generators and buffers, as they are now.
  ForwardStart present() const {
    ForwardStart now;
    for (const Draw& draw : draws_) now.before_draw(draw.generator);
    for (const Buffer& buffer : buffers_) now.save(buffer.tensor);
    return now;
  }

  /// Last to first, since two storages may lie over the same memory. Autograd does not count it as a change.
  void restore() const {
    const PlainMath plain;
    for (const Draw& draw : draws_) set_state(draw.generator, draw.state);
    for (std::size_t i = buffers_.size(); i-- > 0;) {
      const auto& [tensor, value] = buffers_[i];
      if (tensor.sizes() == value.sizes()) overwrite(tensor.variable_data(), value);
    }
  }

 private:
  struct Draw {
    at::Generator generator;
    at::Tensor state;
  };

  struct Buffer {
    at::Tensor tensor;
    at::Tensor value;
  };

  /// A tensor without its history, and how often it had been changed when it was first read.
  struct Read {
    at::Tensor tensor;
    const void* memory = nullptr;
    std::int64_t changes = 0;
  };

  /// Memory that no tensor owns, as with from_blob, may be gone when the forward has returned.
  static bool is_borrowed(const at::Tensor& tensor) {
    return !ManagedMemory::of(tensor) && !tensor.storage().data_ptr().get_context();
  }

  static bool is_among(const Tensors& tensors, const at::Tensor& tensor) {
    return std::any_of(tensors.begin(), tensors.end(),
                       [&](const at::Tensor& each) { return memory_identity(each) == memory_identity(tensor); });
  }

  void save(const at::Tensor& tensor) {
    const PlainMath plain;
    buffers_.push_back({tensor, tensor.clone()});
  }

  bool has_saved(const at::Tensor& tensor) const {
    return std::any_of(buffers_.begin(), buffers_.end(),
                       [&](const Buffer& buffer) { return memory_identity(buffer.tensor) == memory_identity(tensor); });
  }

  Tensors inputs_;
  Tensors scratch_;  // Borrowed memory that the forward wrote. It is neither saved nor checked.
  std::vector<Draw> draws_;
  std::vector<Buffer> buffers_;
  std::vector<Read> reads_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
