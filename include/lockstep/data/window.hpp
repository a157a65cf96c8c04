// The batches of one step.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Owns its batches. `step` knows a window by this type, since a batch may itself be a range.
template <class Batch>
class Window {
 public:
  Window() = default;

  Window(std::initializer_list<Batch> batches)
    requires std::copy_constructible<Batch>
      : batches_(batches) {}

  template <std::same_as<Batch>... Batches>
    requires(sizeof...(Batches) > 0)
  explicit Window(Batches... batches) {
    (push_back(std::move(batches)), ...);
  }

  explicit Window(std::vector<Batch> batches) : batches_(std::move(batches)) {}

  void push_back(Batch batch) { batches_.push_back(std::move(batch)); }
  void clear() { batches_.clear(); }

  std::size_t size() const { return batches_.size(); }
  bool empty() const { return batches_.empty(); }
  Batch& operator[](std::size_t index) { return batches_[index]; }
  const Batch& operator[](std::size_t index) const { return batches_[index]; }
  auto begin() { return batches_.begin(); }
  auto end() { return batches_.end(); }
  auto begin() const { return batches_.begin(); }
  auto end() const { return batches_.end(); }

 private:
  std::vector<Batch> batches_;
};

template <class Batch, class... More>
Window(Batch, More...) -> Window<Batch>;

namespace detail {

/// How far the windows of a pass have come. It is the same on all ranks.
struct PassCount {
  std::int64_t batches = 0;   // That the windows so far had room for.
  std::int64_t promised = 0;  // Steps that all ranks will take without asking whether any has a batch left.
};

template <class T>
inline constexpr bool is_window = false;
template <class Batch>
inline constexpr bool is_window<Window<Batch>> = true;

/// A window holds a batch that cannot be copied by reference.
template <class Batch>
auto& unwrap(Batch& batch) {
  if constexpr (std::same_as<std::unwrap_reference_t<std::remove_const_t<Batch>>, std::remove_const_t<Batch>>) {
    return batch;
  } else {
    return batch.get();
  }
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
