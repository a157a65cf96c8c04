// Counting the bytes of LibTorch's CPU tensors. Unlike the resident size, that does not depend on malloc's habits.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstring>

namespace allocations {

/// While it lives, it counts the tensors that are made, on any thread.
class Meter {
 public:
  Meter() {
    static Counting counting;  // Tensors may outlive the meter.
    c10::SetCPUAllocator(&counting, priority);
    peak_bytes = start_;
  }
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter() { c10::SetCPUAllocator(original_, priority); }

  /// The most that was held at once since the last `restart`, by tensors made since the meter was.
  std::int64_t peak() const { return peak_bytes - start_; }
  /// The sizes of all tensors made since the meter was, freed or not.
  std::int64_t total() const { return total_bytes - total_at_start_; }
  static void restart() { peak_bytes = live_bytes.load(); }

 private:
  static constexpr std::uint8_t priority = 100;
  static constexpr std::size_t header = 64;  // It holds the size, and keeps the alignment.
  static inline std::atomic<std::int64_t> live_bytes = 0, peak_bytes = 0, total_bytes = 0;

  struct Counting final : c10::Allocator {
    c10::DataPtr allocate(std::size_t bytes) override {
      if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
      char* const block = static_cast<char*>(c10::alloc_cpu(header + bytes));
      const auto size = static_cast<std::int64_t>(bytes);
      std::memcpy(block, &size, sizeof size);
      total_bytes += size;
      const std::int64_t now = live_bytes += size;
      for (std::int64_t seen = peak_bytes; seen < now && !peak_bytes.compare_exchange_weak(seen, now);) {
      }
      return {block + header, block + header, release, c10::kCPU};
    }

    static void release(void* data) {
      if (!data) return;
      char* const block = static_cast<char*>(data) - header;
      std::int64_t size = 0;
      std::memcpy(&size, block, sizeof size);
      live_bytes -= size;
      c10::free_cpu(block);
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }
    void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
  };

  c10::Allocator* original_ = c10::GetCPUAllocator();
  std::int64_t start_ = live_bytes;
  std::int64_t total_at_start_ = total_bytes;
};

}  // namespace allocations
