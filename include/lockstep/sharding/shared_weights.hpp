// On one machine's CPU the ranks keep their pieces side by side in shared memory, so gathering a weight copies nothing.
#pragma once

#include <memory>

#include "lockstep/comm/agree.hpp"
#include "lockstep/comm/shm/segment.hpp"
#include "lockstep/parameters/shard_map.hpp"
#include "lockstep/support/heap.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline std::size_t whole_pages(std::size_t bytes) { return (bytes + page_bytes() - 1) / page_bytes() * page_bytes(); }

/// A collective. Returns a flat tensor for each weight, over the same memory on all ranks, or none if they cannot
/// share.
[[gnu::cold]] inline Tensors share_room_for(const Tensors& weights, Communicator& ranks, const Label& label) {
  std::size_t bytes = 0;
  for (const at::Tensor& weight : weights) bytes += whole_pages(weight.nbytes());
  if (!ranks.shares_memory() || bytes == 0 || !std::ranges::all_of(weights, &at::Tensor::is_cpu)) return {};

  std::shared_ptr<Segment> segment;
  Address address;
  try {
    run_on_all_ranks(ranks, label, [&] {
      if (ranks.rank() == 0) address = (segment = new_shared<Segment>(bytes))->address();
    });
    ranks.broadcast(at::from_blob(&address, {sizeof address}, at::kByte), 0, label);
    run_on_all_ranks(ranks, label, [&] { segment = segment ? segment : new_shared<Segment>(address); });
  } catch (const Error&) {
    if (ranks.rank() == 0) warn({current_cause(), "; gathering the weights in chunks instead"});
    return {};
  }
  segment->disown();
  segment->close_descriptor();
  Tensors flats;
  char* next = segment->data();
  for (const at::Tensor& weight : weights) {
    flats.push_back(at::from_blob(next, {weight.numel()}, [segment](void*) {}, weight.options()));
    next += whole_pages(weight.nbytes());
  }
  return flats;
}

/// Takes the other ranks' pages of such a tensor out of this process's resident memory. They keep their contents.
inline void unmap_all_but(Span own, const at::Tensor& shared) {
  char* const start = static_cast<char*>(shared.mutable_data_ptr());
  const std::size_t end = (own.begin + own.length) * shared.itemsize();
  drop_pages(start, own.begin * shared.itemsize());
  drop_pages(start + end, whole_pages(shared.nbytes()) - end);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
