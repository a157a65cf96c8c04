// Named values, for checkpoints.
#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <string>
#include <vector>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each is a dense tensor, an integer, a double, a bool or a string. Tensors come back from a checkpoint on the CPU.
using Values = std::map<std::string, c10::IValue>;

using Tensors = std::vector<at::Tensor>;

namespace detail {

template <class T>
void append(std::vector<T>& all, const std::vector<T>& more) {
  for (const T& each : more) all.push_back(each);
}

inline void add_with_prefix(Values& all, const std::string& prefix, const Values& more) {
  for (const auto& [name, value] : more) all[prefix + name] = value;
}

/// The values whose names start with `prefix`, without it.
inline Values under_prefix(const Values& all, const std::string& prefix) {
  Values found;
  for (auto at = all.lower_bound(prefix); at != all.end() && at->first.starts_with(prefix); ++at) {
    found[at->first.substr(prefix.size())] = at->second;
  }
  return found;
}

}  // namespace detail

}}  // namespace lockstep::LOCKSTEP_ABI
