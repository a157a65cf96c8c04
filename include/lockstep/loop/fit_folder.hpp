// Where `fit` keeps its checkpoints:
//
//   FOLDER/               the checkpoint, without keep_last
//   FOLDER/step-00000500/ one of the last few, with keep_last
//   FOLDER/last           a symbolic link to the newest of those
//   FOLDER/best/          with keep_best
//
// Only rank 0 looks at the disk. A step's folder counts as ours if it has our mark, so a user's are never touched.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/loop/log_file.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class FitFolder {
 public:
  FitFolder(Runner& runner, const FitOptions& options)
      : runner_(runner), root_(options.checkpoint), log_(options.log), keep_(options.keep_last) {}

  /// A collective. Returns the folder to resume from.
  std::string open() {
    std::vector<std::int64_t> complete;
    on_rank_0([&] {
      for (const std::int64_t steps : marked_steps()) {
        if (has_checkpoint(folder_of(steps))) complete.push_back(steps);
      }
      // A run that has begun a series goes on with it, or a later start would resume from an older step.
      if (keep_ == 0) keep_ = std::ssize(complete);
      if (keep_ > 0) lock();
      had_checkpoint_ = !complete.empty() || has_checkpoint(root_);
    });
    had_checkpoint_ = runner_.any(had_checkpoint_, purpose);
    keep_ = runner_.gather(keep_, purpose)[0];
    const std::int64_t newest = runner_.gather(complete.empty() ? -1 : complete.back(), purpose)[0];
    return newest < 0 ? root_ : folder_of(newest);
  }

  bool had_checkpoint() const { return had_checkpoint_; }
  std::string best() const { return root_ + "/best"; }

  /// A collective. Returns the folder to save this step to.
  std::string prepare_next() {
    if (keep_ == 0) return root_;
    std::string folder = folder_of(runner_.steps());
    on_rank_0([&] {
      if (exists(folder + mark)) return;
      if (has_checkpoint(folder)) fail({folder, " holds a checkpoint that fit() did not write; move it away"});
      make_folders(folder);
      File(folder + mark, O_WRONLY | O_CREAT).sync_and_close();
      File(root_, O_RDONLY).sync();
    });
    return folder;
  }

  /// Removes what newer checkpoints have made needless. One that is still being written does not count as newer.
  void prune() const {
    if (root_.empty() || runner_.world().rank() != 0) return;
    std::int64_t newer = 0;
    const std::vector<std::int64_t> all = keep_ > 0 ? marked_steps() : std::vector<std::int64_t>{};
    for (std::size_t i = all.size(); i-- > 0;) {
      const bool complete = has_checkpoint(folder_of(all[i]));
      if (complete && newer == 0) link_last(all[i]);
      if (newer >= (complete ? keep_ : 1)) remove(folder_of(all[i]));
      newer += complete ? 1 : 0;
    }
    if (newer > 0 || has_checkpoint(root_)) ::unlink((root_ + log_note).c_str());
  }

  /// For rank 0 of a run that found no checkpoint: the byte of the log at which its lines begin. Until the first save
  /// that is noted in the folder, which tells a run that died early from another that shares the log.
  std::int64_t log_start() const {
    const std::int64_t size = size_of_regular_file(log_);
    if (root_.empty() || log_.empty()) return size;
    const std::string note = root_ + log_note;
    if (exists(note)) {
      const std::string digits = File(note, O_RDONLY).contents(20);
      if (const auto start = parse_number<std::int64_t>(digits); start && *start <= size) return *start;
    }
    make_folders(root_);
    File(note, O_WRONLY | O_CREAT | O_TRUNC).write(text({size}));
    return size;
  }

 private:
  static constexpr const char* purpose = "fit()'s care of its checkpoints";
  static constexpr const char* manifest = "/checkpoint.lockstep";
  static constexpr const char* mark = "/.written-by-fit";
  static constexpr const char* log_note = "/.log-start";

  static bool exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }
  static bool has_checkpoint(const std::string& folder) { return exists(folder + manifest); }

  /// Padded, so that a listing shows them in order.
  static std::string name_of(std::int64_t steps) {
    const std::string digits = text({steps});
    return text({"step-", std::string(8 - std::min<std::size_t>(8, digits.size()), '0'), digits});
  }

  std::string folder_of(std::int64_t steps) const { return text({root_, "/", name_of(steps)}); }

  void on_rank_0(c10::function_ref<void()> work) {
    runner_.run_on_all_ranks(purpose, [&] {
      if (runner_.world().rank() == 0) work();
    });
  }

  /// In rising order.
  std::vector<std::int64_t> marked_steps() const {
    std::vector<std::int64_t> found;
    for (const std::string& name : names_in(root_)) {
      const std::int64_t steps =
          name.starts_with("step-") ? parse_number<std::int64_t>(name.substr(5)).value_or(-1) : -1;
      if (steps >= 0 && name == name_of(steps) && exists(folder_of(steps) + mark))
        found.insert(std::upper_bound(found.begin(), found.end(), steps), steps);
    }
    return found;
  }

  /// Two jobs would prune each other's checkpoints. A file system without locks goes unprotected.
  void lock() {
    make_folders(root_);
    lock_ = Descriptor(::open((root_ + "/.fit.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (lock_ && ::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      fail({"another run is saving to ", root_, "; give each its own folder"});
  }

  /// Only a convenience, so a file system without links, or a user's file of that name, is no error.
  void link_last(std::int64_t steps) const {
    const std::string link = root_ + "/last", draft = root_ + "/.last.draft";
    std::error_code not_a_link;
    if (exists(link) && !std::filesystem::read_symlink(link, not_a_link).string().starts_with("step-")) return;
    ::unlink(draft.c_str());
    if (::symlink(name_of(steps).c_str(), draft.c_str()) == 0) std::rename(draft.c_str(), link.c_str());
  }

  /// The manifest goes first and the mark last, so a kill leaves no broken checkpoint, and the next call finishes the
  /// work. Files that the user has put there stay, and so then does the folder.
  static void remove(const std::string& folder) {
    if (::unlink((folder + manifest).c_str()) != 0 && errno != ENOENT)
      return warn({"cannot remove the old checkpoint in ", folder, ": ", last_system_error()});
    for (const std::string& name : names_in(folder)) {
      if (is_checkpoint_file(name)) ::unlink(text({folder, "/", name}).c_str());
    }
    ::unlink((folder + mark).c_str());
    ::rmdir(folder.c_str());
  }

  static bool is_checkpoint_file(std::string_view name) {
    if (name == "checkpoint.lock") return true;
    const std::string_view kind = take_until(name, '-');
    return (kind == "part" || kind == "checkpoint") && name.find_first_not_of("0123456789abcdef") == 16;
  }

  Runner& runner_;
  std::string root_;
  std::string log_;
  std::int64_t keep_;
  bool had_checkpoint_ = false;  // When it was opened.
  Descriptor lock_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
