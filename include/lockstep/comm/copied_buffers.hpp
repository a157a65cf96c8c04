// Buffers in which every rank holds a copy of one rank's values, so that their sum would leave the others' out.
#pragma once

#include <ATen/MemoryOverlap.h>

#include <vector>

#include "lockstep/compat/storage.hpp"
#include "lockstep/parameters/model.hpp"
#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A buffer counts as a copy from when a trainer has made it equal until someone writes to it.
class CopiedBuffers {
 public:
  void note(const NamedTensors& buffers) {
    buffers_ = buffers;
    writes_.clear();
    for (const NamedTensor& buffer : buffers) writes_.push_back(write_count(buffer.tensor));
  }

  void refuse(const at::Tensor& summand, const char* method) const {
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      const auto& [name, buffer] = buffers_[i];
      if (!buffer.has_storage() || write_count(buffer) != writes_[i]) continue;
      if (!summand.defined() || !summand.has_storage() || !summand.is_alias_of(buffer)) continue;
      if (at::get_overlap_status(summand, buffer) == at::MemOverlapStatus::No) continue;
      fail({method, " was given the buffer ", name, ", in which the step has replaced every rank's values with one ",
            "rank's; to keep each rank's own, name it in the policy LocalBuffers"});
    }
  }

 private:
  NamedTensors buffers_;
  std::vector<std::int64_t> writes_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
