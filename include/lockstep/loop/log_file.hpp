// Opening a log, and taking back the lines that a resumed run will write again.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "lockstep/support/file.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// 0 for a missing file, a pipe or a terminal, none of which has anything to read back.
inline std::int64_t size_of_regular_file(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
}

/// A field of a log's line that holds a whole number or a plain word, or nothing.
inline std::string_view log_field(std::string_view line, std::string_view quoted_name) {
  const std::size_t name = line.find(quoted_name);
  if (name == std::string_view::npos) return {};
  line.remove_prefix(std::min(line.size(), line.find_first_not_of(" \t:\"", name + quoted_name.size())));
  return line.substr(0, line.find_first_of(" \t,.\"}"));
}

struct LogMark {
  std::int64_t steps = 0;
  bool evaluated = true;         // Whether an evaluation at that very step stays.
  std::int64_t first_byte = 0;   // Lines before this are another run's, or an earlier call's.
  std::int64_t first_step = -1;  // A later line up to this step repeats one of those.
};

/// Moves the lines at the log's end that lie beyond `mark`, and one that a kill has torn, to PATH.discarded.
inline void rewind_log(const std::string& path, LogMark mark) {
  if (size_of_regular_file(path) <= mark.first_byte) return;
  std::ifstream log(path, std::ios::binary);
  if (!log) fail({"cannot read ", path, ": ", last_system_error()});
  log.seekg(mark.first_byte);
  std::int64_t offset = mark.first_byte;
  std::int64_t cut = -1;
  for (std::string line; std::getline(log, line); offset += std::ssize(line) + 1) {
    const auto step = parse_number<std::int64_t>(log_field(line, R"("step")"));
    // After a power cut, what had not reached the disk may read as zeros.
    const bool torn =
        log.eof() && (line.ends_with('\0') || (line.starts_with('{') && line.find("}}") == std::string::npos));
    const bool repeated = step == mark.steps && !mark.evaluated && log_field(line, R"("phase")") == "evaluate";
    if (torn || repeated || (step && (step > mark.steps || step <= mark.first_step))) {
      if (cut < 0) cut = offset;
    } else if (step) {
      cut = -1;
    }
  }
  if (cut < 0) return;

  log.clear();
  log.seekg(cut);
  File discarded(path + ".discarded", O_WRONLY | O_CREAT | O_APPEND);
  for (std::string line; std::getline(log, line);) discarded.write(line + "\n");
  discarded.sync_and_close();
  if (::truncate(path.c_str(), cut) != 0) fail({"cannot shorten ", path, ": ", last_system_error()});
}

inline bool ends_in_mid_line(const std::string& path) {
  if (size_of_regular_file(path) == 0) return false;
  std::ifstream log(path, std::ios::binary);
  return log.seekg(-1, std::ios::end) && log.get() != '\n';
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
