// Reading a token file. Each sample is one pread: a mapping would count every page that it has touched as the process's
// memory, and would end the process with SIGBUS if the file were cut.
#pragma once

#include <ATen/ATen.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "lockstep/data/token_file.hpp"
#include "lockstep/data/token_format.hpp"
#include "lockstep/support/file.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class TokenFile::Source {
 public:
  Source(std::string path, TokenFileOptions options) : path_(std::move(path)), options_(options) {
    naming_the_file([&] { open(); });
  }

  std::int64_t tokens() const { return tokens_; }
  std::int64_t samples() const { return (tokens_ - options_.context - 1) / options_.stride + 1; }

  std::array<at::Tensor, 2> batch(at::IntArrayRef wanted) const {
    const std::int64_t context = options_.context;
    const at::Tensor rows = at::empty({std::ssize(wanted), context + 1}, at::kLong);
    naming_the_file([&] {
      for (std::int64_t row = 0; row < std::ssize(wanted); ++row)
        read_sample(wanted[row], rows.mutable_data_ptr<std::int64_t>() + row * (context + 1));
    });
    // Copies, so that masking the targets in place leaves the inputs alone.
    return {rows.narrow(1, 0, context).clone(at::MemoryFormat::Contiguous),
            rows.narrow(1, 1, context).clone(at::MemoryFormat::Contiguous)};
  }

 private:
  void naming_the_file(c10::function_ref<void()> work) const {
    try {
      work();
    } catch (const Error&) {
      detail::fail({"cannot read tokens from ", path_, ": ", detail::current_cause()});
    }
  }

  void open() {
    using detail::fail;
    if (options_.context < 1) fail({"context is ", options_.context, ", but must be 1 or more"});
    if (options_.stride < 0 || options_.vocabulary < 0) fail({"stride and vocabulary cannot be negative"});
    if (options_.stride == 0) options_.stride = options_.context;

    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    const struct stat status = file_.emplace(path_, O_RDONLY | O_NONBLOCK).status();
    if (!S_ISREG(status.st_mode)) fail({"it is not a regular file"});
    layout_ = detail::token_layout(read(0, std::min<std::int64_t>(status.st_size, 4096)), status.st_size, options_);
    tokens_ = (status.st_size - layout_.offset) / layout_.width;
    if (tokens_ <= options_.context)
      fail({"it has ", tokens_, " tokens, too few for a context of ", options_.context, " and one more target"});
  }

  void read_sample(std::int64_t sample, std::int64_t* into) const {
    if (sample < 0 || sample >= samples()) detail::fail({"it has ", samples(), " samples, and so no sample ", sample});
    const std::int64_t first = sample * options_.stride;
    const std::string bytes = read(layout_.offset + first * layout_.width, (options_.context + 1) * layout_.width);
    const bool is_signed = options_.type && c10::isSignedType(*options_.type);
    for (std::int64_t i = 0; i <= options_.context; ++i) {
      const std::uint64_t token = detail::token_at(bytes, i, layout_.width);
      if (token >> (is_signed ? 8 * layout_.width - 1 : 63) != 0) detail::fail({"token ", first + i, " is negative"});
      into[i] = static_cast<std::int64_t>(token);
      if (options_.vocabulary > 0 && into[i] >= options_.vocabulary)
        detail::fail({"token ", first + i, " is ", into[i], ", but the vocabulary has ", options_.vocabulary});
    }
  }

  std::string read(std::int64_t offset, std::int64_t count) const {
    std::string bytes(count, '\0');
    if (file_->read_at(offset, bytes.data(), bytes.size()) < bytes.size())
      detail::fail({"it has become shorter since it was opened"});
    return bytes;
  }

  std::string path_;
  TokenFileOptions options_;
  std::optional<detail::File> file_;
  detail::TokenLayout layout_;
  std::int64_t tokens_ = 0;
};

LOCKSTEP_INLINE TokenFile::TokenFile(const std::filesystem::path& path, TokenFileOptions options)
    : source_(std::make_shared<Source>(path.string(), options)) {}

LOCKSTEP_INLINE std::int64_t TokenFile::tokens() const { return source_->tokens(); }

LOCKSTEP_INLINE std::int64_t TokenFile::samples() const { return source_->samples(); }

LOCKSTEP_INLINE std::array<at::Tensor, 2> TokenFile::batch(at::IntArrayRef samples) const {
  return source_->batch(samples);
}

}}  // namespace lockstep::LOCKSTEP_ABI
