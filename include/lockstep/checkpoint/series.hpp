// The checkpoints that `fit` keeps below its folder:
//
//   ROOT/step-00000500/                 one checkpoint of the series
//   ROOT/step-00000500/.written-by-fit  marks the folder as ours, so that a user's is never removed
//   ROOT/continues-GENERATION           says that the series has gone past the checkpoint in ROOT itself
//   ROOT/best/                          the checkpoint with the best evaluation
//   ROOT/fit-1/                         the series and the best as the program's first call of `fit` left them
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/checkpoint/folder.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline bool has_checkpoint(const std::string& folder) { return path_exists(text({folder, "/", Manifest::file})); }

class Series {
 public:
  explicit Series(std::string root) : root_(std::move(root)) {}

  /// Padded, so that a listing shows them in order.
  static std::string name_of(std::int64_t steps) {
    const std::string digits = text({steps});
    return text({"step-", std::string(8 - std::min<std::size_t>(8, digits.size()), '0'), digits});
  }

  std::string folder_of(std::int64_t steps) const { return text({root_, "/", name_of(steps)}); }
  std::string mark_of(std::int64_t steps) const { return folder_of(steps) + "/.written-by-fit"; }
  std::string best() const { return root_ + "/best"; }
  std::string folder_of_call(std::int64_t call) const { return text({root_, "/fit-", call}); }

  /// In rising order, with those whose save is unfinished and those of a user.
  std::vector<std::int64_t> all_steps() const { return numbers_of(&Series::folder_of); }
  std::vector<std::int64_t> earlier_calls() const { return numbers_of(&Series::folder_of_call); }

  [[gnu::cold]] std::vector<std::int64_t> marked_steps() const {
    std::vector<std::int64_t> found = all_steps();
    std::erase_if(found, [&](std::int64_t steps) { return !path_exists(mark_of(steps)); });
    return found;
  }

  /// The folder of the newest complete checkpoint among these, or nothing.
  [[gnu::cold]] std::string newest(const std::vector<std::int64_t>& steps) const {
    for (std::size_t i = steps.size(); i-- > 0;) {
      if (has_checkpoint(folder_of(steps[i]))) return folder_of(steps[i]);
    }
    return {};
  }

  std::string newest() const { return newest(all_steps()); }

  /// Makes the folder of a checkpoint. It becomes durable when that is saved.
  void mark(std::int64_t steps) const {
    make_folders(folder_of(steps));
    create_empty(mark_of(steps));
  }

  void note_that_it_continues(const Manifest& in_root) const {
    create_empty(root_ + "/continues-" + in_root.generation);
  }

  /// Stored runs have the note as a hidden file too.
  bool continues(const Manifest& in_root) const {
    return path_exists(root_ + "/continues-" + in_root.generation) ||
           path_exists(root_ + "/.continues-" + in_root.generation);
  }

  /// Adds the checkpoint in `folder` under its number of steps.
  [[gnu::cold]] void add_copy_of(const std::string& folder) const {
    const auto manifest = Folder(folder).manifest();
    if (!manifest) return;
    mark(manifest->members[0].summary.steps);
    Folder(folder).copy_to(Folder(folder_of(manifest->members[0].summary.steps)));
  }

  /// Keeps what this call of `fit` has left, for a restarted program to pass through. It appears whole or not at all.
  [[gnu::cold]] void keep_as_call(std::int64_t call) const {
    const Series draft(folder_of_call(call) + ".draft");
    const std::vector<std::int64_t> marked = marked_steps();
    if (newest(marked).empty()) draft.add_copy_of(root_);
    for (const std::int64_t steps : marked) draft.add_copy_of(folder_of(steps));
    if (has_checkpoint(best())) Folder(best()).copy_to(Folder(draft.best()));
    File(draft.root_, O_RDONLY).sync();
    publish(draft.root_, folder_of_call(call));
  }

 private:
  /// The numbers of the subfolders that `path_of` names, in rising order.
  [[gnu::cold]] std::vector<std::int64_t> numbers_of(std::string (Series::*path_of)(std::int64_t) const) const {
    std::vector<std::int64_t> found;
    for (const std::string& name : names_in(root_)) {
      const std::int64_t number = parse_number<std::int64_t>(name.substr(name.find('-') + 1)).value_or(-1);
      if (number >= 0 && (this->*path_of)(number) == text({root_, "/", name}))
        found.insert(std::upper_bound(found.begin(), found.end(), number), number);
    }
    return found;
  }

  std::string root_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
