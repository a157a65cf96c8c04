// Reads Fashion-MNIST's IDX files, gzipped or not.
#pragma once

#include <torch/torch.h>
#include <zlib.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../common/flags.hpp"
#include "model.hpp"

namespace fashion {

namespace fs = std::filesystem;
using examples::fail;

/// zlib passes a file that is not gzipped through as it is.
class Reader {
 public:
  explicit Reader(fs::path path) : path_(std::move(path)), file_(gzopen(path_.c_str(), "rb"), gzclose) {
    if (!file_) fail("cannot read ", path_);
  }

  /// Fewer bytes than asked for means the end. Memory grows with what is there, whatever a header claimed.
  std::vector<std::uint8_t> read(std::size_t count) {
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < count) {
      const std::size_t held = bytes.size();
      const auto wanted = static_cast<unsigned>(std::min<std::size_t>(count - held, 1 << 20));
      bytes.resize(held + wanted);
      const int got = gzread(file_.get(), &bytes[held], wanted);
      int status = Z_OK;
      gzerror(file_.get(), &status);
      if (status == Z_ERRNO) fail("cannot read ", path_);
      if (status != Z_OK)
        fail(path_, " is a damaged gzip file: ", status == Z_BUF_ERROR ? "cut short" : "corrupt data");
      bytes.resize(held + got);
      if (got == 0) break;
    }
    return bytes;
  }

  std::int64_t read_big_endian() {
    const auto bytes = read(4);
    if (bytes.size() < 4) fail(path_, " ends inside its header");
    std::int64_t value = 0;
    for (const std::uint8_t byte : bytes) value = value << 8 | byte;
    return value;
  }

 private:
  fs::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

/// Reads [count, item_shape...] unsigned bytes. `items` names them in messages.
inline torch::Tensor read_idx(const fs::path& path, torch::IntArrayRef item_shape, const std::string& items) {
  constexpr std::int64_t unsigned_bytes = 0x800;
  Reader reader(path);
  if (reader.read_big_endian() != unsigned_bytes + 1 + std::ssize(item_shape)) {
    fail(path, " is not an IDX file of ", items);
  }
  std::vector<std::int64_t> shape(1 + item_shape.size());
  for (std::int64_t& size : shape) size = reader.read_big_endian();
  if (const auto found = torch::IntArrayRef(shape).slice(1); found != item_shape) {
    fail(path, " holds ", items, " of size ", found, ", not ", item_shape);
  }
  if (shape[0] == 0) fail(path, " holds no ", items);

  const auto size = static_cast<std::size_t>(c10::multiply_integers(shape));
  auto bytes = reader.read(size + 1);
  if (bytes.size() != size) {
    fail(path, bytes.size() < size ? " ends before" : " goes on after", " the ", shape[0], " ", items,
         " that its header counts");
  }
  return torch::from_blob(bytes.data(), shape, torch::kByte).clone();
}

inline fs::path find_idx(const fs::path& folder, const std::string& name) {
  for (const fs::path& path : {folder / name, folder / (name + ".gz")}) {
    if (fs::is_regular_file(path)) return path;
  }
  fail("found neither ", name, " nor ", name, ".gz in ", folder,
       ". Install Debian's dataset-fashion-mnist, or name the files' folder with --data");
}

struct Split {
  torch::Tensor images;  // [count, 1, side, side] bytes
  torch::Tensor labels;  // [count] integers
};

/// `name` is "train" or "t10k".
inline Split read_split(const fs::path& folder, const std::string& name) {
  const fs::path images_path = find_idx(folder, name + "-images-idx3-ubyte");
  const fs::path labels_path = find_idx(folder, name + "-labels-idx1-ubyte");
  const auto images = read_idx(images_path, {side, side}, "images");
  const auto labels = read_idx(labels_path, {}, "labels").to(torch::kLong);
  if (images.size(0) != labels.size(0)) {
    fail(images_path, " holds ", images.size(0), " images, but ", labels_path, " holds ", labels.size(0), " labels");
  }
  if (const auto largest = labels.max().item<std::int64_t>(); largest >= classes) {
    fail(labels_path, " holds the label ", largest, ", but the classes are 0 to ", classes - 1);
  }
  return {images.unsqueeze(1), labels};
}

}  // namespace fashion
