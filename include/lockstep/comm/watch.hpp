// The job's notice board. It lives in the c10d store, apart from the transports, so it works when they do not.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using Clock = std::chrono::steady_clock;
using StorePointer = c10::intrusive_ptr<c10d::Store>;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline std::chrono::milliseconds milliseconds(double seconds) {
  return std::chrono::milliseconds(static_cast<std::int64_t>(seconds * 1000) + 1);
}

/// Sleeps between looks at the store: briefly at first, then up to a tenth of a second.
inline void back_off(Clock::time_point start) {
  std::this_thread::sleep_for(milliseconds(std::min(seconds_since(start) / 10, 0.1)));
}

class Watch {
 public:
  /// Without a store, failures stay on this rank.
  Watch(StorePointer store, int rank, double timeout) : store_(std::move(store)), rank_(rank), timeout_(timeout) {}

  int rank() const { return rank_; }
  double timeout() const { return timeout_; }

  /// Null if there is none, or if its host has gone.
  const StorePointer& store() const { return store_; }
  bool store_lost() const { return store_lost_; }

  [[gnu::cold]] void post(const std::string& key, const std::string& value) {
    try {
      if (store_) store_->set(key, value);
    } catch (const std::exception&) {
      lose_store();
    }
  }

  [[gnu::cold]] std::optional<std::string> read(const std::string& key) {
    try {
      if (store_ && store_->check({key})) return store_->get_to_str(key);
    } catch (const std::exception&) {
      lose_store();
    }
    return std::nullopt;
  }

  /// Waits for another rank to post `key`.
  [[gnu::cold]] std::string await(const std::string& key, int from, const char* what) {
    for (const auto start = Clock::now();; back_off(start)) {
      if (auto value = read(key)) return *value;
      look_for_failure();
      if (store_lost_) fail_job(text({"rank 0, which holds the job's store, ended during ", what}));
      if (seconds_since(start) > timeout_) fail_job(timed_out(what, text({"rank ", from})));
    }
  }

  [[gnu::cold]] std::string timed_out(const std::string& what, const std::string& whom) const {
    return text(
        {"rank ", rank_, " timed out after ", timeout_, " s (LOCKSTEP_TIMEOUT) in ", what, ", waiting for ", whom});
  }

  /// The job's first cause of failure, as far as this rank knows; empty if none.
  const std::string& failure() const { return failure_; }

  /// Fails the job. If another rank was first, its cause stands.
  [[gnu::cold]] void report(const std::string& cause) {
    if (!failure_.empty()) return;
    failure_ = cause;
    try {
      if (store_) failure_ = store_->compareSet("failure", "", cause);
    } catch (const std::exception&) {
      lose_store();
    }
  }

  [[noreturn, gnu::cold]] void fail_job(const std::string& cause) {
    report(cause);
    throw Error(failure_);
  }

  [[gnu::cold]] void look_for_failure() {
    if (const auto cause = read("failure")) fail_job(*cause);
  }

  /// Counts a collective among the block of `size` consecutive ranks, and returns how many came before it.
  std::int64_t issue(int size) {
    if (issued_.size() <= static_cast<std::size_t>(size)) issued_.resize(size + 1);
    return issued_[size]++;
  }

  std::int64_t issued(std::int64_t size) const {
    return static_cast<std::size_t>(size) < issued_.size() ? issued_[size] : 0;
  }

  /// Tells the others where this rank stands: `state`, then its count of collectives in each block.
  [[gnu::cold]] void post_note(const std::string& state) {
    std::string counts;
    for (std::size_t size = 0; size < issued_.size(); ++size) {
      if (issued_[size] > 0) counts += text({size, " ", issued_[size], " "});
    }
    post(text({"note/", rank_}), text({counts, "\n", state}));
  }

 private:
  void lose_store() {
    store_.reset();
    store_lost_ = true;
  }

  StorePointer store_;
  int rank_;
  double timeout_;
  bool store_lost_ = false;
  std::string failure_;
  std::vector<std::int64_t> issued_;
};

/// Consecutive ranks that communicate: the world, or one of its equal parts.
struct Block {
  int first = 0;
  int size = 1;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
