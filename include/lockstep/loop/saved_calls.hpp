// Which of a folder's checkpoints belongs to a call of `fit`. Only rank 0 asks.
//
// A folder has one for each call of the program that wrote it: the newest in the folder itself, and each earlier one in
// fit-NUMBER. A restarted program makes its calls again. Each earlier one loads its own end and returns, so the code
// between the calls finds all as it was the first time.
#pragma once

#include <optional>
#include <string>

#include "lockstep/checkpoint/reader.hpp"
#include "lockstep/loop/fit_state.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What a checkpoint says of the call that saved it.
struct SavedCall {
  std::string generation;
  std::optional<FitState> state;  // Empty if it was saved by hand.

  /// Nothing if there is no checkpoint.
  [[gnu::cold]] static std::optional<SavedCall> in(const std::string& folder) {
    CheckpointReader reader;
    if (!reader.open(folder)) return std::nullopt;
    Values extra;
    reader.read(0, 0, extra_section, [&](SavedValues& saved) { extra = saved.read_all(); });
    SavedCall call{reader.manifest().generation, std::nullopt};
    if (FitState::is_in(extra)) call.state = FitState::load(extra, at::kCPU);
    return call;
  }
};

struct CallStart {
  enum class Kind : std::uint8_t {
    afresh,           // It goes on from the trainer as it is.
    resumed,          // It goes on from the newest checkpoint...
    resumed_by_hand,  // ...which the program has loaded already.
    earlier,          // It had returned, and a later call has begun.
    passed_over,      // The same, but its checkpoint has been removed, and a later one stands in.
  };

  Kind kind = Kind::afresh;
  std::int64_t number = 1;
  std::string checkpoint = {};  // The folder to load.
};

class SavedCalls {
 public:
  /// `newest` is the folder of the last checkpoint that `fit` wrote under `root`, if there is any.
  [[gnu::cold]] SavedCalls(const std::string& root, std::string newest)
      : root_(root), series_(root), newest_folder_(std::move(newest)), newest_(SavedCall::in(newest_folder_)) {
    const std::vector<std::int64_t> earlier = series_.earlier_calls();
    last_earlier_ = earlier.empty() ? 0 : earlier.back();
  }

  /// The number of the newest checkpoint's call, unless that has its folder among the earlier ones by now.
  std::optional<std::int64_t> open_call() const {
    const bool open = newest_ && newest_->state && newest_->state->call > last_earlier_;
    return open ? std::optional(newest_->state->call) : std::nullopt;
  }

  /// For the program's call with this number. It takes the first saved call from there on that started as it does, and
  /// so may have lost some before it. Failing that it takes the first that started from the same checkpoint, or from
  /// none: the program has been edited. `loaded` is the generation that the program has just loaded, if any.
  [[gnu::cold]] CallStart find(std::int64_t number, const CallFacts& own, const std::string& loaded) const {
    const std::int64_t last = open_call().value_or(last_earlier_);
    if (newest_ && !newest_->state && number == 1 && last == 0)
      fail({"the checkpoint in ", root_, " was not written by fit(), and has no position in the data"});
    const bool has_newest = newest_ && newest_->generation == loaded;
    std::optional<FitState> edited;
    for (std::int64_t each = number; each <= last; ++each) {
      const std::optional<FitState> saved = state_of_call(each);
      if (!saved && each == number) return pass_over(number);
      if (!saved || (each <= last_earlier_ && !saved->returned)) continue;
      const CallFacts& facts = saved->facts;
      if (own.loaded_steps >= 0 && own.loaded_steps != facts.loaded_steps && !has_newest) continue;
      if (facts.limit == own.limit && facts.same_data(own) && facts.settings == own.settings)
        return start_from(each, has_newest);
      if (!edited) edited = saved;
    }
    if (edited && edited->call <= last_earlier_) check_earlier(*edited, own);
    if (edited) return start_from(edited->call, has_newest);
    if (number <= last) {
      warn({"fit() goes on from the checkpoint of step ", own.loaded_steps, " that the program has loaded, and keeps ",
            "the run that is in ", root_, " as ", series_.folder_of_call(last)});
    }
    return {.number = std::max(number, last + 1)};
  }

 private:
  std::optional<FitState> state_of_call(std::int64_t number) const {
    if (number > last_earlier_) return number == open_call() ? newest_->state : std::nullopt;
    const auto saved = SavedCall::in(end_of_call(number));
    return saved ? saved->state : std::nullopt;
  }

  /// A save by hand may lie beside the series.
  std::string end_of_call(std::int64_t number) const {
    const std::string newest = Series(series_.folder_of_call(number)).newest();
    return newest.empty() ? series_.folder_of_call(number) : newest;
  }

  CallStart start_from(std::int64_t number, bool has_newest) const {
    if (number <= last_earlier_) return {CallStart::Kind::earlier, number, end_of_call(number)};
    return {has_newest ? CallStart::Kind::resumed_by_hand : CallStart::Kind::resumed, number, newest_folder_};
  }

  CallStart pass_over(std::int64_t number) const {
    std::int64_t later = number + 1;
    while (later <= last_earlier_ && !state_of_call(later)) ++later;
    const std::string checkpoint = later <= last_earlier_ ? end_of_call(later) : newest_folder_;
    warn({series_.folder_of_call(number), " has been removed, so the code after this fit() gets the later state in ",
          checkpoint});
    return {CallStart::Kind::passed_over, number, checkpoint};
  }

  /// An earlier call cannot train any more, since what came after it rests on its end.
  void check_earlier(const FitState& saved, const CallFacts& own) const {
    if (saved.facts.limit.empty()) return;
    if (saved.facts.limit != own.limit) {
      fail({"this fit() is for ", own.limit, ", but in the program that wrote ", root_, " call ", saved.call,
            " was for ", saved.facts.limit, ", and later calls have gone on from it. To go on with the changed ",
            "program, load() a checkpoint and give fit() another folder"});
    }
    if (!saved.facts.same_data(own))
      warn({"call ", saved.call, " of fit() in ", root_, " had finished, on other data than it has now"});
  }

  std::string root_;
  Series series_;
  std::string newest_folder_;
  std::optional<SavedCall> newest_;
  std::int64_t last_earlier_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
