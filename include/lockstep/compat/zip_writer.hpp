// Writing LibTorch's zip container.
#pragma once

#include <c10/util/FunctionRef.h>
#include <caffe2/serialize/inline_container.h>
#include <exception>
#include <string>
#include <string_view>
#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using AddRecord = c10::function_ref<void(const std::string& name, std::string_view bytes)>;

/// Hands the bytes of an archive with the records of `fill` to `write`, and throws what that has thrown. LibTorch's
/// writer calls it from C and from its destructor, and so must never hear of an error.
[[gnu::cold]] inline void write_zip(c10::function_ref<void(std::string_view)> write,
                                    c10::function_ref<void(AddRecord)> fill) {
  std::exception_ptr error;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, std::size_t size) {
    try {
      if (!error) write({static_cast<const char*>(data), size});
    } catch (...) {
      error = std::current_exception();
    }
    return size;
  });
  fill([&](const std::string& name, std::string_view bytes) {
    if (error) std::rethrow_exception(error);
    writer.writeRecord(name, bytes.data(), bytes.size());
  });
  writer.writeEndOfFile();
  if (error) std::rethrow_exception(error);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
