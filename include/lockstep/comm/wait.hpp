// Why a collective does not complete: a failed, departed, disagreeing or stalled rank, or only a slow one.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/comm/difference.hpp"
#include "lockstep/comm/monitor.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One rank's wait for one collective. It costs nothing unless the wait is long.
class Wait {
 public:
  Wait(Monitor& monitor, const LoggedCall& call) : monitor_(monitor), call_(call) {}

  /// To be called about ten times a second while waiting. Throws when waiting has become pointless.
  [[gnu::cold]] void check() {
    const double waited = stopwatch_.seconds();
    if (!monitor_.finishes_step || waited > 5) monitor_.look_for_failure();
    if (!statuses_.empty() || waited > monitor_.seconds_before_status()) compare_statuses();
    if (waited > monitor_.timeout()) monitor_.time_out(call_.purpose(), absent());
  }

  /// The transport has seen that the labels differ.
  [[noreturn, gnu::cold]] void mismatched() {
    listen(3.0);
    monitor_.fail_job(text({"ranks disagree in ", call_.purpose()}));
  }

  /// The transport has seen the end of the group's `member`.
  [[noreturn, gnu::cold]] void lost(int member) {
    listen(0.3);  // A launcher that knows how it ended says so within moments.
    monitor_.fail_job(text({"rank ", call_.log().ranks[member], " exited or was killed", while_waiting()}));
  }

  /// The transport has failed, and does not know whose fault that is.
  [[noreturn, gnu::cold]] void broken(const std::string& reason) {
    listen(0.3);
    // The others post their status within a second, and the one that does not is the cause.
    for (Stopwatch waited; monitor_.store() && waited.seconds() < 1.7 && count_absent() > 1;) listen(0.1);
    monitor_.fail_job(text({"lost contact with ", absent(), while_waiting(), ": ", reason}));
  }

 private:
  std::string while_waiting() const { return text({" while rank ", monitor_.rank(), " waited in ", call_.purpose()}); }
  const Status& own() const { return statuses_[monitor_.rank()]; }

  /// Gives a better cause some time to appear.
  [[gnu::cold]] void listen(double seconds) {
    for (Stopwatch waited; monitor_.store() && waited.seconds() < seconds; waited.pause()) {
      monitor_.look_for_failure();
      compare_statuses();
    }
  }

  [[gnu::cold]] void post_once() {
    if (!statuses_.empty()) return;
    statuses_.resize(monitor_.size());
    statuses_[monitor_.rank()] = monitor_.post_status(&call_);
  }

  /// Looks at a few ranks each time, so that a large job does not flood the store.
  [[gnu::cold]] void compare_statuses() {
    post_once();
    const std::vector<int>& members = call_.log().ranks;
    for (int looks = std::min(monitor_.size(), 16); looks > 0; --looks) {
      turn_ = (turn_ + 1) % monitor_.size();
      if (turn_ == 0) {
        look_for_deadlock();
        continue;
      }
      const int peer = (monitor_.rank() + turn_) % monitor_.size();
      const Status& theirs = statuses_[peer] = monitor_.status_of(peer);
      compare_calls(peer);
      if (theirs.left() && theirs.behind(own()) && std::binary_search(members.begin(), members.end(), peer))
        monitor_.fail_job(text({"rank ", peer, " left the job", while_waiting()}));
    }
  }

  /// Any unfinished call may be the one that differs, since ranks may wait in any order.
  [[gnu::cold]] void compare_calls(int peer) {
    for (const CallLog& log : monitor_.groups()) {
      for (const Call* call : log.unfinished) {
        const std::string key = Status::key(log, *call);
        for (std::string_view theirs : statuses_[peer].unfinished) {
          if (!theirs.starts_with(key)) continue;
          theirs.remove_prefix(key.size());
          if (take_until(theirs, ' ') != hex(call->signature)) disagree(*call, peer, theirs);
        }
      }
    }
  }

  [[noreturn, gnu::cold]] void disagree(const Call& call, int peer, std::string_view theirs) {
    const int rank = monitor_.rank();
    const std::string ours = call.purpose();
    if (theirs != ours)
      monitor_.fail_job(text({"ranks disagree: rank ", rank, " is in ", ours, ", but rank ", peer, " is in ", theirs}));

    const auto explain = call.explain.lock();
    Strings facts = explain ? (*explain)() : Strings{};
    facts.push_back(text({call.elements, " elements of ", c10::toString(call.type)}));
    monitor_.post(text({"facts/", rank}), pack_strings(facts));

    std::string difference;
    for (Stopwatch waited; waited.seconds() < 2; waited.pause()) {
      monitor_.look_for_failure();
      if (const auto posted = monitor_.read(text({"facts/", peer}))) {
        difference = first_difference(rank, facts, peer, unpack_strings(*posted));
        break;
      }
    }
    if (difference.empty()) difference = text({"ranks ", rank, " and ", peer, " pass different arguments"});
    monitor_.fail_job(text({"ranks disagree in ", ours, ": ", difference}));
  }

  /// A rank waits for the members that have not started its call. If following such waits leads back to this rank,
  /// none on the way can ever go on.
  [[gnu::cold]] void look_for_deadlock() {
    const int rank = monitor_.rank();
    std::vector<int> waited_for_by(statuses_.size(), -1);
    std::vector<int> reached{rank};
    for (std::size_t next = 0; next < reached.size() && waited_for_by[rank] < 0; ++next) {
      const int waiter = reached[next];
      for (const int member : statuses_[waiter].member_ranks()) {
        const Status& status = statuses_[member];
        if (waited_for_by[member] >= 0 || !status.known() || !status.behind(statuses_[waiter])) continue;
        waited_for_by[member] = waiter;
        reached.push_back(member);
      }
    }
    if (waited_for_by[rank] < 0) return;

    std::string others;
    for (int peer = waited_for_by[rank]; peer != rank; peer = waited_for_by[peer])
      others.insert(0, text({waited_for_by[peer] == rank ? ", but " : ", and ", whereabouts(peer)}));
    monitor_.fail_job(text({"ranks disagree: ", whereabouts(rank), others}));
  }

  [[gnu::cold]] std::string whereabouts(int rank) const {
    const Status& status = statuses_[rank];
    const bool world = std::ssize(status.member_ranks()) == monitor_.size();
    return text({"rank ", rank, " is in ", status.purpose, world ? "" : text({" (among ranks ", status.members, ")"})});
  }

  [[gnu::cold]] std::int64_t count_absent() const {
    const auto is_absent = [&](int peer) { return peer != monitor_.rank() && statuses_[peer].behind(own()); };
    return std::count_if(call_.log().ranks.begin(), call_.log().ranks.end(), is_absent);
  }

  /// The members that have not said that they are in this collective, or past it.
  [[gnu::cold]] std::string absent() {
    post_once();
    Strings ranks;
    for (const int peer : call_.log().ranks) {
      if (!monitor_.store() || ranks.size() == 8) break;
      if (peer != monitor_.rank() && monitor_.status_of(peer).behind(own())) ranks.push_back(text({"rank ", peer}));
    }
    if (monitor_.store_lost()) return "rank 0, which holds the job's store";
    return ranks.empty() ? "another rank" : listed(ranks);
  }

  Monitor& monitor_;
  const LoggedCall& call_;
  Stopwatch stopwatch_;
  std::vector<Status> statuses_;  // The latest that we have read, by rank in the world.
  int turn_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
