// Why a collective does not complete: a failed, departed, disagreeing or stalled rank, or only a slow one.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "lockstep/comm/transport.hpp"
#include "lockstep/comm/watch.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Names the first line in which two ranks' facts differ; empty if there is none.
[[gnu::cold]] inline std::string first_difference(int rank_a, const Strings& a, int rank_b, const Strings& b) {
  const auto [line_a, line_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  if (line_a == a.end() && line_b == b.end()) return {};
  return text({"rank ", rank_a, " has ", line_a == a.end() ? "nothing more" : line_a->c_str(), ", but rank ", rank_b,
               " has ", line_b == b.end() ? "nothing more" : line_b->c_str()});
}

/// One rank's wait for one collective. It costs nothing unless the wait is long.
class Wait {
 public:
  Wait(Watch& watch, Block block, std::int64_t sequence, std::uint64_t signature, const Collective& collective)
      : watch_(watch), block_(block), sequence_(sequence), signature_(signature), collective_(collective) {}

  /// To be called about ten times a second while waiting. Throws when waiting has become pointless.
  [[gnu::cold]] void check() {
    watch_.look_for_failure();
    const double waited = seconds_since(start_);
    if (waited > std::min(1.0, watch_.timeout() / 4)) compare_notes();
    if (waited > watch_.timeout()) watch_.fail_job(watch_.timed_out(collective_.purpose(), absent()));
  }

  /// The transport has seen that the labels differ.
  [[noreturn, gnu::cold]] void mismatched() { investigate(text({"ranks disagree in ", collective_.purpose()})); }

  /// The transport has seen `rank` end.
  [[noreturn, gnu::cold]] void lost(int rank) {
    // A launcher that knows how it ended says so within moments.
    investigate(text({"rank ", rank, " exited or was killed", while_waiting()}), 0.3);
  }

  /// The transport has failed, and does not know whose fault that is.
  [[noreturn, gnu::cold]] void broken(const std::string& reason) {
    listen(2.0);
    watch_.fail_job(text({"lost contact with ", absent(), while_waiting(), ": ", reason}));
  }

 private:
  struct Note {
    std::string counts;
    std::int64_t block = 0;  // The size of the block that the rank waits in, or 0 if it has left.
    std::int64_t sequence = 0;
    std::string signature;
    std::string purpose;

    std::int64_t issued(int size) const {
      for (std::string_view rest = counts; !rest.empty();) {
        const bool found = take_number(rest) == size;
        const std::int64_t count = take_number(rest);
        if (found) return count;
      }
      return 0;
    }
  };

  std::string while_waiting() const {
    return text({" while rank ", watch_.rank(), " waited in ", collective_.purpose()});
  }

  [[noreturn, gnu::cold]] void investigate(const std::string& otherwise, double seconds = 3.0) {
    listen(seconds);
    watch_.fail_job(otherwise);
  }

  /// Gives a better cause some time to appear.
  [[gnu::cold]] void listen(double seconds) {
    for (const auto start = Clock::now(); watch_.store() && seconds_since(start) < seconds; back_off(start)) {
      watch_.look_for_failure();
      compare_notes();
    }
  }

  [[gnu::cold]] std::optional<Note> note_of(int rank) {
    const auto posted = watch_.read(text({"note/", rank}));
    if (!posted) return std::nullopt;
    std::string_view rest = *posted;
    return Note{.counts = std::string(take_until(rest, '\n')),
                .block = take_number(rest),
                .sequence = take_number(rest),
                .signature = std::string(take_until(rest, ' ')),
                .purpose = std::string(rest)};
  }

  /// Looks at a few ranks each time, so that a large job does not flood the store.
  [[gnu::cold]] void compare_notes() {
    if (!std::exchange(noted_, true)) {
      watch_.post_note(text({block_.size, " ", sequence_, " ", hex(signature_), " ", collective_.purpose()}));
    }
    for (int looks = std::min(block_.size, 16); looks > 0; --looks) {
      const int peer = block_.first + (watch_.rank() + ++turn_) % block_.size;
      if (peer == watch_.rank()) continue;
      if (const auto note = note_of(peer)) compare(peer, *note);
    }
  }

  [[gnu::cold]] void compare(int peer, const Note& note) {
    const bool behind = note.issued(block_.size) <= sequence_;
    if (note.block <= 0) {
      if (behind) watch_.fail_job(text({"rank ", peer, " left the job", while_waiting()}));
      return;
    }
    const bool differs = note.block == block_.size && note.sequence == sequence_ && note.signature != hex(signature_);
    const bool waits_for_us =
        peer / note.block == watch_.rank() / note.block && watch_.issued(note.block) <= note.sequence;
    if (differs || (behind && waits_for_us)) disagree(peer, note.purpose);
  }

  [[noreturn, gnu::cold]] void disagree(int peer, const std::string& theirs) {
    const std::string ours = collective_.purpose();
    if (theirs != ours) {
      watch_.fail_job(
          text({"ranks disagree: rank ", watch_.rank(), " is in ", ours, ", but rank ", peer, " is in ", theirs}));
    }
    Strings facts = collective_.label.spell ? (*collective_.label.spell)() : Strings{};
    facts.push_back(text({collective_.flat.numel(), " elements of ", c10::toString(collective_.flat.scalar_type())}));
    watch_.post(text({"facts/", watch_.rank()}), pack_strings(facts));

    std::string difference;
    for (const auto start = Clock::now(); seconds_since(start) < 2; back_off(start)) {
      watch_.look_for_failure();
      if (const auto posted = watch_.read(text({"facts/", peer}))) {
        difference = first_difference(watch_.rank(), facts, peer, unpack_strings(*posted));
        break;
      }
    }
    if (difference.empty()) difference = text({"ranks ", watch_.rank(), " and ", peer, " pass different arguments"});
    watch_.fail_job(text({"ranks disagree in ", ours, ": ", difference}));
  }

  /// The ranks that have not said that they are in this collective, or past it.
  [[gnu::cold]] std::string absent() {
    std::string ranks;
    int named = 0;
    for (int peer = block_.first; watch_.store() && peer < block_.first + block_.size && named < 8; ++peer) {
      const auto note = note_of(peer);
      if (peer == watch_.rank() || (note && note->issued(block_.size) > sequence_)) continue;
      ranks += text({named++ > 0 ? ", " : "", "rank ", peer});
    }
    if (watch_.store_lost()) return "rank 0, which holds the job's store";
    return named > 0 ? ranks : "another rank";
  }

  Watch& watch_;
  Block block_;
  std::int64_t sequence_;
  std::uint64_t signature_;
  const Collective& collective_;
  Clock::time_point start_ = Clock::now();
  bool noted_ = false;
  int turn_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
