// Counts the live bytes of LibTorch's CPU tensors, on all threads.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace bench {

/// Each block has its size in front of it:   | size, padded to LibTorch's alignment | the caller's bytes |
class CountingAllocator final : public c10::Allocator {
 public:
  /// Tensors made from now on are counted.
  static void install() {
    static CountingAllocator allocator;
    c10::SetCPUAllocator(&allocator, /*priority=*/1);
  }

  static std::int64_t live_bytes() { return live_; }
  static std::int64_t peak_bytes() { return peak_; }
  static void reset_peak() { peak_ = live_.load(); }

  c10::DataPtr allocate(std::size_t bytes) override {
    auto* const block = static_cast<std::byte*>(c10::alloc_cpu(header + bytes));
    const auto size = static_cast<std::int64_t>(bytes);
    std::memcpy(block, &size, sizeof size);
    const std::int64_t live = live_ += size;
    for (std::int64_t peak = peak_; peak < live && !peak_.compare_exchange_weak(peak, live);) {
    }
    return {block + header, block + header, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void release(void* data) {
    if (data == nullptr) return;
    std::byte* const block = static_cast<std::byte*>(data) - header;
    std::int64_t size = 0;
    std::memcpy(&size, block, sizeof size);
    live_ -= size;
    c10::free_cpu(block);
  }

  static constexpr std::size_t header = c10::gAlignment;
  static inline std::atomic<std::int64_t> live_ = 0;
  static inline std::atomic<std::int64_t> peak_ = 0;
};

}  // namespace bench
