// Finding parameters that lie over the same memory.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "lockstep/compat/managed_memory.hpp"
#include "lockstep/parameters/model.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The addresses from a tensor's first element to just past its last.
struct Extent {
  explicit Extent(const at::Tensor& tensor)
      : begin(reinterpret_cast<std::intptr_t>(tensor.const_data_ptr())), end(begin + tensor.element_size()) {
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      end += (tensor.size(dim) - 1) * tensor.stride(dim) * tensor.element_size();
    }
  }

  std::int64_t begin;
  std::int64_t end;
};

/// Tensors whose extents meet may still interleave, as the columns of one matrix do.
[[gnu::cold]] inline bool share_an_element(const at::Tensor& a, const at::Tensor& b) {
  const Extent first(a), second(b);
  if (a.device() != b.device() || first.end <= second.begin || second.end <= first.begin) return false;
  if (a.element_size() != b.element_size()) return true;
  const std::int64_t origin = std::min(first.begin, second.begin);
  const at::Tensor marks = at::zeros({(std::max(first.end, second.end) - origin) / a.element_size() + 1}, at::kBool);
  marks.as_strided(a.sizes(), a.strides(), (first.begin - origin) / a.element_size()).fill_(true);
  return marks.as_strided(b.sizes(), b.strides(), (second.begin - origin) / a.element_size()).any().item<bool>();
}

/// Two ranks' shards, or two master copies, would each apply only one of the two updates to such an element.
[[gnu::cold]] inline void refuse_overlaps(const NamedTensors& parameters) {
  std::vector<std::pair<std::int64_t, std::size_t>> by_address;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& tensor = parameters[i].tensor;
    if (tensor.numel() > 0 && tensor.requires_grad() && !ManagedMemory::of(tensor))
      by_address.emplace_back(Extent(tensor).begin, i);
  }
  std::sort(by_address.begin(), by_address.end());
  const auto nth = [&](std::size_t position) { return by_address[position].second; };

  for (std::size_t first = 0; first < by_address.size(); ++first) {
    const at::Tensor& tensor = parameters[nth(first)].tensor;
    for (std::size_t second = first + 1; second < by_address.size(); ++second) {
      const at::Tensor& other = parameters[nth(second)].tensor;
      if (Extent(other).begin >= Extent(tensor).end) break;
      if (!share_an_element(tensor, other)) continue;
      fail({"parameters ", parameters[std::min(nth(first), nth(second))].name, " and ",
            parameters[std::max(nth(first), nth(second))].name,
            " are two tensors over one memory, so sharding or master weights would lose an update; ",
            "to tie them, register one tensor twice"});
    }
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
