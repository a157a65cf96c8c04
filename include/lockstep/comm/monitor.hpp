// Failures, and where each rank stands. They travel through the c10d store, which works when the transports do not.
#pragma once

#include <c10/util/FunctionRef.h>
#include <poll.h>

#include <list>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "lockstep/comm/status.hpp"
#include "lockstep/support/clock.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

/// What a rank throws because the job has failed, here or elsewhere.
struct JobFailure : Error {
  using Error::Error;
};

/// How far a rank is with saving the run after a failure.
enum class RescueStage : std::uint8_t { none, ready, running, over };

/// Knows whether the job has failed, and what this rank has started in each of its groups.
class Monitor {
 public:
  /// Without a store, failures stay on this rank. `socket` is the store's connection, if it has one.
  Monitor(StorePointer store, int rank, int size, double timeout, int socket = -1)
      : store_(std::move(store)), socket_(socket), rank_(rank), size_(size), timeout_(timeout) {}

  /// While set, the host waits for a GPU's collectives, so that no update is ever queued behind one that may fail.
  bool host_awaits_gpu = false;
  /// While set, a failure in another group does not end a short wait, since this rank may still complete its step.
  bool finishes_step = false;

  int rank() const { return rank_; }
  int size() const { return size_; }
  double timeout() const { return timeout_; }

  /// For LibTorch's own timeouts: ours comes first, and explains more.
  std::chrono::milliseconds last_resort() const { return milliseconds(timeout_ + 30); }

  /// Null if there is none, or if its host has gone.
  const StorePointer& store() const { return store_; }
  bool store_lost() const { return store_lost_; }

  /// Why the job cannot go on, if the store is full or does not answer. A store that has closed is no such failure.
  const std::string& store_failure() const { return store_failure_; }

  [[gnu::cold]] void post(const std::string& key, const std::string& value) {
    use_store([&] { store_->set(key, value); });
  }

  [[gnu::cold]] std::optional<std::string> read(const std::string& key) {
    std::optional<std::string> value;
    use_store([&] {
      if (store_->check({key})) value = store_->get_to_str(key);
    });
    return value;
  }

  /// A rank says so when it leaves, and our launcher when a rank's process has ended.
  [[gnu::cold]] void post_gone(std::int64_t rank) { post(text({"gone/", rank}), "yes"); }
  [[gnu::cold]] bool is_gone(std::int64_t rank) { return read(text({"gone/", rank})).has_value(); }

  /// The signal for which the ranks have agreed to end the job, or 0.
  [[gnu::cold]] void post_interrupted(int signal) { post("interrupted", text({signal})); }
  [[gnu::cold]] int interrupted_by() { return read_number("interrupted"); }

  /// Our launcher spares the ranks that may yet save the run.
  [[gnu::cold]] void post_rescue(RescueStage stage) { post(text({"rescue/", rank_}), text({static_cast<int>(stage)})); }
  [[gnu::cold]] RescueStage rescue_of(std::int64_t rank) {
    return static_cast<RescueStage>(read_number(text({"rescue/", rank})));
  }

  /// Waits for another rank to post `key`.
  [[gnu::cold]] std::string await(const std::string& key, int from, const char* what) {
    for (Stopwatch waited;; waited.pause()) {
      const bool gone = is_gone(from);
      if (auto value = read(key)) return *value;
      look_for_failure();
      if (gone) fail_job(text({"rank ", from, " ended during ", what}));
      if (store_lost_) fail_job(text({"rank 0, which holds the job's store, ended during ", what}));
      if (waited.seconds() > timeout_) time_out(what, text({"rank ", from}));
    }
  }

  [[gnu::cold]] std::string timed_out(const std::string& what, const std::string& whom) const {
    return text(
        {"rank ", rank_, " timed out after ", timeout_, " s (LOCKSTEP_TIMEOUT) in ", what, ", waiting for ", whom});
  }

  [[noreturn, gnu::cold]] void time_out(const std::string& what, const std::string& whom) {
    const std::string cause = timed_out(what, whom);
    post("timeout/" + cause, "yes");
    fail_job(cause);
  }

  /// Whether that is the job's first cause of failure.
  [[gnu::cold]] bool has_timed_out() { return read("timeout/" + failure_).has_value(); }

  /// The job's first cause of failure, as far as this rank knows; empty if none.
  const std::string& failure() const { return failure_; }

  /// Fails the job. If another rank was first, its cause stands.
  [[gnu::cold]] void report(const std::string& cause) {
    if (!failure_.empty()) return;
    failure_ = cause;
    use_store([&] { failure_ = store_->compareSet("failure", "", cause); });
  }

  /// The same for a rank that is about to exit with `status`. Ranks that fail because of it may exit sooner.
  [[gnu::cold]] void report_exit(const std::string& cause, int status) {
    post("exit status/" + cause, text({status & 0xFF}));
    report(cause);
  }

  /// The status that was reported with the job's first cause of failure, or 0.
  [[gnu::cold]] int exit_status() { return read_number("exit status/" + failure_); }

  [[noreturn, gnu::cold]] void fail_job(const std::string& cause) {
    report(cause);
    throw JobFailure(failure_);
  }

  [[gnu::cold]] void look_for_failure() {
    if (const auto cause = read("failure")) fail_job(*cause);
    if (!store_failure_.empty()) fail_job(store_failure_);
  }

  void throw_if_failed() const {
    if (!failure_.empty()) throw JobFailure("the world has failed: " + failure_);
  }

  /// Begins the log of a group of ascending `ranks`, which include this one. It lives as long as the monitor.
  [[gnu::cold]] CallLog& add_group(const std::vector<int>& ranks) {
    CallLog& log = logs_.emplace_back();
    log.ranks = ranks;
    log.own = static_cast<int>(std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin());
    log.id = hex(Hash().bytes(rank_ranges(ranks)).value());
    return log;
  }

  const std::list<CallLog>& groups() const { return logs_; }

  /// How long a rank waits before it posts its status. A store on one machine keeps every post, so a job whose waits
  /// are often long posts ever more seldom.
  double seconds_before_status() const { return std::min({1 + statuses_posted_ / 32.0, 60.0, timeout_ / 4}); }

  /// Tells the others that this rank waits for `call`, or with null that it has left.
  [[gnu::cold]] Status post_status(const LoggedCall* call) {
    Status status;
    if (call) {
      status.group = call->log().id;
      status.sequence = call->sequence;
      status.members = rank_ranges(call->log().ranks);
      status.purpose = call->purpose();
    }
    for (const CallLog& log : logs_) {
      if (log.size() < size_ && log.size() == 1) continue;
      status.counts += text({log.id, " ", log.started, " "});
      for (const Call* open : log.unfinished)
        status.unfinished.push_back(text({Status::key(log, *open), hex(open->signature), " ", open->purpose()}));
    }
    post(text({"status/", rank_}), status.pack());
    ++statuses_posted_;
    return status;
  }

  [[gnu::cold]] Status status_of(int rank) { return Status::unpack(read(text({"status/", rank})).value_or("")); }

 private:
  /// 0 if none has been posted.
  int read_number(const std::string& key) { return parse_number<int>(read(key).value_or("")).value_or(0); }

  /// Rank 0 may well end first. c10d would print a backtrace for the next request.
  bool store_has_closed() const {
    pollfd connection{.fd = socket_, .events = POLLRDHUP, .revents = 0};
    return socket_ >= 0 && ::poll(&connection, 1, /*timeout=*/0) > 0;
  }

  [[gnu::cold]] void use_store(c10::function_ref<void()> request) {
    if (!store_) return;
    const auto start = Clock::now();
    try {
      if (!store_has_closed()) return request();
    } catch (const Error&) {
      store_failure_ = current_cause();
    } catch (const std::exception&) {
      if (seconds_since(start) > 0.9 * timeout_)
        store_failure_ = timed_out("a request to the job's store", "rank 0 or the launcher, whichever holds it");
    }
    store_.reset();
    store_lost_ = true;
  }

  StorePointer store_;
  int socket_;
  int rank_;
  int size_;
  double timeout_;
  bool store_lost_ = false;
  int statuses_posted_ = 0;
  std::string store_failure_;
  std::string failure_;
  std::list<CallLog> logs_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
