// Cutting batches into windows, so that every rank takes the same number of steps.
#pragma once

#include <iterator>
#include <memory>
#include <optional>

#include "lockstep/data/reader.hpp"
#include "lockstep/data/window.hpp"
#include "lockstep/step/runner.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// How many batches this rank has, as far as that is known.
struct PassLength {
  std::optional<std::int64_t> batches = std::nullopt;
  bool exact = false;  // Otherwise there may be more or fewer.
};

/// When a pass ends. The ranks ask each other as seldom as they can.
class PassEnd {
 public:
  /// With an exact length, the ranks agree now and never again.
  PassEnd(Runner& runner, PassLength length);

  /// The most batches that any rank has, or is expected to have.
  std::optional<std::int64_t> longest() const { return longest_; }
  /// Of a sized pass.
  std::size_t windows() const;
  bool reached() const { return exact_ && count_.batches >= longest_; }
  PassCount count() const { return count_; }
  void resume(PassCount count) { count_ = count; }

  /// Whether there is another step, given whether this rank has a batch for it.
  bool goes_on(bool has_batch);

 private:
  Runner* runner_;
  bool exact_;
  std::optional<std::int64_t> longest_;
  PassCount count_;
};

/// One pass. `Source` is a reference if it is borrowed.
template <class Source>
class WindowReader {
  using Range = Iterable<Source>;

 public:
  using Item = Window<typename Reader<Range>::Batch>;

  /// `expected` is for a source that does not know its own size.
  WindowReader(Runner& runner, Source&& source, PassLength expected = {})
      : runner_(runner), source_(std::forward<Source>(source)), expected_(expected), end_(runner, length()) {}

  PassEnd& pass_end() { return end_; }
  Item& window() { return window_; }

  /// Returns false, on all ranks, at the end.
  bool read(c10::function_ref<void()> before_batch = nullptr) {
    window_.clear();
    Reader<Range>& batches = reader();
    if (end_.reached()) return false;
    for (std::int64_t room = runner_.window_size(); room > 0; --room) {
      if (before_batch) before_batch();
      auto batch = batches.read();
      if (!batch) break;
      window_.push_back(std::move(*batch));
    }
    return end_.goes_on(!window_.empty());
  }

  /// Returns false if this rank has none left.
  bool drop_batch() { return reader().read().has_value(); }

  /// A second pass starts afresh, as it does over the source itself.
  void restart() {
    if (!reader_) return;
    reader_.reset();
    end_ = PassEnd(runner_, length());
  }

 private:
  Reader<Range>& reader() { return reader_ ? *reader_ : reader_.emplace(iterable(source_)); }

  PassLength length() {
    if constexpr (ranges::sized_range<Range&>) {
      return {.batches = static_cast<std::int64_t>(ranges::size(iterable(source_))), .exact = true};
    } else {
      return expected_;
    }
  }

  Runner& runner_;
  Source source_;
  PassLength expected_;
  PassEnd end_;
  std::optional<Reader<Range>> reader_;
  Item window_;
};

/// A range-v3 input view of a `WindowReader`'s windows. Copies share their position.
template <class Source>
class Windows : public ranges::view_base {
  struct State {
    using Item = typename WindowReader<Source>::Item;

    State(Runner& runner, Source&& source) : reader(runner, std::forward<Source>(source)) {}

    /// Null at the end. A window is read only once it is wanted.
    Item* current() {
      if (!has_window) has_window = reader.read();
      return *has_window ? &reader.window() : nullptr;
    }
    void advance() { has_window.reset(); }

    WindowReader<Source> reader;
    std::optional<bool> has_window;
  };

 public:
  Windows() = default;
  Windows(Runner& runner, Source&& source) : state_(new_shared<State>(runner, std::forward<Source>(source))) {}

  LazyIterator<State> begin() const {
    state_->reader.restart();
    state_->has_window.reset();
    return {state_.get()};
  }
  std::default_sentinel_t end() const { return {}; }

  /// The same on all ranks.
  std::size_t size() const
    requires ranges::sized_range<Iterable<Source>&>
  {
    return state_->reader.pass_end().windows();
  }

 private:
  std::shared_ptr<State> state_;
};

/// Calls `step` on every window, and returns the means over the updates.
template <class Batches>
StepResult fit_pass(Runner& runner, Batches& batches, const auto& step) {
  WindowReader<Batches&> windows(runner, batches);
  StepResult means = runner.mean_over_steps([&](StepResult& result) {
    if (!windows.read()) return false;
    result = step(windows.window());
    return true;
  });
  runner.confirm_replays();
  return means;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
