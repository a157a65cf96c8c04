// Cutting batches into windows, so that every rank takes the same number of steps.
#pragma once

#include <iterator>
#include <memory>
#include <optional>

#include "lockstep/data/reader.hpp"
#include "lockstep/data/window.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// How many batches this rank has, as far as that is known.
struct PassLength {
  std::optional<std::int64_t> batches = std::nullopt;
  bool exact = false;  // Otherwise there may be fewer.
};

/// When a pass ends. The ranks ask each other as seldom as they can.
class PassEnd {
 public:
  /// With an exact length, the ranks agree now and never again.
  PassEnd(Runner& runner, PassLength length);

  /// Of a sized pass.
  std::size_t windows() const;
  bool reached() const { return longest_ && given_ >= *longest_; }
  std::int64_t batches_so_far() const { return given_; }

  /// Whether there is another step, given whether this rank has a batch for it.
  bool goes_on(bool has_batch);

 private:
  Runner* runner_;
  bool exact_;
  std::optional<std::int64_t> longest_;  // The most batches that any rank has.
  std::int64_t given_ = 0;
  std::int64_t promised_ = 0;  // Steps that all ranks will take without asking.
};

/// A range-v3 input view. `Source` is a reference if it is borrowed. Copies share their position.
template <class Source>
class Windows : public ranges::view_base {
  using Range = Iterable<Source>;
  using Item = Window<typename Reader<Range>::Batch>;

  class State {
   public:
    State(Runner& runner, Source&& source, PassLength expected)
        : runner_(runner), source_(std::forward<Source>(source)), expected_(expected), end_(runner, length()) {}

    const PassEnd& pass_end() const { return end_; }

    /// A second pass starts afresh, as it does over the source itself.
    void restart() {
      if (!reader_) return;
      reader_.reset();
      end_ = PassEnd(runner_, length());
      filled_ = ended_ = false;
    }

    /// Null at the end.
    Item* current() {
      if (!filled_ && !ended_) fill();
      return ended_ ? nullptr : &window_;
    }

    void advance() { filled_ = current() == nullptr; }

    void discard_rest() {
      while (reader_ && reader_->read()) continue;
    }

    bool has_unused_batches() { return !length().exact && reader_ && reader_->has_more(); }

   private:
    PassLength length() {
      const auto size = size_of(source_);
      return size ? PassLength{size, true} : expected_;
    }

    void fill() {
      window_.clear();
      if (!reader_) reader_.emplace(iterable(source_));
      ended_ = end_.reached();
      if (ended_) return;
      for (std::int64_t room = runner_.window_size(); room > 0; --room) {
        auto batch = reader_->read();
        if (!batch) break;
        window_.push_back(std::move(*batch));
      }
      filled_ = true;
      ended_ = !end_.goes_on(!window_.empty());
    }

    Runner& runner_;
    Source source_;
    PassLength expected_;
    PassEnd end_;
    std::optional<Reader<Range>> reader_;
    Item window_;
    bool filled_ = false;
    bool ended_ = false;
  };

 public:
  struct Iterator {
    using value_type = Item;
    using difference_type = std::ptrdiff_t;
    using iterator_concept = std::input_iterator_tag;
    using iterator_category = std::input_iterator_tag;

    Item& operator*() const { return *state->current(); }
    Iterator& operator++() {
      state->advance();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return state->current() == nullptr; }

    State* state = nullptr;
  };

  Windows() = default;

  /// `expected` is for a source that does not know its own size.
  Windows(Runner& runner, Source&& source, PassLength expected = {})
      : state_(std::make_shared<State>(runner, std::forward<Source>(source), expected)) {}

  Iterator begin() const {
    state_->restart();
    return {state_.get()};
  }
  std::default_sentinel_t end() const { return {}; }

  /// The same on all ranks.
  std::size_t size() const
    requires ranges::sized_range<Range&>
  {
    return state_->pass_end().windows();
  }

  /// How many batches the windows so far had room for.
  std::int64_t batches_so_far() const { return state_->pass_end().batches_so_far(); }
  void discard_rest() const { state_->discard_rest(); }
  /// After the last window: whether a source of unknown size goes on past the length that was expected of it.
  bool has_unused_batches() const { return state_->has_unused_batches(); }

 private:
  std::shared_ptr<State> state_;
};

/// Calls `step` on every window, and returns the means over the updates.
StepResult fit_pass(Runner& runner, const auto& windows, const auto& step) {
  auto next = windows.begin();
  return runner.mean_over_steps([&](StepResult& result) {
    if (next == windows.end()) return false;
    result = step(*next);
    ++next;
    return true;
  });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
