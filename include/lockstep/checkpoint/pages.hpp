// Getting fresh memory from the kernel, which takes several times as long as filling it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "lockstep/support/guards.hpp"
#include "lockstep/support/heap.hpp"
#include "lockstep/support/on_demand.hpp"
#include "lockstep/support/tensors.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Has the kernel supply the pages in one call, and not in a fault for each. The bytes there may change.
inline void populate_pages(char* data, std::size_t bytes) {
  const std::size_t page = page_bytes();
  const std::size_t head = reinterpret_cast<std::uintptr_t>(data) % page;
#ifdef MADV_POPULATE_WRITE
  if (bytes == 0 || ::madvise(data - head, head + bytes, MADV_POPULATE_WRITE) == 0) return;
#endif
  // Linux before 5.14 lacks that call.
  for (std::size_t i = (page - head) % page; i < bytes; i += page) data[i] = 0;
}

/// Populates tensors on a thread of its own. Their values are undefined, and nothing else may use them until `wait`.
class PagePopulator : Immovable {
 public:
  ~PagePopulator() { cancel(); }

  [[gnu::cold]] void start(Tensors fresh) {
    wait();
    cancelled_ = false;
    thread_ = start_thread([this, fresh = std::move(fresh)] {
      for (const at::Tensor& tensor : fresh) populate_in_pieces(tensor);
    });
  }

  void wait() {
    if (thread_.joinable()) thread_.join();
  }

  void cancel() {
    cancelled_ = true;
    wait();
  }

 private:
  /// During each call the kernel holds a lock that training needs whenever malloc maps or unmaps memory.
  void populate_in_pieces(const at::Tensor& tensor) const {
    constexpr std::size_t piece = std::size_t{256} << 10;
    char* const data = static_cast<char*>(tensor.mutable_data_ptr());
    for (std::size_t done = 0; done < tensor.nbytes() && !cancelled_; done += piece)
      populate_pages(data + done, std::min(piece, tensor.nbytes() - done));
  }

  std::thread thread_;
  std::atomic<bool> cancelled_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
