// Where `fit` keeps its checkpoints:
//
//   FOLDER/               the checkpoint, without keep_last
//   FOLDER/step-00000500/ one of a `Series`, with keep_last
//   FOLDER/last           a symbolic link to the newest of those
//   FOLDER/best/          with keep_best
//
// Only rank 0 looks at the disk.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/checkpoint/members.hpp"
#include "lockstep/checkpoint/ownership.hpp"
#include "lockstep/checkpoint/series.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/loop/log_file.hpp"
#include "lockstep/step/runner.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class FitFolder {
 public:
  FitFolder(Runner& runner, const FitOptions& options)
      : runner_(runner), root_(options.checkpoint), series_(root_), log_(options.log), keep_(options.keep_last) {}
  FitFolder(const FitFolder&) = delete;
  FitFolder& operator=(const FitFolder&) = delete;
  ~FitFolder() { wait_for_pruning(); }

  /// A collective. Returns the folder to resume from.
  std::string open() {
    std::vector<std::int64_t> complete;
    on_rank_0([&] {
      for (const std::int64_t steps : series_.marked_steps()) {
        if (has_checkpoint(series_.folder_of(steps))) complete.push_back(steps);
      }
      // A run that has begun a series goes on with it, or a later start would resume from an older step.
      if (keep_ == 0) keep_ = std::ssize(complete);
      if (keep_ == 0) return;
      lock();
      if (!complete.empty()) return;
      if (const auto in_root = Folder(root_).manifest()) {
        continuation_note_ = series_.continuation_note(*in_root);
      } else {
        warn_of_unmarked_steps();
      }
    });
    keep_ = runner_.gather(keep_, purpose)[0];
    const std::int64_t newest = runner_.gather(complete.empty() ? -1 : complete.back(), purpose)[0];
    return newest < 0 ? root_ : series_.folder_of(newest);
  }

  /// A collective. A second job would be refused at its first save, but by then it has rewound the first one's logs.
  void reserve() {
    if (root_.empty()) return;
    on_rank_0([&] {
      const Folder root(root_);
      root.create();
      reservation_ = Ownership::of_process().reserve(root);
    });
  }

  std::string best() const { return root_ + "/best"; }

  /// Lets a trainer that has resumed the run replace its best checkpoint, which another of this process may have saved.
  void claim_best() const {
    try {
      if (const auto manifest = runner_.world().rank() == 0 ? Folder(best()).manifest() : std::nullopt)
        Ownership::of_process().claim(manifest->writer, identity_of({{"", runner_.checkpointable().get()}}));
    } catch (const Error&) {
      warn({"the run goes on, but its best checkpoint is of no use: ", current_cause()});
    }
  }

  /// A collective. Returns the folder to save this step to.
  std::string prepare_next() {
    if (keep_ == 0) return root_;
    wait_for_pruning();
    std::string folder = series_.folder_of(runner_.steps());
    on_rank_0([&] {
      const std::string mark = series_.mark_of(runner_.steps());
      if (path_exists(mark)) return;
      if (has_checkpoint(folder)) fail({folder, " holds a checkpoint that fit() did not write; move it away"});
      if (!continuation_note_.empty()) create_empty(std::exchange(continuation_note_, {}));
      make_folders(folder);
      create_empty(mark);
    });
    return folder;
  }

  /// Removes what newer checkpoints have made needless. Removing a large file takes about as long as copying it, so
  /// beside a background save a thread does that.
  void prune(bool in_background) {
    if (root_.empty() || runner_.world().rank() != 0) return;
    wait_for_pruning();
    if (keep_ == 0) {
      if (has_checkpoint(root_)) ::unlink(log_note().c_str());
    } else if (in_background) {
      pruning_ = std::thread([this] { prune_series(); });
    } else {
      prune_series();
    }
  }

  /// For rank 0 of a run that found no checkpoint: the byte of the log at which its lines begin. Until the first save
  /// that is noted in the folder, which tells a run that died early from another that shares the log.
  std::int64_t log_start() const {
    const std::int64_t size = size_of_regular_file(log_);
    if (root_.empty() || log_.empty()) return size;
    if (path_exists(log_note())) {
      const std::int64_t start = parse_number<std::int64_t>(File(log_note(), O_RDONLY).contents(20)).value_or(-1);
      if (start >= 0 && start <= size) return start;
    }
    make_folders(root_);
    File(log_note(), O_WRONLY | O_CREAT | O_TRUNC).write(text({size}));
    return size;
  }

 private:
  static constexpr const char* purpose = "fit()'s care of its checkpoints";

  std::string log_note() const { return root_ + "/.log-start"; }

  /// It becomes durable when its folder is flushed.
  static void create_empty(const std::string& path) { const File file(path, O_WRONLY | O_CREAT); }

  void on_rank_0(c10::function_ref<void()> work) {
    runner_.run_on_all_ranks(purpose, [&] {
      if (runner_.world().rank() == 0) work();
    });
  }

  /// Two jobs would prune each other's checkpoints. A file system without locks goes unprotected.
  void lock() {
    make_folders(root_);
    lock_ = Descriptor(::open((root_ + "/.fit.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (lock_ && ::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      fail({"another run is saving to ", root_, "; give each its own folder"});
  }

  /// Many tools that copy or upload a folder leave its hidden files out.
  void warn_of_unmarked_steps() const {
    for (const std::string& name : names_in(root_)) {
      const std::int64_t steps = Series::steps_in_name(name);
      if (steps < 0 || !has_checkpoint(series_.folder_of(steps))) continue;
      return warn({"fit() starts afresh, and does not resume from ", series_.folder_of(steps),
                   ". If fit() wrote that, ", "create the empty file ", series_.mark_of(steps), ", and start again"});
    }
  }

  void wait_for_pruning() {
    if (pruning_.joinable()) pruning_.join();
  }

  /// A checkpoint that is still being written does not count as newer.
  void prune_series() const try {
    std::int64_t newer = 0;
    const std::vector<std::int64_t> all = series_.marked_steps();
    for (std::size_t i = all.size(); i-- > 0;) {
      const std::string folder = series_.folder_of(all[i]);
      const bool complete = has_checkpoint(folder);
      if (complete && newer == 0) {
        // A power cut must not take the newest once the others are gone.
        File(folder, O_RDONLY).sync();
        File(root_, O_RDONLY).sync();
        link_last(all[i]);
        ::unlink(log_note().c_str());
      }
      if (newer >= (complete ? keep_ : 1)) remove(all[i]);
      newer += complete ? 1 : 0;
    }
  } catch (const std::exception&) {
    warn({"cannot remove the old checkpoints in ", root_, ": ", current_cause()});
  }

  /// Only a convenience, so a file system without links, or a user's file of that name, is no error.
  void link_last(std::int64_t steps) const {
    const std::string link = root_ + "/last", draft = root_ + "/.last.draft";
    std::error_code not_a_link;
    if (path_exists(link) && !std::filesystem::read_symlink(link, not_a_link).string().starts_with("step-")) return;
    ::unlink(draft.c_str());
    if (::symlink(Series::name_of(steps).c_str(), draft.c_str()) == 0) std::rename(draft.c_str(), link.c_str());
  }

  /// The manifest goes first and the mark last, so a kill leaves no broken checkpoint, and the next call finishes the
  /// work. Files that the user has put there stay, and so then does the folder.
  void remove(std::int64_t steps) const {
    const Folder folder(series_.folder_of(steps));
    if (::unlink(folder.file(Manifest::file).c_str()) != 0 && errno != ENOENT)
      return warn({"cannot remove the old checkpoint in ", folder.path(), ": ", last_system_error()});
    for (const std::string& name : names_in(folder.path())) {
      if (is_checkpoint_file(name)) ::unlink(folder.file(name).c_str());
    }
    ::unlink(series_.mark_of(steps).c_str());
    ::rmdir(folder.path().c_str());
  }

  static bool is_checkpoint_file(std::string_view name) {
    if (name == "checkpoint.lock") return true;
    const std::string_view kind = take_until(name, '-');
    return (kind == "part" || kind == "checkpoint") && name.find_first_not_of("0123456789abcdef") == 16;
  }

  Runner& runner_;
  std::string root_;
  Series series_;
  std::string log_;
  std::int64_t keep_;
  std::string continuation_note_;  // To be written before the first of a series that goes on from the root.
  Descriptor lock_;
  std::shared_ptr<File> reservation_;
  std::thread pruning_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
