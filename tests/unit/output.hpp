// Reading back what the library prints and writes.
#pragma once

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "support.hpp"

inline std::string text_of(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

inline bool mentions(const std::string& text, const char* words) { return text.find(words) != std::string::npos; }

/// What this rank writes to `stream` during `work`.
inline std::string printed_to(std::FILE* stream, const std::function<void()>& work) {
  std::fflush(stream);
  std::FILE* const capture = std::tmpfile();
  REQUIRE(capture != nullptr);
  const int original = ::dup(::fileno(stream));
  const auto restore = c10::make_scope_exit([&] {
    ::dup2(original, ::fileno(stream));
    ::close(original);
    std::fclose(capture);
  });
  ::dup2(::fileno(capture), ::fileno(stream));
  work();
  std::fflush(stream);
  return text_of("/proc/self/fd/" + std::to_string(::fileno(capture)));
}
