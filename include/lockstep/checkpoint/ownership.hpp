// Who may save to a folder: locks keep other jobs out, and claims keep out the other trainers of this one.
#pragma once

#include <sys/file.h>

#include <memory>
#include <mutex>
#include <vector>

#include "lockstep/checkpoint/folder.hpp"
#include "lockstep/checkpoint/weak_model.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Takes an exclusive lock that ends with the file or the process, unless another has it. Any other error says that
/// this file system has no locks, which is no reason not to save.
inline bool try_lock(const File& file) {
  return ::flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0 || (errno != EWOULDBLOCK && errno != EINTR);
}

/// A job that was just killed gets a moment to end.
[[gnu::cold]] inline void lock_or_fail(const File& file, const Folder& folder) {
  for (int attempt = 0; attempt < 100; ++attempt) {
    if (try_lock(file)) return;
    ::usleep(20'000);
  }
  fail({"cannot save to ", folder.path(),
        ": it is locked, since another job or trainer is saving there; give each a folder of its own"});
}

inline bool same_file(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/// Held for one save. It is on a file, because NFS shares only the locks of files between machines.
class SaveLock : Immovable {
 public:
  ~SaveLock() { release(); }

  [[gnu::cold]] void acquire(const Folder& folder) {
    path_ = folder.file("checkpoint.lock");
    // The last holder removes the file, and a lock on a removed file keeps nobody out.
    while (!file_) {
      const auto file = new_shared<File>(path_, O_RDWR | O_CREAT);
      lock_or_fail(*file, folder);
      struct stat named{};
      if (::stat(path_.c_str(), &named) == 0 && same_file(named, file->status())) file_ = file;
    }
  }

  void release() {
    if (!file_) return;
    ::unlink(path_.c_str());
    file_.reset();
  }

 private:
  std::string path_;
  std::shared_ptr<File> file_;
};

/// What the trainers of this process have saved and loaded.
class Ownership {
 public:
  static Ownership& of_process() {
    static Ownership ownership;
    return ownership;
  }

  /// Keeps other jobs on this machine from saving to the folder for as long as the result lives.
  [[gnu::cold]] std::shared_ptr<File> reserve(const Folder& folder) {
    const std::scoped_lock guard(mutex_);
    auto opened = new_shared<File>(folder.path(), O_RDONLY);
    std::erase_if(reserved_, [](const std::weak_ptr<File>& each) { return each.expired(); });
    for (const std::weak_ptr<File>& each : reserved_) {
      if (auto held = each.lock(); held && same_file(held->status(), opened->status())) return held;
    }
    lock_or_fail(*opened, folder);
    reserved_.push_back(opened);
    return opened;
  }

  /// Notes that `model` has saved or loaded a checkpoint of this writer.
  [[gnu::cold]] void claim(const std::string& writer, const Tensors& model) {
    const std::scoped_lock guard(mutex_);
    Claim* found = nullptr;
    for (Claim& each : claims_) {
      if (each.model.alive() == model.size() && each.model.goes_on_in(model)) found = &each;
    }
    if (!found) found = &claims_.emplace_back(Claim{WeakModel(model), {}});
    if (!found->names(writer)) found->writers.push_back(writer);
  }

  /// The writer under which `model` replaces `old`. Throws if that is the checkpoint of another model of this process.
  [[gnu::cold]] std::string succeed(const Manifest& old, const Tensors& model, const Folder& folder) {
    const std::scoped_lock guard(mutex_);
    bool claimed = false;
    for (const Claim& each : claims_) {
      if (!each.names(old.writer)) continue;
      if (model.empty() || each.model.goes_on_in(model)) return old.writer;
      claimed = true;
    }
    if (!claimed) return hex(nonce());
    fail({"cannot save to ", folder.path(),
          ": it holds the checkpoint of another trainer of this job. Give each trainer a folder of its own, or join "
          "them with checkpoint_with(); to replace that checkpoint, resume from it or remove it"});
  }

 private:
  struct Claim {
    WeakModel model;
    Strings writers;
    bool names(const std::string& writer) const {
      return std::find(writers.begin(), writers.end(), writer) != writers.end();
    }
  };

  std::mutex mutex_;
  std::vector<std::weak_ptr<File>> reserved_;
  std::vector<Claim> claims_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
