// The copies that a background save writes. Training stands still while they are made.
#pragma once

#include <c10/core/InferenceMode.h>

#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "lockstep/checkpoint/pages.hpp"
#include "lockstep/support/streaming.hpp"
#include "lockstep/support/tensors.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Returns the XXH64 of what it copies. Each alone waits for memory, so together they take little longer than one.
/// `to` is aligned as a tensor is.
[[gnu::hot, gnu::noinline]] inline std::uint64_t copy_and_hash(char* to, std::string_view from) {
  constexpr std::size_t piece = 512, line = 64, read_ahead = 4096;
  using Vector = Lanes<float>::Vector;
  const char* const source = from.data();
  Xxh64 hash;
  std::size_t done = 0;
  for (; done + read_ahead + piece <= from.size(); done += piece) {
    for (std::size_t i = done; i < done + piece; i += line) __builtin_prefetch(source + i + read_ahead);
    hash.add({source + done, piece});
    for (std::size_t i = done; i < done + piece; i += sizeof(Vector)) {
      Vector value;
      std::memcpy(&value, source + i, sizeof value);
      store_past_cache(reinterpret_cast<Vector*>(to + i), value);
    }
  }
#if defined(__x86_64__)
  __builtin_ia32_sfence();  // No other fence is sure to order those stores.
#endif
  from.copy(to + done, from.size(), done);
  return hash.add(from.substr(done)).value();
}

/// Keeps its memory from one save to the next, since fresh pages take several times as long as copying.
class Staging {
 public:
  /// Replaces a tensor with its copy on the host, unless it is that already.
  [[gnu::cold]] void replace(const std::string& name, c10::IValue& value) {
    const at::Tensor copy = memory_for(name, value.toTensor());
    if (!copy.is_same(value.toTensor())) value = copy.copy_(value.toTensor().detach());
  }

  /// The same, and returns the XXH64 of its record.
  [[gnu::cold]] std::uint64_t replace_and_hash(const std::string& name, c10::IValue& value) {
    const at::Tensor live = value.toTensor();
    if (!live.is_cpu() || !live.is_contiguous()) {
      replace(name, value);
      return xxh64(bytes_of(value.toTensor()));
    }
    value = memory_for(name, live);
    return copy_and_hash(static_cast<char*>(value.toTensor().mutable_data_ptr()), bytes_of(on_host(live)));
  }

  /// Gets the memory for the copies of these tensors in the background.
  [[gnu::cold]] void reserve(const Values& values) {
    Tensors fresh;
    for (const auto& [name, value] : values) {
      if (value.isTensor() && allocate(name, value.toTensor())) fresh.push_back(copies_[name].toTensor());
    }
    populator_.start(std::move(fresh));
  }

  /// Frees the other copies.
  [[gnu::cold]] void keep_only(const std::set<std::string>& names) {
    populator_.cancel();
    std::erase_if(copies_, [&](const auto& copy) { return !names.contains(copy.first); });
  }

 private:
  /// Returns false if there is a copy that fits already.
  bool allocate(const std::string& name, const at::Tensor& live) {
    c10::IValue& kept = copies_[name];
    if (kept.isTensor() && kept.toTensor().sizes() == live.sizes() &&
        kept.toTensor().scalar_type() == live.scalar_type())
      return false;
    const c10::InferenceMode reusable(false);
    kept = at::empty(live.sizes(), live.scalar_type());
    return true;
  }

  at::Tensor memory_for(const std::string& name, const at::Tensor& live) {
    populator_.wait();
    const bool fresh = allocate(name, live);
    at::Tensor copy = copies_[name].toTensor();
    if (fresh) populate_pages(static_cast<char*>(copy.mutable_data_ptr()), copy.nbytes());
    return copy;
  }

  Values copies_;
  PagePopulator populator_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
