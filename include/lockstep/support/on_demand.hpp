// Shared objects and threads that cost compile time only in the programs that use them.
//
// For each virtual call, g++ compiles every override that it knows of, and all that those call, in case it can guess
// the target. The standard library destroys a shared object, and runs a thread, by a virtual call with an override for
// each type. Here those go through a pointer to a function.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// In place of `std::make_shared`.
template <class T, class... Arguments>
std::shared_ptr<T> new_shared(Arguments&&... arguments) {
  void (*const destroy)(const void*) = [](const void* object) { delete static_cast<const T*>(object); };
  T* const made = new T(std::forward<Arguments>(arguments)...);
  return {std::shared_ptr<const void>(static_cast<const void*>(made), destroy), made};
}

inline std::thread start_thread(std::function<void()> work) { return std::thread(std::move(work)); }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
