// Reading batches one by one, from a range or a torch::data loader.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <range/v3/range/concepts.hpp>
#include <range/v3/range/primitives.hpp>
#include <range/v3/view/generate.hpp>
#include <range/v3/view/generate_n.hpp>
#include <type_traits>
#include <utility>

#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A loader is no range, though it has `begin` and `end`, and it usually comes in a `unique_ptr`.
template <class Source>
auto& iterable(Source& source) {
  if constexpr (!ranges::range<Source&> && requires { source->begin(); }) {
    if (!source) fail({"the pointer to the batches is null"});
    return *source;
  } else {
    return source;
  }
}

template <class Source>
using Iterable = std::remove_reference_t<decltype(iterable(std::declval<Source&>()))>;

/// These keep their latest value until `++`, which only drops it. Left there, a later pass would get it again.
template <class Range>
inline constexpr bool generates = false;
template <class Function>
inline constexpr bool generates<ranges::generate_view<Function>> = true;
template <class Function>
inline constexpr bool generates<ranges::generate_n_view<Function>> = true;

/// One pass. An iterator's `++` may read the next batch, so it is put off until that batch is wanted.
template <class Range>
class Reader {
  static auto begin_of(Range& range) {
    if constexpr (ranges::range<Range&>) {
      return ranges::begin(range);
    } else {
      return range.begin();
    }
  }

  static auto end_of(Range& range) {
    if constexpr (ranges::range<Range&>) {
      return ranges::end(range);
    } else {
      return range.end();
    }
  }

  using Iterator = decltype(begin_of(std::declval<Range&>()));
  using Reference = decltype(*std::declval<Iterator&>());
  using Value = std::iter_value_t<Iterator>;
  static constexpr bool copies = std::constructible_from<Value, Reference>;
  static constexpr bool refers = !copies && ranges::forward_range<Range&>;

 public:
  using Batch = std::conditional_t<refers, std::reference_wrapper<std::remove_reference_t<Reference>>, Value>;

  explicit Reader(Range& range) : next_(begin_of(range)), end_(end_of(range)) {}

  std::optional<Batch> read() {
    if (std::exchange(spent_, false)) ++next_;
    if (next_ == end_) return std::nullopt;
    std::optional<Batch> batch;
    if constexpr (copies || refers) {
      batch.emplace(*next_);
    } else {
      batch.emplace(std::move(*next_));
    }
    spent_ = !generates<Range>;
    if (!spent_) ++next_;
    return batch;
  }

 private:
  Iterator next_;
  decltype(end_of(std::declval<Range&>())) end_;
  bool spent_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
