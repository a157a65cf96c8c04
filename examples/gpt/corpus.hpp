// Text files, as batches of bytes.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/torch.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "../common/flags.hpp"
#include "model.hpp"

namespace gpt {

namespace fs = std::filesystem;

/// FNV-1a. Unlike std::hash it is the same in every build, so a checkpoint can hold it.
inline std::uint64_t fingerprint(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

inline std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) examples::fail("cannot read ", path);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline bool is_text(std::string_view bytes) { return bytes.find('\0') == std::string_view::npos; }

/// Joins the text files under a folder in name order, passing over hidden and binary ones.
inline std::string read_folder(const fs::path& folder) {
  std::vector<fs::path> files;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);

  std::string joined;
  for (const fs::path& file : files) {
    if (const std::string bytes = read_file(file); is_text(bytes)) joined += bytes;
  }
  return joined;
}

inline std::string read_text(const std::vector<std::string>& paths) {
  std::string joined;
  for (const fs::path path : paths) {
    if (!fs::exists(path)) examples::fail(path, " does not exist");
    // Every rank reads for itself, so a pipe's text would reach only one.
    const bool folder = fs::is_directory(path);
    if (!folder && !fs::is_regular_file(path)) examples::fail(path, " is neither a regular file nor a folder");
    const std::string bytes = folder ? read_folder(path) : read_file(path);
    if (bytes.empty()) examples::fail(path, folder ? " holds no text" : " is empty");
    if (!is_text(bytes)) examples::fail(path, " holds zero bytes, so it is binary or UTF-16; convert it to UTF-8");
    joined += bytes;
  }
  return joined;
}

/// A batch is [size, context + 1] bytes: each row is an input and, moved along by one, its target.
class Corpus {
 public:
  Corpus(std::string text, std::int64_t context) : row_(context + 1), fingerprint_(gpt::fingerprint(text)) {
    const std::int64_t size = std::ssize(text);
    if (size / parts <= context) {
      examples::fail("the text is too short: it has ", size, " bytes, and a context of ", context, " needs ",
                     parts * row_);
    }
    // Holding out every tenth block, not the last tenth, gives both parts a share of every file.
    const auto blocks = torch::from_blob(text.data(), {size}, torch::kByte).split(std::min(size / parts, 32 * row_));
    std::vector<torch::Tensor> training, held_out;
    for (std::size_t i = 0; i < blocks.size(); ++i) (i % parts == parts - 1 ? held_out : training).push_back(blocks[i]);
    training_ = torch::cat(training);
    held_out_ = torch::cat(held_out).slice(0, 0, most_held_out_rows * row_);
  }

  std::int64_t training_bytes() const { return training_.numel(); }
  std::int64_t held_out_bytes() const { return held_out_.numel(); }
  std::uint64_t fingerprint() const { return fingerprint_; }

  /// The same seed gives the same batch, so a resumed run needs no data position but the step.
  torch::Tensor random_batch(std::int64_t size, std::uint64_t seed) const {
    const auto rows = training_.unfold(0, row_, 1);
    const auto chosen = torch::randint(rows.size(0), {size}, at::detail::createCPUGenerator(seed), torch::kLong);
    return rows.index({chosen});
  }

  /// One rank's share of the held-out text. Shares may be unequal, or empty.
  std::vector<torch::Tensor> held_out_batches(std::int64_t size, int rank, int ranks) const {
    const auto share = held_out_rows().tensor_split(ranks)[rank];
    return share.size(0) == 0 ? std::vector<torch::Tensor>{} : share.split(size);
  }

  /// The held-out loss of a model that knows only how often each byte occurs in the training text.
  double baseline_loss() const {
    const auto counts = training_.bincount({}, vocabulary).to(torch::kDouble) + 1;
    const auto targets = held_out_rows().slice(1, 1).to(torch::kLong);
    return -(counts / counts.sum()).log().take(targets).mean().item<double>();
  }

  /// The first few held-out bytes.
  std::string prompt() const {
    const auto* bytes = held_out_.const_data_ptr<std::uint8_t>();
    return {bytes, bytes + std::min<std::int64_t>(row_, 16)};
  }

 private:
  static constexpr int parts = 10;
  static constexpr std::int64_t most_held_out_rows = 4096;  // keeps evaluation short on a large corpus

  torch::Tensor held_out_rows() const { return held_out_.unfold(0, row_, row_ - 1); }

  std::int64_t row_;
  std::uint64_t fingerprint_;
  torch::Tensor training_, held_out_;
};

}  // namespace gpt
