// A device's work, recorded once and replayed.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <memory>

#include "lockstep/config.hpp"
#include "lockstep/support/on_demand.hpp"

#if LOCKSTEP_WITH_NCCL
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class DeviceGraph {
 public:
  virtual ~DeviceGraph() = default;

  /// Runs the same kernels, on the same addresses and with the same host numbers. The device's default generator
  /// advances. No host code runs, so autograd's counts of writes stay as they are.
  virtual void replay() = 0;
};

class GraphRecorder {
 public:
  virtual ~GraphRecorder() = default;

  /// How often some work must have run before it can be recorded.
  virtual int warm_up_runs() const = 0;

  /// Runs `work` where `record` would. What it sets up on first use, and autograd's nodes, then suit a recording.
  virtual void run(c10::function_ref<void()> work) = 0;

  /// Runs only the host's part of `work`, whose tensors get their values at each replay. If a `neighbour` is given,
  /// the graph reuses the memory that it and its own neighbours have freed, so a replay of one spoils the results of
  /// those recorded after it.
  virtual std::shared_ptr<DeviceGraph> record(c10::function_ref<void()> work, DeviceGraph* neighbour) = 0;
};

// CUDA's headers are at hand only in a build with NCCL.
#if LOCKSTEP_WITH_NCCL
class CudaGraphRecorder final : public GraphRecorder {
 public:
  // The default stream cannot record. The streams of normal priority are handed out in turn, also to other threads.
  explicit CudaGraphRecorder(c10::Device device)
      : stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())) {}

  /// Libraries choose their kernels and make their workspaces in the first runs, which a graph cannot hold.
  int warm_up_runs() const override { return 3; }

  void run(c10::function_ref<void()> work) override {
    const c10::cuda::CUDAStream callers = c10::cuda::getCurrentCUDAStream(stream_.device_index());
    const c10::cuda::CUDAStreamGuard on_stream(stream_);
    order(callers, stream_);
    work();
    order(stream_, callers);
  }

  std::shared_ptr<DeviceGraph> record(c10::function_ref<void()> work, DeviceGraph* neighbour) override {
    // A graph has memory of its own, and nothing cached can be freed for it while it is recorded.
    c10::cuda::CUDACachingAllocator::emptyCache();
    const auto made = new_shared<Graph>();
    made->pool = neighbour != nullptr ? static_cast<Graph*>(neighbour)->pool : at::cuda::graph_pool_handle();
    run([&] {
      // Other threads go on using CUDA meanwhile, as NCCL's watchdog does.
      made->graph.capture_begin(made->pool, cudaStreamCaptureModeThreadLocal);
      try {
        work();
      } catch (...) {
        abandon(made);
        throw;
      }
      made->graph.capture_end();
    });
    return made;
  }

 private:
  struct Graph final : DeviceGraph {
    void replay() override { graph.replay(); }

    at::cuda::CUDAGraph graph;
    c10::cuda::MempoolId_t pool;
  };

  static void order(c10::Stream earlier, c10::Stream later) {
    c10::Event event(c10::kCUDA);
    event.record(earlier);
    event.block(later);
  }

  /// Ending a spoilt recording throws too, halfway, and says less than the first error.
  void abandon(const std::shared_ptr<Graph>& spoilt) const {
    try {
      spoilt->graph.capture_end();
      return;
    } catch (const c10::Error&) {
      new std::shared_ptr<Graph>(spoilt);  // Leaked, since the allocators may still point to it.
    }
    try {
      c10::cuda::CUDACachingAllocator::endAllocateToPool(stream_.device_index(), spoilt->pool);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): this version of LibTorch had got that far.
    }
  }

  c10::cuda::CUDAStream stream_;
};
#endif

/// LibTorch has no graphs for the CPU. Tests put a stand-in here.
inline std::shared_ptr<GraphRecorder> (*make_cpu_recorder)() = nullptr;

/// Null if this build cannot record on that device.
inline std::shared_ptr<GraphRecorder> make_recorder(c10::Device device) {
#if LOCKSTEP_WITH_NCCL
  if (device.is_cuda()) return new_shared<CudaGraphRecorder>(device);
#endif
  return device.is_cpu() && make_cpu_recorder != nullptr ? make_cpu_recorder() : nullptr;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
