// The C++ side of test_datasets.py. It prints each row of a data set, or with "pack" goes through it packed and prints
// how many rows it saw, the seconds to the first batch, and how far its peak memory grew.
#include <sys/resource.h>

#include <chrono>
#include <iostream>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;

namespace {

std::int64_t peak_kilobytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

void go_through(ls::World& world, const std::string& path) {
  const std::int64_t before = peak_kilobytes();
  const auto start = std::chrono::steady_clock::now();
  std::chrono::duration<double> first{};
  const ls::Dataset data(path, {.pad = {{"tokens", 0}}});
  std::int64_t rows = 0;
  for (const ls::Rows& batch : ls::Sampler(world, data, {}, {.tokens = 8192, .pack = 1024}).batches(data)) {
    if (rows == 0) first = std::chrono::steady_clock::now() - start;
    rows += batch["label"].size(0);
  }
  std::cout << rows << ' ' << first.count() << ' ' << peak_kilobytes() - before << '\n';
}

void print(const std::string& path, const std::vector<std::string>& columns) {
  const ls::Dataset data(path, {.pad = {{"tokens", 0}}});
  for (std::int64_t row = 0; row < data.samples(); ++row) {
    const ls::Rows batch = data.batch({row});
    for (const std::string& name : columns) {
      const torch::Tensor values = name == "tokens" ? batch[name].masked_select(batch.mask(name)) : batch[name];
      std::cout << values.scalar_type();
      for (const torch::Tensor& value : values.flatten().unbind()) std::cout << ' ' << value.item<double>();
      std::cout << '\n';
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  return ls::launch(argc, argv, [&](ls::World& world) {
    const std::vector<std::string> words(argv + 2, argv + argc);
    words.at(0) == "pack" ? go_through(world, argv[1]) : print(argv[1], words);
  });
}
