// Reading batches one by one, from a range, a torch::data loader or a function.
#pragma once

#include <functional>
#include <iterator>
#include <optional>
#include <range/v3/range/concepts.hpp>
#include <range/v3/range/primitives.hpp>
#include <range/v3/range/traits.hpp>
#include <range/v3/view/generate.hpp>
#include <range/v3/view/generate_n.hpp>
#include <type_traits>
#include <utility>

#include "lockstep/compat/loader.hpp"
#include "lockstep/support/error.hpp"
#include "lockstep/support/nested_tensors.hpp"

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

/// What a source of batches does with those that its sampler names.
struct SourceTraits {
  bool is_loader = false;
  bool has_workers = false;
  bool drop_last = false;
  bool ordered = true;
  /// A loader whose data set, as a `ChunkDataset` does, decides by itself and in its own threads what a batch holds.
  bool stateful = false;
  bool endless = false;
  int reads_ahead = 0;
  /// A pass that starts in mid-epoch is the rest of the whole pass. Of a range of the user's own that is not known.
  bool seekable = false;
};

template <class Range>
inline constexpr bool is_samplers_pass = false;

/// A function that returns the next batch, or an optional that is empty at the end.
template <class Source>
concept BatchFunction = !ranges::range<Source&> && std::invocable<Source&>;

template <class Source>
SourceTraits traits_of(Source& source) {
  using Range = std::remove_cv_t<Iterable<Source>>;
  [[maybe_unused]] auto& range = iterable(source);
  if constexpr (requires { range.options().enforce_ordering; }) {
    const auto& options = range.options();
    return {.is_loader = true,
            .has_workers = options.workers > 0,
            .drop_last = options.drop_last,
            .ordered = options.enforce_ordering || options.workers < 2,
            .stateful = std::is_same_v<typename Range::BatchRequestType, std::size_t>,
            .seekable = true};
  } else if constexpr (BatchFunction<Range>) {
    return {.endless = !Optional<std::remove_cvref_t<std::invoke_result_t<Range&>>>};
  } else if constexpr (requires { range.source_traits(); }) {
    return range.source_traits();
  } else {
    return {.endless = ranges::range_cardinality<Range>::value == ranges::infinite,
            .seekable = is_samplers_pass<Range>};
  }
}

/// Leaves a source ready for another pass, wherever this one stands.
template <class Source>
void abandon_pass(Source& source) {
  [[maybe_unused]] auto& range = iterable(source);
  if constexpr (requires { drop_pending_batches(range); }) drop_pending_batches(range);
  if constexpr (requires { range.abandon_sources_pass(); }) range.abandon_sources_pass();
}

/// Whether a view is, or is built on, one that keeps its latest value until `++`, which only drops it. Left there, a
/// later pass would get it again.
template <class Range>
inline constexpr bool generates = false;
template <template <class...> class View, class... Parts>
inline constexpr bool generates<View<Parts...>> = (generates<std::remove_cvref_t<Parts>> || ...);
template <template <class, bool> class View, class Base, bool Flag>
inline constexpr bool generates<View<Base, Flag>> = generates<Base>;
template <class Function>
inline constexpr bool generates<ranges::generate_view<Function>> = true;
template <class Function>
inline constexpr bool generates<ranges::generate_n_view<Function>> = true;

/// A source whose next pass goes on where the last has left it, and that makes each batch when it is asked.
template <class Range>
concept BatchGenerator = BatchFunction<Range> || generates<std::remove_cv_t<Range>>;

/// Whether a view is, or is built on, one that reads such a source ahead.
template <class Range>
inline constexpr bool generates_ahead = false;
template <template <class...> class View, class... Parts>
inline constexpr bool generates_ahead<View<Parts...>> = (generates_ahead<std::remove_cvref_t<Parts>> || ...);
template <template <class, bool> class View, class Base, bool Flag>
inline constexpr bool generates_ahead<View<Base, Flag>> = generates_ahead<Base>;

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
  static constexpr bool adapts = !requires(Range& range) { range.cached(); };
  // An adaptor's batch that is a view or a pointer may lead into the value that `++` drops.
  static constexpr bool drops_at_once =
      generates<std::remove_cv_t<Range>> && !(adapts && (ranges::view_<Value> || std::is_pointer_v<Value>));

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
    spent_ = !drops_at_once;
    if (!spent_) ++next_;
    return batch;
  }

 private:
  Iterator next_;
  decltype(end_of(std::declval<Range&>())) end_;
  bool spent_ = false;
};

template <BatchFunction Function>
class Reader<Function> {
 public:
  using Batch = typename decltype(std::optional(std::declval<Function&>()()))::value_type;

  explicit Reader(Function& function) : function_(function) {}

  std::optional<Batch> read() {
    std::optional<Batch> batch = ended_ ? std::nullopt : std::optional<Batch>(function_());
    ended_ = !batch;
    return batch;
  }

 private:
  Function& function_;
  bool ended_ = false;
};

/// For a view that reads an item only once it is wanted. `State::current` does that, and is null at the end.
template <class State>
struct LazyIterator {
  using value_type = typename State::Item;
  using difference_type = std::ptrdiff_t;
  using iterator_concept = std::input_iterator_tag;
  using iterator_category = std::input_iterator_tag;

  value_type& operator*() const { return *state->current(); }
  LazyIterator& operator++() {
    if (state->current()) state->advance();
    return *this;
  }
  void operator++(int) { ++*this; }
  bool operator==(std::default_sentinel_t) const { return state->current() == nullptr; }

  State* state = nullptr;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
