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
    for (const auto& [name, buffer] : buffers_) {
      if (!buffer.has_storage() || !summand.defined() || !summand.has_storage() || !summand.is_alias_of(buffer))
        continue;
      if (at::get_overlap_status(summand, buffer) == at::MemOverlapStatus::No) continue;
      // Batch norm's kernels write their statistics without counting it, but its counter of batches moves with them.
      if (is_written(name) || is_written(name.substr(0, name.rfind('.') + 1) + "num_batches_tracked")) continue;
      fail({method, " was given the buffer ", name, ", in which the step has replaced every rank's values with one ",
            "rank's; to keep each rank's own, name it in the policy LocalBuffers; to sum the copies, pass a clone"});
    }
  }

 private:
  bool is_written(const std::string& name) const {
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      if (buffers_[i].name == name) return write_count(buffers_[i].tensor) != writes_[i];
    }
    return false;
  }

  NamedTensors buffers_;
  std::vector<std::int64_t> writes_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
