// The checkpoints that `fit` keeps under `keep_last`, each in a folder of its own:
//
//   ROOT/step-00000500/                 one checkpoint
//   ROOT/step-00000500/.written-by-fit  marks the folder as ours, so that a user's is never read or removed
//   ROOT/.continues-GENERATION          says that the series goes on from the checkpoint in ROOT itself
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/checkpoint/folder.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline bool path_exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }
inline bool has_checkpoint(const std::string& folder) { return path_exists(text({folder, "/", Manifest::file})); }

class Series {
 public:
  explicit Series(std::string root) : root_(std::move(root)) {}

  /// Padded, so that a listing shows them in order.
  static std::string name_of(std::int64_t steps) {
    const std::string digits = text({steps});
    return text({"step-", std::string(8 - std::min<std::size_t>(8, digits.size()), '0'), digits});
  }

  /// The reverse of `name_of`, and -1 for any other name.
  static std::int64_t steps_in_name(const std::string& name) {
    const std::int64_t steps = name.starts_with("step-") ? parse_number<std::int64_t>(name.substr(5)).value_or(-1) : -1;
    return steps >= 0 && name == name_of(steps) ? steps : -1;
  }

  std::string folder_of(std::int64_t steps) const { return text({root_, "/", name_of(steps)}); }
  std::string mark_of(std::int64_t steps) const { return folder_of(steps) + "/.written-by-fit"; }
  std::string continuation_note(const Manifest& in_root) const { return root_ + "/.continues-" + in_root.generation; }

  /// In rising order, with those whose save is unfinished.
  [[gnu::cold]] std::vector<std::int64_t> marked_steps() const {
    std::vector<std::int64_t> found;
    for (const std::string& name : Folder(root_).names()) {
      const std::int64_t steps = steps_in_name(name);
      if (steps >= 0 && path_exists(mark_of(steps)))
        found.insert(std::upper_bound(found.begin(), found.end(), steps), steps);
    }
    return found;
  }

  /// The folder of the newest complete checkpoint, or nothing.
  [[gnu::cold]] std::string newest() const {
    const std::vector<std::int64_t> all = marked_steps();
    for (std::size_t i = all.size(); i-- > 0;) {
      if (has_checkpoint(folder_of(all[i]))) return folder_of(all[i]);
    }
    return {};
  }

 private:
  std::string root_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
