// Checking the library's warnings.
#pragma once

#include <sstream>

#include "output.hpp"

namespace warnings {

inline std::string stderr_of(const std::function<void()>& work) { return printed_to(stderr, work); }

/// Rank 0 must write one line with these words while `work` runs, and the other ranks none.
inline void check_warns(const std::string& words, const std::function<void()>& work) {
  const std::string text = stderr_of(work);
  std::istringstream lines(text);
  int found = 0;
  for (std::string line; std::getline(lines, line);) found += line.find(words) != std::string::npos ? 1 : 0;
  CHECK_MESSAGE(found == (rank() == 0 ? 1 : 0), "looked for \"", words, "\" in: ", text);
}

inline void check_silent(const std::function<void()>& work) { CHECK(stderr_of(work) == std::string()); }

}  // namespace warnings
