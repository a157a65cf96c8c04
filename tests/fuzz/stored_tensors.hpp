// What the readers of weight files promise about every tensor that they return.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "lockstep/weights/stored.hpp"

/// Works the extents out again in floating point, which cannot wrap around.
inline void check_within(const std::vector<lockstep::detail::weights::StoredTensor>& tensors, std::string_view data) {
  for (const auto& tensor : tensors) {
    if (tensor.element == nullptr || std::count(tensor.sizes.begin(), tensor.sizes.end(), 0) > 0) continue;
    long double elements = 1;
    for (std::size_t i = 0; i < tensor.sizes.size(); ++i) {
      if (tensor.sizes[i] < 0 || tensor.strides.at(i) < 0) std::abort();
      elements += static_cast<long double>(tensor.sizes[i] - 1) * static_cast<long double>(tensor.strides[i]);
    }
    if (elements * c10::elementSize(tensor.element->type) != tensor.bytes.size()) std::abort();
    if (tensor.bytes.begin() < data.begin() || tensor.bytes.end() > data.end()) std::abort();
  }
}
