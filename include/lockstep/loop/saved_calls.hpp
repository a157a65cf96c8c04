// Which of a folder's checkpoints belongs to a call of `fit`. Only rank 0 asks.
//
// A folder has one for each call of the program that wrote it: the newest in the folder itself, and each earlier one in
// fit-NUMBER. A restarted program makes its calls again. Each earlier one loads its own end and returns, so the code
// between the calls finds all as it was the first time.
#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "lockstep/checkpoint/reader.hpp"
#include "lockstep/loop/fit_state.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Nothing if there is no checkpoint in `folder`, or if it was saved by hand.
[[gnu::cold]] inline std::optional<FitState> fit_state_in(const std::string& folder) {
  CheckpointReader reader;
  if (!reader.open(folder)) return std::nullopt;
  const Values extra = reader.read_all(0, 0, extra_section);
  return FitState::is_in(extra) ? std::optional(FitState::load(extra, at::kCPU)) : std::nullopt;
}

struct CallStart {
  enum class Kind : std::uint8_t {
    afresh,   // It goes on from the trainer as it is.
    resumed,  // It goes on from the newest checkpoint.
    earlier,  // It had returned, and a later call has begun.
  };

  Kind kind = Kind::afresh;
  std::int64_t number = 1;
  std::string checkpoint = {};      // The folder to load.
  bool folder_has_gone_on = false;  // A later call has begun there too.
};

class SavedCalls {
 public:
  /// `newest` is the folder of the last checkpoint that `fit` wrote under `root`, if there is any. If that does not
  /// name its call, it counts as that of `unnamed_call`.
  [[gnu::cold]] SavedCalls(const std::string& root, std::string newest, std::int64_t unnamed_call)
      : root_(root), series_(root), newest_folder_(std::move(newest)), newest_(fit_state_in(newest_folder_)) {
    const std::vector<std::int64_t> earlier = series_.earlier_calls();
    last_earlier_ = earlier.empty() ? 0 : earlier.back();
    if (newest_ && newest_->facts.limit.empty()) newest_->call = unnamed_call;
  }

  /// The number of the newest checkpoint's call, unless that has its folder among the earlier ones by now.
  std::optional<std::int64_t> open_call() const {
    return newest_ && newest_->call > last_earlier_ ? std::optional(newest_->call) : std::nullopt;
  }

  std::int64_t last_call() const { return open_call().value_or(last_earlier_); }

  /// For the program's call with this number. The program may have been edited, or have lost calls before this one. So
  /// it takes the first saved call from that number on that is most like it.
  [[gnu::cold]] CallStart find(std::int64_t number, const CallFacts& own) const {
    if (number == 1 && last_call() == 0 && has_checkpoint(root_))
      fail({"the checkpoint in ", root_, " was not written by fit(), and has no position in the data"});
    if (number <= last_call() && !state_of_call(number)) {
      fail({series_.folder_of_call(number), " is missing, so this fit() cannot end as it did. Put it back, or ",
            "take the finished calls out of the program, load() ", root_, " and give fit() another folder"});
    }
    std::int64_t found = 0;
    Likeness best = Likeness::none;
    for (std::int64_t each = number; each <= last_call() && best != Likeness::same; ++each) {
      const Likeness now = likeness(each, own, each == number);
      if (now > best) std::tie(found, best) = std::pair(each, now);
    }
    if (found > last_earlier_) return {CallStart::Kind::resumed, found, newest_folder_};
    if (found > 0) return {CallStart::Kind::earlier, found, end_of_call(found)};
    if (number <= last_call()) {
      warn({"fit() goes on from the checkpoint that the program has loaded, and keeps the run that is in ", root_,
            " as ", series_.folder_of_call(last_call())});
    }
    return {.number = last_call() + 1};
  }

 private:
  enum class Likeness : std::uint8_t { none, same_origin, same_work, same };

  /// A call that never returned, and that the program has left behind, is like none.
  Likeness likeness(std::int64_t number, const CallFacts& own, bool in_own_place) const {
    const std::optional<FitState> saved = state_of_call(number);
    if (!saved || (number <= last_earlier_ && !saved->returned)) return Likeness::none;
    const CallFacts& facts = saved->facts;
    if (facts.limit.empty()) return in_own_place ? Likeness::same_work : Likeness::same_origin;
    if (!own.may_continue(facts)) return Likeness::none;
    // A call that has been lengthened to a later one's end is still more like itself.
    if (facts.limit != own.limit && in_own_place && facts.same_data(own)) return Likeness::same_work;
    if (facts.limit != own.limit || !facts.same_data(own)) return Likeness::same_origin;
    return facts.settings == own.settings ? Likeness::same : Likeness::same_work;
  }

  std::optional<FitState> state_of_call(std::int64_t number) const {
    if (number <= last_earlier_) return fit_state_in(end_of_call(number));
    return number == open_call() ? newest_ : std::nullopt;
  }

  /// A save by hand may lie beside the series.
  std::string end_of_call(std::int64_t number) const {
    const std::string newest = Series(series_.folder_of_call(number)).newest();
    return newest.empty() ? series_.folder_of_call(number) : newest;
  }

  std::string root_;
  Series series_;
  std::string newest_folder_;
  std::optional<FitState> newest_;
  std::int64_t last_earlier_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
