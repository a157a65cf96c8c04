// Reading a token file. Each sample is one pread: a mapping would count every page that it has touched as the process's
// memory, and would end the process with SIGBUS if the file were cut.
#pragma once

#include <ATen/ATen.h>

#include "lockstep/data/token_file.hpp"
#include "lockstep/data/token_format.hpp"
#include "lockstep/data/token_width.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class TokenFile::Source {
 public:
  Source(std::string path, TokenFileOptions options) : path_(std::move(path)), options_(options) {
    naming_the_file([&] { open(); });
  }

  std::int64_t tokens() const { return layout_.tokens; }
  std::int64_t samples() const { return (tokens() - options_.context - 1) / options_.stride + 1; }

  void copy_sample(std::int64_t sample, std::int64_t* into) const {
    naming_the_file([&] { read_sample(sample, into); });
  }

 private:
  static constexpr std::int64_t block_bytes = 4096;

  void naming_the_file(c10::function_ref<void()> work) const {
    detail::with_context({"cannot read tokens from ", path_}, work);
  }

  void open() {
    using detail::fail;
    if (options_.context < 1) fail({"context is ", options_.context, ", but must be 1 or more"});
    if (options_.stride < 0 || options_.vocabulary < 0) fail({"stride and vocabulary cannot be negative"});
    if (options_.stride == 0) options_.stride = options_.context;

    if (options_.type && !c10::isIntegralType(*options_.type, /*includeBool=*/false))
      fail({"tokens are integers, not ", c10::toString(*options_.type)});
    const auto bytes = static_cast<std::int64_t>(file_.emplace(detail::open_regular_file(path_)).size());
    if (const auto layout = detail::layout_in_header(read(0, std::min(bytes, block_bytes)))) {
      layout_ = *layout;
      check_header(bytes);
    } else {
      lay_out_bare(bytes);
    }
    if (tokens() <= options_.context)
      fail({"it has ", tokens(), " tokens, too few for a context of ", options_.context, " and one more target"});
  }

  void check_header(std::int64_t bytes) const {
    const std::int64_t bits = 8 * layout_.width, data = bytes - layout_.offset;
    if (options_.type && given_width() != layout_.width)
      detail::fail({"its header says that tokens have ", bits, " bits, not ", 8 * given_width()});
    if (data / layout_.width != tokens() || data % layout_.width != 0)
      detail::fail({"its header promises ", tokens(), " tokens of ", bits, " bits, but ", data, " bytes follow"});
  }

  void lay_out_bare(std::int64_t bytes) {
    if (!options_.type) {
      detail::fail(
          {"it has no header of NumPy's or llm.c's. If it holds bare integers, give the type that they were "
           "written in, such as .type = torch::kUInt16 for nanoGPT's files"});
    }
    const std::int64_t width = given_width();
    if (bytes % width != 0)
      detail::fail({"its ", bytes, " bytes are not a whole number of ", 8 * width, "-bit tokens"});
    layout_ = {.tokens = bytes / width, .width = width, .is_signed = c10::isSignedType(*options_.type)};

    // A file may start with padding, so look at 32 or more blocks, evenly spaced.
    std::string blocks;
    const std::int64_t spacing = std::max<std::int64_t>(bytes / block_bytes / 32, 1) * block_bytes;
    for (std::int64_t start = 0; start < bytes; start += spacing)
      blocks += read(start, std::min(block_bytes, bytes - start));
    detail::check_token_width(blocks, width, options_.vocabulary);
  }

  std::int64_t given_width() const {
    return static_cast<std::int64_t>(c10::elementSize(options_.type.value_or(at::kByte)));
  }

  void read_sample(std::int64_t sample, std::int64_t* into) const {
    const std::int64_t first = sample * options_.stride, bits = 8 * layout_.width;
    const std::string bytes = read_tokens(first, options_.context + 1);
    for (std::int64_t i = 0; i <= options_.context; ++i) {
      std::uint64_t token = detail::token_at(bytes, i, layout_.width);
      if (layout_.big_endian) token = __builtin_bswap64(token) >> (64 - bits);
      if (token >> (layout_.is_signed ? bits - 1 : 63) != 0) detail::fail({"token ", first + i, " is negative"});
      into[i] = static_cast<std::int64_t>(token);
      if (options_.vocabulary > 0 && into[i] >= options_.vocabulary)
        detail::fail({"token ", first + i, " is ", into[i], ", but the vocabulary has ", options_.vocabulary});
    }
  }

  std::string read_tokens(std::int64_t first, std::int64_t count) const {
    if (layout_.fortran_shape.empty()) return read(layout_.offset_of(first), count * layout_.width);
    std::string bytes;
    for (std::int64_t i = 0; i < count; ++i) bytes += read(layout_.offset_of(first + i), layout_.width);
    return bytes;
  }

  std::string read(std::int64_t offset, std::int64_t count) const {
    std::string bytes(count, '\0');
    file_->read_all(offset, bytes.data(), bytes.size());
    return bytes;
  }

  std::string path_;
  TokenFileOptions options_;
  std::optional<detail::File> file_;
  detail::TokenLayout layout_;
};

LOCKSTEP_INLINE TokenFile::TokenFile(const std::vector<std::filesystem::path>& paths, TokenFileOptions options)
    : context_(options.context) {
  if (paths.empty()) detail::fail({"a TokenFile needs a file, but the list is empty"});
  for (const std::filesystem::path& path : paths) {
    const Source& file = *files_.emplace_back(detail::new_shared<Source>(path.string(), options));
    first_samples_.push_back(samples() + file.samples());
    tokens_ += file.tokens();
  }
}

LOCKSTEP_INLINE std::array<at::Tensor, 2> TokenFile::batch(at::IntArrayRef samples) const {
  const at::Tensor rows = at::empty({std::ssize(samples), context_ + 1}, at::kLong);
  auto* into = rows.mutable_data_ptr<std::int64_t>();
  for (const std::int64_t sample : samples) {
    if (sample < 0 || sample >= first_samples_.back())
      detail::fail({"the token file has ", first_samples_.back(), " samples, and so no sample ", sample});
    const auto first = std::upper_bound(first_samples_.begin(), first_samples_.end(), sample) - 1;
    files_[first - first_samples_.begin()]->copy_sample(sample - *first, std::exchange(into, into + context_ + 1));
  }
  // Copies, so that masking the targets in place leaves the inputs alone.
  return {rows.narrow(1, 0, context_).clone(at::MemoryFormat::Contiguous),
          rows.narrow(1, 1, context_).clone(at::MemoryFormat::Contiguous)};
}

}}  // namespace lockstep::LOCKSTEP_ABI
