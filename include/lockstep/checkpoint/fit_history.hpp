// What this start of the program has done with its checkpoint folders so far.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/checkpoint/weak_model.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The calls of `fit` on one model, by whichever trainer. A model that is built anew is a program that starts anew.
struct FitHistory {
  struct FolderUse {
    std::int64_t last_call = 0;  // The last that has returned.
    /// While a restarted program passes through calls that it had finished: the folder as that last one left it.
    std::string as_it_was = {};
    /// The weights that it has trained, until it has its subfolder.
    std::optional<WeakModel> open_weights = {};
  };

  std::map<std::string, FolderUse> folders;  // By `key_of`.
  std::string interrupted;                   // What the last call was, if a signal ended it.
  bool passed_over = false;                  // That call has had to load a later one's checkpoint.

  static std::string key_of(const std::string& folder) {
    return (std::filesystem::absolute(folder) / "").lexically_normal().string();
  }
};

class FitHistories {
 public:
  static FitHistories& of_process() {
    static FitHistories histories;
    return histories;
  }

  [[gnu::cold]] FitHistory of(const Tensors& model) {
    const std::scoped_lock guard(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.model.shared_with(model) > 0) return entry.history;
    }
    return {};
  }

  [[gnu::cold]] void set(const Tensors& model, FitHistory history) {
    const std::scoped_lock guard(mutex_);
    std::erase_if(entries_,
                  [&](const Entry& entry) { return entry.model.alive() == 0 || entry.model.shared_with(model); });
    entries_.push_back({WeakModel(model), std::move(history)});
  }

  /// Where the program finds what `path` held when it first came here. That is `path`, unless a later call of `fit`
  /// has gone on in that folder.
  [[gnu::cold]] std::string as_it_was(const std::string& path) {
    if (path.empty()) return path;
    const std::string key = FitHistory::key_of(path);
    const std::scoped_lock guard(mutex_);
    for (std::size_t i = entries_.size(); i-- > 0;) {
      if (entries_[i].model.alive() == 0) continue;
      for (const auto& [root, use] : entries_[i].history.folders) {
        if (!key.starts_with(root)) continue;
        const std::string rest = key.substr(root.size());
        const bool newest = rest.empty() || rest == "last/";
        if (!newest && rest != "best/" && !rest.starts_with("step-")) continue;
        return use.as_it_was.empty() ? path : text({use.as_it_was, "/", newest ? "" : rest});
      }
    }
    return path;
  }

 private:
  struct Entry {
    WeakModel model;
    FitHistory history;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
