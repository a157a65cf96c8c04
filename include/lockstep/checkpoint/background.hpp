// A save that goes on while the program trains. Its thread uses no collective: each rank leaves a receipt beside its
// part, and rank 0 commits once it has found them all. So the checkpoint appears even if the program never waits.
#pragma once

#include <atomic>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>

#include "lockstep/checkpoint/save.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class BackgroundSave : Immovable {
 public:
  /// One for each folder. They are committed in this order, and none after one that has failed.
  std::list<Save> saves;

  ~BackgroundSave() { end_unawaited(patience_at_end(std::uncaught_exceptions() > 0)); }

  /// `timeout` is how many seconds rank 0 gives the other ranks if the program ends without `finish`.
  [[gnu::cold]] void start(double timeout) {
    timeout_ = timeout;
    thread_ = start_thread([this] { run(); });
    const std::scoped_lock guard(running().mutex);
    running().saves.push_back(this);
  }

  /// A collective.
  [[gnu::cold]] void finish(Communicator& world) {
    join(0);
    try {
      for (; !saves.empty(); saves.pop_front()) saves.front().finish(world);
    } catch (const Error&) {
      saves.pop_front();
      for (const Save& later : saves) later.abandon();
      throw;
    }
  }

  /// Ends it in silence, since a later state is about to be saved. Rank 0 still commits what the others complete in
  /// time.
  void abandon(bool job_has_failed) { join(job_has_failed ? 0 : patience_at_end(/*in_error=*/true)); }

 private:
  struct Running {
    std::mutex mutex;
    std::vector<BackgroundSave*> saves;
    std::atomic<bool> lost = false;
  };

  /// Never freed, since a static trainer may outlive it.
  static Running& running() {
    static Running* const all = [] {
      ::on_exit(at_exit, nullptr);
      return new Running;
    }();
    return *all;
  }

  /// std::exit() runs no destructor of a local trainer. And a program that has lost a save must not report success:
  /// glibc lets a handler call exit again, and goes on with the remaining handlers under the new status.
  static void at_exit(int status, void*) {
    for (BackgroundSave* each : std::vector(running().saves)) each->end_unawaited(each->patience_at_end(status != 0));
    if (status == 0 && running().lost) std::exit(1);  // NOLINT(concurrency-mt-unsafe)
  }

  /// If this rank ends in an error, another has probably died.
  double patience_at_end(bool in_error) const { return in_error ? std::min(timeout_, 2.0) : timeout_; }

  [[gnu::cold]] void run() {
    bool earlier_committed = true;
    for (Save& save : saves) {
      save.write();
      save.attempt([&] {
        if (save.rank() != 0) return leave_receipt(save);
        if (earlier_committed) commit_with_receipts(save);
      });
      earlier_committed = save.committed();
    }
  }

  [[gnu::cold]] static void leave_receipt(const Save& save) {
    File receipt(save.receipt_path(save.rank()), O_WRONLY | O_CREAT | O_EXCL);
    receipt.write(save.receipt());
    receipt.sync_and_close();
  }

  [[gnu::cold]] void commit_with_receipts(Save& save) const {
    Strings receipts{save.receipt()};
    if (!save.error().empty() || !await(save, receipts)) return;
    save.commit(receipts);
    for (std::size_t rank = 1; rank < save.ranks(); ++rank) ::unlink(save.receipt_path(rank).c_str());
  }

  /// Adds the other ranks' receipts. False if one has failed, or if `join` runs out of patience.
  [[gnu::cold]] bool await(const Save& save, Strings& receipts) const {
    constexpr double interval = 0.005;
    double waited = 0;
    while (receipts.size() < save.ranks()) {
      // Opening the folder makes NFS look again for a file that it found missing.
      const File folder(save.folder().path(), O_RDONLY);
      const std::string path = save.receipt_path(receipts.size());
      const std::string receipt = path_exists(path) ? File(path, O_RDONLY).contents(100) : "";
      if (receipt.starts_with("failed")) return false;
      if (receipt.ends_with('\n')) {
        receipts.push_back(receipt);
        continue;
      }
      if (patience_ >= 0 && waited >= patience_) return false;
      if (patience_ >= 0) waited += interval;
      ::usleep(static_cast<useconds_t>(interval * 1e6));
    }
    return true;
  }

  void join(double patience) {
    if (!thread_.joinable()) return;
    patience_ = patience;
    thread_.join();
    const std::scoped_lock guard(running().mutex);
    std::erase(running().saves, this);
  }

  /// There is nobody left to throw to.
  [[gnu::cold]] void end_unawaited(double patience) {
    if (!thread_.joinable() || ::getpid() != process_) return;
    join(patience);
    for (const Save& save : saves) {
      if (save.rank() == 0 ? save.committed() : save.error().empty()) continue;
      warn({"ERROR: the background save to ", save.folder().path(),
            " has failed: ", save.error().empty() ? "another rank did not write its part" : save.error()});
      running().lost = true;
      return;
    }
  }

  std::thread thread_;
  std::atomic<double> patience_ = -1;  // Negative until the program waits.
  double timeout_ = 0;
  pid_t process_ = ::getpid();  // A forked child has no thread to join.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
