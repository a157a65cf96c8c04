// Sequences of tokens from a file that need not fit in memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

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
  TokenFile(const std::filesystem::path& path, TokenFileOptions options);

  std::int64_t tokens() const;
  std::int64_t samples() const;

  /// The inputs and the targets of those samples, each int64 of [samples, context]. Any thread may call this.
  std::array<at::Tensor, 2> batch(at::IntArrayRef samples) const;

 private:
  class Source;
  std::shared_ptr<const Source> source_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
