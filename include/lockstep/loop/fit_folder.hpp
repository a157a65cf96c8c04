// The care of a folder during one call of `fit`. checkpoint/series.hpp has the layout. Only rank 0 looks at the disk,
// but for a rescue.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <limits>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/checkpoint/rescue_folder.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/loop/fit_options.hpp"
#include "lockstep/loop/log_file.hpp"
#include "lockstep/loop/saved_calls.hpp"
#include "lockstep/step/runner.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class FitFolder : Immovable {
 public:
  FitFolder(Runner& runner, Checkpointer& checkpointer, const FitOptions& options)
      : runner_(runner), checkpointer_(checkpointer), options_(options), root_(options.checkpoint), series_(root_) {}
  ~FitFolder() { wait_for_pruning(); }

  /// A collective. It keeps other jobs out before anything is touched, and then answers as `SavedCalls::find`.
  CallStart open(std::int64_t number, const CallFacts& facts, bool follows_passed_over) {
    const std::string answer = runner_.from_rank_0(purpose, [&] {
      lock();
      mark_copied_steps();
      if (lock_) clear_rescues();
      const SavedCalls saved(root_, newest(), follows_passed_over ? number : 1);
      open_call_ = saved.open_call();
      const CallStart start = saved.find(number, facts);
      // A later call removes steps from the series as it begins, and so before it has a checkpoint to show.
      const bool has_gone_on = start.number < std::max(saved.last_call(), last_begun_call());
      return text({static_cast<int>(start.kind), " ", start.number, " ", has_gone_on, " ", start.checkpoint});
    });
    std::string_view rest = answer;
    const auto kind = static_cast<CallStart::Kind>(take_number(rest));
    call_ = take_number(rest);
    const bool has_gone_on = take_number(rest) == 1;
    return {kind, call_, std::string(rest), has_gone_on};
  }

  /// For rank 0 of a call that starts afresh. The call before it gets a folder of its own, and the series loses what
  /// lies ahead of the trainer, which that folder still has.
  void make_room() {
    if (open_call_) series_.keep_as_call(*open_call_);
    checkpointer_.claim(root_);
    for (const std::int64_t steps : series_.marked_steps()) {
      if (steps > runner_.steps()) remove(steps);
    }
  }

  /// For rank 0: the monitored value that a checkpoint has to beat to replace the best, whichever run has left that.
  double value_of_best(const std::string& goal) {
    constexpr double none = std::numeric_limits<double>::infinity();
    try {
      const auto best = fit_state_in(series_.best());
      checkpointer_.claim(series_.best());
      if (!best || best->goal != goal) return none;
      return monitored_value(best->result, options_.monitor, options_.maximize);
    } catch (const Error&) {
      warn({"the run goes on, but its best checkpoint is of no use: ", current_cause()});
      return none;
    }
  }

  std::string best() const { return series_.best(); }

  /// A collective. Returns the folder to save this step to.
  std::string prepare_next() {
    wait_for_pruning();
    return runner_.from_rank_0(purpose, [&] { return prepare_folder_for(runner_.steps()); });
  }

  /// A collective, before the call changes the folder. From now on only this start's ranks can rescue a step.
  void begin_start() {
    start_ = runner_.from_rank_0(purpose, [&] {
      std::string start = text({call_, "-", hex(nonce())});
      if (lock_) lock_->write_at(0, start + "\n");
      if (lock_) lock_->sync();
      return start;
    });
  }

  /// Whether the call has saved that step, or a later one.
  bool has_step(std::int64_t steps) const { return has_step(call_, steps); }

  std::string rescue_generation(std::int64_t moment) const { return hex(Hash().bytes(start_).word(moment).value()); }

  /// For any rank that has survived. Whoever can lock the folder also puts the checkpoint in its place, and that is the
  /// next start at the latest.
  [[gnu::cold]] void rescue(std::int64_t moment, const Manifest& manifest, double timeout,
                            c10::function_ref<Values(int)> values_of_part) {
    const auto require_own_folder = [&] {
      if (last_start() != start_) fail({"the job has been started again"});
    };
    const int rank = runner_.world().rank();
    const RescueFolder rescued = rescue_of(start_);
    wait_for_pruning();
    require_own_folder();
    const File turn = rescued.take_turn(rank % count_shares(manifest), timeout);
    if (has_step(manifest.members[0].summary.steps)) return rescued.remove();
    rescued.write_share(moment, rank, manifest, permissions_of(Folder(root_).file(Manifest::file)), values_of_part);

    const File lock(lock_path(), O_RDWR);
    if (!lock_ && !try_lock(lock)) return;
    require_own_folder();
    if (!rescued.latest_whole() || !rescued.take()) return;
    adopt(start_);
    rescued.remove();
    if (keep_ > 0) prune_series();
  }

  /// Removes what newer checkpoints have made needless. Removing a large file takes about as long as copying it, so
  /// beside a background save a thread does that.
  void prune(bool in_background) {
    if (runner_.world().rank() != 0) return;
    wait_for_pruning();
    if (!in_background) ::unlink(log_note().c_str());
    if (keep_ == 0) return;
    if (in_background) {
      pruning_ = start_thread([this] { prune_series(); });
    } else {
      prune_series();
    }
  }

  /// For rank 0 of a call that starts afresh: the byte of the log at which its lines begin. Until the first save that
  /// is noted in the folder, which tells a run that died early from another that shares the log.
  std::int64_t log_start() const {
    const std::int64_t size = size_of_regular_file(options_.log);
    if (root_.empty() || options_.log.empty()) return size;
    if (path_exists(log_note())) {
      const std::int64_t start = parse_number<std::int64_t>(File(log_note(), O_RDONLY).contents(20)).value_or(-1);
      if (start >= 0 && start <= size) return start;
    }
    File(log_note(), O_WRONLY | O_CREAT | O_TRUNC).write(text({size}));
    return size;
  }

 private:
  static constexpr const char* purpose = "fit()'s care of its checkpoints";

  std::string log_note() const { return text({root_, "/.log-start-", call_}); }

  /// It holds the name of the last start that has trained here: its call's number, and a random one.
  std::string lock_path() const { return root_ + "/.fit.lock"; }

  std::string last_start() const {
    const std::string content = File(lock_path(), O_RDONLY).contents(100);
    return content.substr(0, content.find('\n'));
  }

  std::int64_t last_begun_call() const {
    const std::string start = lock_ ? last_start() : "";
    return parse_number<std::int64_t>(start.substr(0, start.find('-'))).value_or(0);
  }

  RescueFolder rescue_of(const std::string& start) const { return RescueFolder(root_ + "/rescue-" + start); }

  std::string newest() const {
    const std::string in_series = series_.newest(series_.marked_steps());
    return in_series.empty() ? root_ : in_series;
  }

  /// A checkpoint that cannot be read has none. Another survivor may be replacing it.
  [[gnu::cold]] bool has_step(std::int64_t call, std::int64_t steps) const try {
    const Folder folder(newest());
    const std::optional<FitState> saved = fit_state_in(folder.path());
    return saved && saved->call == call && folder.manifest().value().members[0].summary.steps >= steps;
  } catch (const std::exception&) {
    return false;
  }

  /// Under the lock. It never replaces a later step.
  [[gnu::cold]] void adopt(std::string_view start) {
    const RescueFolder rescued = rescue_of(std::string(start));
    const auto whole = rescued.latest_whole();
    const std::int64_t steps = whole ? whole->manifest.members[0].summary.steps : 0;
    if (!whole || has_step(take_number(start, '-'), steps)) return;
    rescued.commit(*whole, Folder(prepare_folder_for(steps)));
    if (keep_ > 0) link_last(steps);
  }

  /// What an earlier start than the last has left comes from a rank that woke up late.
  [[gnu::cold]] void clear_rescues() {
    for (std::string_view name : names_in(root_)) {
      if (take_until(name, '-') != "rescue") continue;
      const std::string start(name);
      if (take_number(name, '-') < 0 || !is_hex(name)) continue;
      if (start == last_start()) adopt(start);
      rescue_of(start).remove();
    }
  }

  std::string prepare_folder_for(std::int64_t steps) {
    // A run that has begun a series goes on with it, or a later start would resume from an older step.
    if (keep_ == 0) keep_ = std::ssize(series_.marked_steps());
    if (keep_ == 0) return root_;
    std::string folder = series_.folder_of(steps);
    if (has_checkpoint(folder) && !path_exists(series_.mark_of(steps)))
      fail({folder, " holds a checkpoint that fit() did not write; move it away"});
    if (const auto in_root = Folder(root_).manifest()) series_.note_that_it_continues(*in_root);
    series_.mark(steps);
    return folder;
  }

  /// The lock on a file also holds between machines. A folder that cannot be written needs none.
  void lock() {
    const Folder root(root_);
    root.create();
    reservation_ = Ownership::of_process().reserve(root);
    if (::access(root_.c_str(), W_OK) == 0) lock_or_fail(lock_.emplace(lock_path(), O_RDWR | O_CREAT), root);
  }

  /// Many tools that copy or upload a folder leave its hidden files out.
  void mark_copied_steps() const {
    for (const std::int64_t steps : series_.all_steps()) {
      if (path_exists(series_.mark_of(steps))) continue;
      const auto saved = fit_state_in(series_.folder_of(steps));
      if (saved && !saved->facts.order.empty()) series_.mark(steps);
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
      fail({"cannot remove ", folder.file(Manifest::file), ": ", last_system_error()});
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
  Checkpointer& checkpointer_;
  const FitOptions& options_;
  std::string root_;
  Series series_;
  std::int64_t call_ = 0;
  std::string start_;
  std::int64_t keep_ = options_.keep_last;

  // Only on rank 0.
  std::optional<std::int64_t> open_call_;
  std::optional<File> lock_;
  std::shared_ptr<File> reservation_;
  std::thread pruning_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
