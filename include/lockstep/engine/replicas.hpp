// Making the ranks' tensors equal, and checking that they are.
#pragma once

#include <span>
#include <vector>

#include "lockstep/comm/agree.hpp"
#include "lockstep/engine/buckets.hpp"
#include "lockstep/engine/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Cuts `tensors` into stretches of one device and widened type, each about a bucket's size at most.
inline void for_each_stretch(std::span<const at::Tensor> tensors, bool any_type,
                             c10::function_ref<void(std::span<const at::Tensor>, std::int64_t)> visit) {
  while (!tensors.empty()) {
    const at::Tensor& first = tensors[0];
    std::size_t count = 0;
    std::int64_t elements = 0;
    for (; count < tensors.size() && (count == 0 || (elements + tensors[count].numel()) * 4 <= Buckets::bucket_bytes);
         ++count) {
      const at::Tensor& next = tensors[count];
      if (next.device() != first.device() || (!any_type && widened(next.scalar_type()) != widened(first.scalar_type())))
        break;
      elements += next.numel();
    }
    if (elements > 0) visit(tensors.first(count), elements);
    tensors = tensors.subspan(count);
  }
}

/// Copies the tensors of rank `root` to all, bit for bit.
inline void broadcast_tensors(Communicator& group, const NamedTensors& named, int root, const Label& label) {
  if (group.size() == 1) return;
  const PlainMath plain;
  std::vector<at::Tensor> tensors;
  for (const NamedTensor& each : named) {
    if (each.tensor.layout() != at::kStrided)
      fail({each.name, " is sparse, and cannot be copied between ranks; make it dense"});
    if (each.tensor.numel() > 0) tensors.push_back(each.tensor);
  }
  for_each_stretch(tensors, true, [&](std::span<const at::Tensor> stretch, std::int64_t) {
    // Each starts at a multiple of 16 bytes, so that it can be viewed as its own type.
    std::vector<std::int64_t> offsets{0};
    for (const at::Tensor& tensor : stretch)
      offsets.push_back(offsets.back() + static_cast<std::int64_t>(tensor.nbytes() + 15) / 16 * 16);
    const at::Tensor flat = at::zeros({offsets.back()}, stretch[0].options().dtype(at::kByte));
    const auto part = [&](std::size_t i) {
      return flat.narrow(0, offsets[i], static_cast<std::int64_t>(stretch[i].nbytes()))
          .view(stretch[i].scalar_type())
          .view(stretch[i].sizes());
    };
    for (std::size_t i = 0; group.rank() == root && i < stretch.size(); ++i) part(i).copy_(stretch[i]);
    group.broadcast(flat, root, label);
    for (std::size_t i = 0; group.rank() != root && i < stretch.size(); ++i) overwrite(stretch[i], part(i));
  });
}

/// Replaces each tensor with its mean over the ranks.
inline void average_tensors(Communicator& group, std::span<const at::Tensor> tensors, const Label& label) {
  if (group.size() == 1) return;
  const PlainMath plain;
  for_each_stretch(tensors, false, [&](std::span<const at::Tensor> stretch, std::int64_t elements) {
    const at::Tensor flat = at::empty({elements}, stretch[0].options().dtype(widened(stretch[0].scalar_type())));
    std::vector<at::Tensor> parts;
    std::int64_t offset = 0;
    for (const at::Tensor& tensor : stretch) {
      parts.push_back(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()).copy_(tensor));
      offset += tensor.numel();
    }
    group.all_reduce(flat, label);
    flat.div_(group.size());
    for (std::size_t i = 0; i < stretch.size(); ++i) stretch[i].copy_(parts[i]);
  });
}

/// Throws on every rank, naming the first tensor whose checksums differ.
[[gnu::cold]] inline void verify_replicas(Communicator& group, Registry& registry, std::int64_t step) {
  Strings facts;
  for (const NamedTensor& each : registry.parameters())
    facts.push_back(text({"parameter ", each.name, " with checksum ", hex(checksum(each.tensor))}));
  for (const NamedTensor& each : registry.buffers())
    facts.push_back(text({"buffer ", each.name, " with checksum ", hex(checksum(each.tensor))}));
  agree(group, facts, {"verify()", step}, text({"the replicas differ after step ", step}).c_str());
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
