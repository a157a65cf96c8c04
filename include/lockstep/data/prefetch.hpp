// Copying the next batch to the device while this one trains.
#pragma once

#include <ATen/core/Tensor.h>

#include <iterator>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>

#include "lockstep/data/reader.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Copies tensors to a device. For a GPU they go from pinned memory, on a stream of their own.
class Uploader {
 public:
  explicit Uploader(at::Device device);

  /// Replaces `tensor` with a copy on the device, which may still be under way.
  void start(at::Tensor& tensor);
  /// Makes this thread's stream wait for the copies started so far. The host does not wait.
  void join();

 private:
  at::Device device_;
  std::optional<c10::Stream> stream_;
  Tensors under_way_;
};

template <class Part>
void upload_tensors(Part& part, Uploader& uploader) {
  using Plain = std::remove_const_t<Part>;
  if constexpr (std::same_as<Part, at::Tensor>) {
    uploader.start(part);
  } else if constexpr (std::is_arithmetic_v<Plain> || std::is_enum_v<Plain> ||
                       std::convertible_to<Plain, std::string_view>) {
    return;
  } else if constexpr (requires { part.tensors(); }) {
    auto tensors = part.tensors();
    upload_tensors(tensors, uploader);
  } else if constexpr (ranges::range<Part&>) {
    for (auto& element : part) upload_tensors(element, uploader);
  } else if constexpr (requires { std::tuple_size<Plain>::value; }) {
    std::apply([&](auto&... elements) { (upload_tensors(elements, uploader), ...); }, part);
  } else if constexpr (requires { typename Plain::DataType; }) {  // A torch::data::Example.
    upload_tensors(part.data, uploader);
    if constexpr (requires { part.target; }) upload_tensors(part.target, uploader);
  } else {
    static_assert(sizeof(Part) == 0,
                  "lockstep: prefetch cannot find this batch's tensors. Give it a member such as "
                  "`auto tensors() { return std::tie(x, y); }`.");
  }
}

/// A range-v3 input view. `Source` is a reference if it is borrowed. Copies share their position.
template <class Source>
class Prefetched : public ranges::view_base {
  using Range = Iterable<Source>;

  struct State {
    using Item = typename Reader<Range>::Batch;

    State(Source&& batches, at::Device device) : source(std::forward<Source>(batches)), uploader(device) {}

    void read_ahead() {
      ahead.reset();
      if (auto batch = reader->read()) upload_tensors(ahead.emplace(std::move(*batch)), uploader);
    }

    /// Null at the end.
    Item* current() {
      if (std::exchange(stale, false)) {
        // The wait comes first, so that it does not cover the copy of the batch after this one.
        uploader.join();
        ready.reset();
        if (ahead) ready.emplace(std::move(*ahead));
        if (ready) read_ahead();
      }
      return ready ? &*ready : nullptr;
    }
    void advance() { stale = true; }

    /// A generator would not make that batch again, so the next pass starts with it.
    bool keeps_ahead() const { return BatchGenerator<Range> && ahead.has_value(); }

    Source source;
    Uploader uploader;
    std::optional<Reader<Range>> reader;
    std::optional<Item> ready;
    std::optional<Item> ahead;
    bool stale = true;  // `ready` has been passed, and the next batch is not yet wanted.
  };

 public:
  Prefetched() = default;
  Prefetched(Source&& source, at::Device device)
      : state_(detail::new_shared<State>(std::forward<Source>(source), device)) {}

  LazyIterator<State> begin() const {
    state_->reader.emplace(iterable(state_->source));
    if (!state_->keeps_ahead()) state_->read_ahead();
    state_->stale = true;
    return {state_.get()};
  }
  std::default_sentinel_t end() const { return {}; }

  std::size_t size() const
    requires ranges::sized_range<Range&>
  {
    return static_cast<std::size_t>(ranges::size(iterable(state_->source))) + (state_->keeps_ahead() ? 1 : 0);
  }

  /// A loader without workers may draw random numbers for the batch that is read ahead, which a resume has to repeat.
  SourceTraits source_traits() const {
    SourceTraits traits = traits_of(state_->source);
    ++traits.reads_ahead;
    if (traits.is_loader && !traits.has_workers) traits.seekable = false;
    return traits;
  }

  void abandon_sources_pass() const { abandon_pass(state_->source); }

 private:
  std::shared_ptr<State> state_;
};

template <class Source>
inline constexpr bool generates<Prefetched<Source>> = BatchGenerator<Iterable<Source>>;
template <class Source>
inline constexpr bool generates_ahead<Prefetched<Source>> = BatchGenerator<Iterable<Source>>;

}  // namespace detail

/// A view of `batches`, a range or a loader, with their tensors on `device`. It reads one batch ahead. It owns an
/// rvalue, and borrows an lvalue.
template <class Batches>
detail::Prefetched<Batches> prefetch(Batches&& batches, at::Device device) {
  return {std::forward<Batches>(batches), device};
}

}}  // namespace lockstep::LOCKSTEP_ABI
