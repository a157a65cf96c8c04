// Giving all ranks the tensors of one.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/comm/agree.hpp"
#include "lockstep/gradients/buckets.hpp"
#include "lockstep/gradients/trailer.hpp"
#include "lockstep/parameters/tensor_lists.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Copies the tensors of rank `root` to all, bit for bit. They have the same shapes everywhere.
/// Autograd counts no write, so that its counts stay the same on the root and the others.
inline void broadcast_tensors(Communicator& group, const NamedTensors& named, int root, const Label& label,
                              std::int64_t message_bytes = bucket_bytes) {
  if (group.size() == 1) return;
  const PlainMath plain;
  Tensors tensors;
  for (const NamedTensor& each : named) {
    if (each.tensor.numel() > 0) tensors.push_back(each.tensor.variable_data());
  }
  // Each starts at a multiple of 16 bytes, so that it can be viewed as its own type.
  const auto room = [&](std::size_t i) { return static_cast<std::int64_t>(tensors[i].nbytes() + 15) / 16 * 16; };
  at::Tensor block;  // Reused, since one for each stretch would leave holes in the CPU's heap as large as the model.
  for (std::size_t first = 0, last = 0; first < tensors.size(); first = last) {
    std::int64_t bytes = 0;
    do {
      bytes += room(last++);
    } while (last < tensors.size() && tensors[last].device() == tensors[first].device() &&
             bytes + room(last) <= message_bytes);

    const at::Device device = tensors[first].device();
    if (!block.defined() || block.numel() < bytes || block.device() != device) {
      block.reset();
      const bool more_follow = last < tensors.size();
      block = at::empty({more_follow ? std::max(bytes, message_bytes) : bytes}, at::dtype(at::kByte).device(device));
    }
    const at::Tensor flat = alias(block, 0, {bytes}).zero_();
    const Tensors stretch(tensors.begin() + first, tensors.begin() + last);
    Tensors parts;
    bytes = 0;
    for (std::size_t i = first; i < last; bytes += room(i++))
      parts.push_back(alias_as(flat, tensors[i].dtype(), bytes / tensors[i].element_size(), tensors[i].sizes()));
    if (group.rank() == root) copy_all(parts, stretch);
    group.broadcast(flat, root, label);
    if (group.rank() != root) copy_all(stretch, parts);
  }
}

inline std::uint64_t hash_of_shapes(const NamedTensors& named) {
  Hash hash;
  for (const NamedTensor& each : named) add_shape(hash, each.tensor);
  return hash.value();
}

/// Gives the tensors the types and shapes of rank `root`'s, as when a forward has sized a buffer that an idle rank has
/// not.
[[gnu::cold]] inline void broadcast_shapes(Communicator& group, const NamedTensors& named, int root,
                                           const Label& label) {
  if (group.size() == 1 || named.empty()) return;
  std::string own;
  for (const NamedTensor& each : named) own += group.rank() == root ? pack_shape(each.tensor) : "";
  const std::string roots = gather_text(group, own, label)[root];
  std::string_view rest = roots;
  for (const NamedTensor& each : named) {
    const auto [type, sizes] = take_shape(rest);
    if (each.tensor.scalar_type() == type && each.tensor.sizes() == sizes) continue;
    each.tensor.set_data(at::empty(sizes, at::dtype(type).device(each.tensor.device())));
  }
}

/// Finds out through a trailer which is the lowest member that has run a batch, and so has the buffers to copy.
class LowestActiveRank {
 public:
  void join(Trailer& trailer, const Communicator& group, bool has_run) {
    have_run_.assign(group.size(), false);
    have_run_[group.rank()] = has_run;
    trailer.flags(have_run_);
  }

  /// It is 0 if none has.
  int get() const {
    const auto found = std::find(have_run_.begin(), have_run_.end(), true);
    return found == have_run_.end() ? 0 : static_cast<int>(found - have_run_.begin());
  }

 private:
  std::vector<bool> have_run_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
