// Cutting batches into windows, so that every rank takes the same number of steps.
#pragma once

#include <algorithm>
#include <iterator>
#include <memory>
#include <optional>

#include "lockstep/data/reader.hpp"
#include "lockstep/data/window.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// When a pass ends. The ranks ask each other as seldom as they can.
class Pace {
 public:
  /// With the number of this rank's batches, the ranks agree now and never again.
  Pace(Runner& runner, std::optional<std::int64_t> batches) : runner_(&runner) {
    runner.enter("trainer.windows()");
    if (!batches) return;
    const auto all = runner.gather(*batches, "the start of windows()");
    longest_ = *std::max_element(all.begin(), all.end());
  }

  std::int64_t window_size() const { return runner_->window_size(); }

  /// Of a sized pass.
  std::size_t windows() const { return (longest_.value_or(0) + window_size() - 1) / window_size(); }
  bool over() const { return longest_ && given_ >= *longest_; }

  /// Whether there is another step, given whether this rank has a batch for it.
  bool goes_on(bool has_batch) {
    given_ += window_size();
    if (longest_ || promised_-- > 0) return true;
    runner_->enter("trainer.windows()");
    promised_ = runner_->steps_to_meeting() - 1;
    return runner_->any(has_batch, "the check of windows() for more batches");
  }

 private:
  Runner* runner_;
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
    State(Runner& runner, Source&& source, std::optional<std::int64_t> batches)
        : runner_(runner), source_(std::forward<Source>(source)), known_(batches), pace_(runner, size()) {}

    const Pace& pace() const { return pace_; }

    /// A second pass starts afresh, as it does over the source itself.
    void restart() {
      if (!reader_) return;
      reader_.reset();
      pace_ = Pace(runner_, size());
      filled_ = ended_ = false;
    }

    /// Null at the end.
    Item* current() {
      if (!filled_ && !ended_) fill();
      return ended_ ? nullptr : &window_;
    }

    void advance() { filled_ = current() == nullptr; }

   private:
    std::optional<std::int64_t> size() {
      if constexpr (ranges::sized_range<Range&>) return static_cast<std::int64_t>(ranges::size(iterable(source_)));
      return known_;
    }

    void fill() {
      window_.clear();
      if (!reader_) reader_.emplace(iterable(source_));
      ended_ = pace_.over();
      if (ended_) return;
      for (std::int64_t room = pace_.window_size(); room > 0; --room) {
        auto batch = reader_->read();
        if (!batch) break;
        window_.push_back(std::move(*batch));
      }
      filled_ = true;
      ended_ = !pace_.goes_on(!window_.empty());
    }

    Runner& runner_;
    Source source_;
    std::optional<std::int64_t> known_;
    Pace pace_;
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

  /// `batches` is the size of a source that does not know its own.
  Windows(Runner& runner, Source&& source, std::optional<std::int64_t> batches = std::nullopt)
      : state_(std::make_shared<State>(runner, std::forward<Source>(source), batches)) {}

  Iterator begin() const {
    state_->restart();
    return {state_.get()};
  }
  std::default_sentinel_t end() const { return {}; }

  /// The same on all ranks.
  std::size_t size() const
    requires ranges::sized_range<Range&>
  {
    return state_->pace().windows();
  }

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
