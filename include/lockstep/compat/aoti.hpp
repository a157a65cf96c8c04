// Loads and runs AOTInductor's packages.
#pragma once

#include <ATen/DynamicLibrary.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <caffe2/serialize/inline_container.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/support/file.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/text.hpp"
#include "lockstep/support/values.hpp"
#include "lockstep/support/xxh64.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A package's files in a temporary folder, since LibTorch finds them by their names.
class UnpackedPackage : Immovable {
 public:
  [[gnu::cold]] void unpack(const std::string& package) {
    std::istringstream stream(package);
    caffe2::serialize::PyTorchStreamReader archive(&stream);
    std::map<std::string, std::string> files;
    for (const std::string& record : archive.getAllRecords()) {
      if (!record.starts_with("data/") || record.ends_with(".cpp")) continue;
      const auto [data, size] = archive.getRecord(record);
      const std::string_view bytes(static_cast<const char*>(data.get()), size);
      files[record.substr(record.rfind('/'))] = record.ends_with(".so") ? path_in_memory(bytes) : std::string(bytes);
    }

    const char* const temporary = std::getenv("TMPDIR");
    std::string pattern = text({temporary != nullptr && *temporary != '\0' ? temporary : "/tmp", "/lockstep-XXXXXX"});
    if (::mkdtemp(pattern.data()) == nullptr) fail({"cannot make the folder ", pattern, ": ", last_system_error()});
    folder = pattern;
    for (const auto& [name, contents] : files) {
      const std::string& path = paths_.emplace_back(folder + name);
      has_kernel_files = has_kernel_files || name.ends_with(".cubin");
      if (name.ends_with(".so")) {
        library = path;
        if (::symlink(contents.c_str(), path.c_str()) != 0) fail({"cannot make ", path, ": ", last_system_error()});
      } else {
        File(path, O_WRONLY | O_CREAT).write(contents);
      }
    }
  }

  ~UnpackedPackage() {
    for (const std::string& path : paths_) ::unlink(path.c_str());
    ::rmdir(folder.c_str());
  }

  std::string folder, library;
  bool has_kernel_files = false;  // A GPU reads such a file only when the kernel first runs.

 private:
  /// A library's unique symbols keep it from ever being unloaded. So equal ones share one file, and are loaded once.
  static std::string path_in_memory(std::string_view library) {
    static std::mutex mutex;
    static std::map<std::uint64_t, Descriptor> known;
    const std::scoped_lock lock(mutex);
    const auto path_of = [](const Descriptor& file) { return text({"/proc/self/fd/", file.get()}); };
    Descriptor& kept = known[xxh64(library)];
    if (!kept) {
      Descriptor file(::memfd_create("lockstep-package", MFD_CLOEXEC));
      if (!file) fail({"cannot make a file in memory: ", last_system_error()});
      File(path_of(file), O_WRONLY).write(library);
      kept = std::move(file);
    }
    return path_of(kept);
  }

  Strings paths_;
};

/// What a package tells its host between its kernels. lockstep_export/compat/host_calls.py writes the other side.
class PackageListener {
 public:
  /// The next kernels read this argument, or a view of it.
  virtual void needs(std::size_t argument) = 0;
  /// All kernels so far have been started. This also comes first of all.
  virtual void needs_nothing() = 0;
  /// No later kernel touches this result. If it is moved from, the package lets go of it and returns a stand-in.
  virtual void has_made(std::size_t result, at::Tensor& tensor) = 0;

 protected:
  ~PackageListener() = default;
};

/// While it lives, a package's calls on this thread reach a listener. No exception passes through the package.
class HostCalls : Immovable {
 public:
  enum Event : std::uint8_t { needs, needs_nothing, has_made };
  /// Returns whether the package has to stop. `result` is a view of `memory`, or the same.
  using Function = bool (*)(void* host, int event, int index, at::Tensor* result, at::Tensor* memory);
  using Connect = void (*)(Function, void* host);

  HostCalls(Connect connect, PackageListener& listener) : connect_(connect), listener_(listener) {
    connect(receive, this);
  }
  ~HostCalls() { connect_(nullptr, nullptr); }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static bool receive(void* host, int event, int index, at::Tensor* result, at::Tensor* memory) {
    HostCalls& self = *static_cast<HostCalls*>(host);
    try {
      if (event == needs) self.listener_.needs(index);
      if (event == needs_nothing) self.listener_.needs_nothing();
      if (event != has_made) return false;
      const at::TensorOptions options = result->options();
      self.listener_.has_made(index, *result);
      if (!result->defined()) *memory = *result = at::empty({0}, options);
    } catch (...) {
      self.error_ = std::current_exception();
    }
    return self.error_ != nullptr;
  }

  Connect connect_;
  PackageListener& listener_;
  std::exception_ptr error_;
};

/// One compiled graph. It checks nothing of what it is given, and knows nothing of autograd.
class AotiPackage {
 public:
  /// The files go as soon as they are loaded, so that a process may end in any way and leave none.
  AotiPackage(const std::string& bytes, at::Device device) : device_(device) {
    files_->unpack(bytes);
    const auto make = torch::inductor::getAOTIModelRunnerRegistry().at(c10::DeviceTypeName(device.type(), true));
    // Without its own threads and events, a package may run while a CUDA graph is being captured.
    runner_ = make(files_->library, 1, device.str(), files_->folder, /*run_single_threaded=*/true);
    // The runner has it open, and keeps it so.
    if (void* const library = ::dlopen(files_->library.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
      connect_ = reinterpret_cast<HostCalls::Connect>(::dlsym(library, "lockstep_connect"));
      ::dlclose(library);
    }
    if (!files_->has_kernel_files) files_.reset();
  }

  /// False for one in the first release's files.
  bool calls_its_host() const { return connect_ != nullptr; }

  /// Frees each argument after its last use, if nothing else holds it. On a GPU it runs on the current stream.
  Tensors run(Tensors arguments, PackageListener* listener) {
    // The graph has its casts already, and it calls ATen for some operators.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::DeviceGuard on_device(device_);
    const std::scoped_lock lock(mutex_);
    // An OperatorWatch must see one operator. The package allocates behind the dispatcher's back, so its own calls
    // would seem to write to tensors that are older than the watch.
    RECORD_FUNCTION("lockstep::compiled", std::vector<c10::IValue>(arguments.begin(), arguments.end()));
    std::optional<HostCalls> calls;
    if (listener && connect_) calls.emplace(connect_, *listener);
    try {
      Tensors results = runner_->boxed_run(std::move(arguments));
      RECORD_OUTPUTS(results);
      return results;
    } catch (const std::exception&) {
      if (calls) calls->rethrow();
      throw;
    }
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
  at::Device device_;
  std::unique_ptr<UnpackedPackage> files_ = std::make_unique<UnpackedPackage>();
  std::unique_ptr<torch::inductor::AOTIModelContainerRunner> runner_;
  HostCalls::Connect connect_ = nullptr;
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
