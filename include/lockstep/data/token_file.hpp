// Sequences of tokens from a file that need not fit in memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct TokenFileOptions {
  std::int64_t context = 0;     // Tokens in a sample. It must be given.
  std::int64_t stride = 0;      // Tokens from one sample's start to the next one's; 0 means `context`.
  std::int64_t vocabulary = 0;  // If given, a token of this value or more is an error.
  std::optional<at::ScalarType> type = std::nullopt;  // It must be given for a file without a header.
};

/// A file of tokens: NumPy's .npy, llm.c's, or bare and little-endian as nanoGPT's. Sample i is the `context`
/// tokens from i * stride on, and its targets lie one token later. Copies share the open file.
class TokenFile {
 public:
  TokenFile(const std::filesystem::path& path, TokenFileOptions options) : TokenFile(std::vector{path}, options) {}
  /// The samples of each file in turn. None reaches from one file into the next.
  TokenFile(const std::vector<std::filesystem::path>& paths, TokenFileOptions options);
  TokenFile(std::initializer_list<std::filesystem::path> paths, TokenFileOptions options)
      : TokenFile(std::vector(paths), options) {}

  std::int64_t tokens() const { return tokens_; }
  std::int64_t samples() const { return first_samples_.back(); }

  /// The inputs and the targets of those samples, each int64 of [samples, context]. Any thread may call this.
  std::array<at::Tensor, 2> batch(at::IntArrayRef samples) const;

 private:
  class Source;
  std::vector<std::shared_ptr<const Source>> files_;
  std::vector<std::int64_t> first_samples_{0};  // Of each file, and then the count of all.
  std::int64_t tokens_ = 0;
  std::int64_t context_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
