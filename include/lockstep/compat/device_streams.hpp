// A device's streams, reached without the headers of CUDA.
#pragma once

#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The stream to which this thread sends its work.
inline c10::Stream current_stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// A stream from LibTorch's pool, which runs beside the default one.
inline c10::Stream pooled_stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
