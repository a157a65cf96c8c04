// Loads and runs AOTInductor's packages.
#pragma once

#include <ATen/DynamicLibrary.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/support/file.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One compiled graph. It checks nothing of what it is given, and knows nothing of autograd.
class AotiPackage {
 public:
  AotiPackage(std::string_view bytes, at::Device device)
      : device_(device),
        // Without its own threads and events, a package may run while a CUDA graph is being captured.
        loader_(InMemory(bytes).path, "model", /*run_single_threaded=*/true, 1,
                device.is_cpu() ? any : device.index()) {}

  /// Frees each argument after its last use, if nothing else holds it. On a GPU it runs on the current stream.
  std::vector<at::Tensor> run(std::vector<at::Tensor> arguments) {
    // The graph has its casts already, and it calls ATen for some operators.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::DeviceGuard on_device(device_);
    const std::scoped_lock lock(mutex_);
    // An OperatorWatch must see one operator. The package allocates behind the dispatcher's back, so its own calls
    // would seem to write to tensors that are older than the watch.
    RECORD_FUNCTION("lockstep::compiled", std::vector<c10::IValue>(arguments.begin(), arguments.end()));
    std::vector<at::Tensor> results = loader_.boxed_run(std::move(arguments));
    RECORD_OUTPUTS(results);
    return results;
  }

  /// Packages depend on libtorch.so, which linkers drop from a program because it has no symbols of its own.
  static void load_dependencies() {
    Dl_info library{};
    if (::dladdr(reinterpret_cast<void*>(&torch::inductor::getAOTIModelRunnerRegistry), &library) == 0) return;
    const std::string path = library.dli_fname;
    const std::string beside = path.substr(0, path.rfind('/') + 1) + "libtorch.so";
    const at::DynamicLibrary loaded(beside.c_str(), "libtorch.so", /*leak_handle=*/true);
  }

 private:
  static constexpr c10::DeviceIndex any = -1;

  /// The loader takes nothing but a path.
  struct InMemory {
    explicit InMemory(std::string_view bytes) {
      if (!file) fail({"cannot make a file in memory: ", last_system_error()});
      File(path, O_WRONLY).write(bytes);
    }
    Descriptor file{::memfd_create("lockstep-package", MFD_CLOEXEC)};
    std::string path = text({"/proc/self/fd/", file.get()});
  };

  at::Device device_;
  torch::inductor::AOTIModelPackageLoader loader_;
  std::mutex mutex_;
};

/// As in 90 for sm_90. It asks the driver, so that no CUDA header is needed.
[[gnu::cold]] inline int compute_capability(c10::DeviceIndex gpu) {
  at::DynamicLibrary driver("libcuda.so.1");
  const auto find = reinterpret_cast<int (*)(int*, int)>(driver.sym("cuDeviceGet"));
  const auto read = reinterpret_cast<int (*)(int*, int, int)>(driver.sym("cuDeviceGetAttribute"));
  constexpr int major_attribute = 75, minor_attribute = 76;
  int device = 0, major = 0, minor = 0;
  if (find(&device, gpu) != 0 || read(&major, major_attribute, device) != 0 ||
      read(&minor, minor_attribute, device) != 0)
    fail({"the CUDA driver does not describe GPU ", gpu});
  return 10 * major + minor;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
