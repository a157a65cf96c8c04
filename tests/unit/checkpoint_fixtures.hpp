// What the tests of checkpoint folders share.
#pragma once

#include <set>

#include "support.hpp"

namespace checkpoint_fixtures {

namespace fs = std::filesystem;

inline std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

inline std::uintmax_t bytes_in(const fs::path& folder) {
  std::uintmax_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(folder)) bytes += entry.file_size();
  return bytes;
}

/// A pair with a large frozen table, and a buffer that starts empty.
struct Adapted {
  explicit Adapted(double base)
      : table(pair->register_parameter("table", torch::full({100'000}, base), false)),
        cache(pair->register_buffer("cache", torch::zeros({0}))) {}

  Pair pair;
  Tensor table, cache;
  torch::optim::SGD optimizer{pair->parameters(), 1.0};
  ls::Trainer<Pair> trainer{world(), pair, optimizer};
};

}  // namespace checkpoint_fixtures
