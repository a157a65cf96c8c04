// The vector kernels against scalar loops, built with -O2 as users build them. Mistakes in aliasing or alignment show
// only there. Whole arrays are compared, so a write beside the target shows too.
#include <c10/util/BFloat16.h>

#include <cstdio>
#include <random>
#include <vector>

#include "lockstep/support/streaming.hpp"

namespace {

using namespace lockstep::detail;

int cases = 0, wrong = 0;

void check(bool right, const char* kernel, std::size_t offset, std::size_t count) {
  ++cases;
  wrong += right ? 0 : 1;
  if (!right) std::printf("%s is wrong for %zu elements at offset %zu\n", kernel, count, offset);
}

/// Multiples of `unit`, from -`most` to `most` of them.
template <class T>
std::vector<T> draw(std::size_t count, int most, double unit) {
  static std::minstd_rand random(1);
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>((static_cast<int>(random() % (2 * most + 1)) - most) * unit);
  return values;
}

/// The sums round, so their order matters. One output is also an input, as in shared memory.
template <class T, class Wide>
void check_sum_into(std::size_t begin, std::size_t count, std::size_t ranks) {
  const std::size_t size = begin + count + 3;
  std::vector<std::vector<T>> arrays;
  std::vector<char*> inputs;
  arrays.reserve(ranks);
  inputs.reserve(ranks);
  for (std::size_t r = 0; r < ranks; ++r)
    inputs.push_back(reinterpret_cast<char*>(arrays.emplace_back(draw<T>(size, 100'000, 1.1)).data()));
  std::vector<T> other = draw<T>(size, 100, 1), expected_other = other, expected_last = arrays.back();
  for (std::size_t i = begin; i < begin + count; ++i) {
    auto sum = static_cast<Wide>(arrays[0][i]);
    for (std::size_t r = 1; r < ranks; ++r) sum += static_cast<Wide>(arrays[r][i]);
    expected_other[i] = expected_last[i] = static_cast<T>(sum);
  }
  const std::vector<char*> outputs{inputs.back(), reinterpret_cast<char*>(other.data())};
  sum_into<T>(inputs, outputs, begin, begin + count);
  check(arrays.back() == expected_last && other == expected_other, "sum_into", begin, count);
}

/// These numbers never round, so neither a fused multiply-add nor the order of a sum changes a result.
template <class T>
void check_scale_and_squares(std::size_t offset, std::size_t count) {
  const std::vector<T> from = draw<T>(count + 1, 1000, 0.125);
  for (const bool add : {false, true}) {
    std::vector<T> to = draw<T>(offset + count + 3, 1000, 0.125), expected = to;
    for (std::size_t i = 0; i < count; ++i) expected[offset + i] = (add ? to[offset + i] : 0) + from[i + 1] * T{0.75};
    scale_into<T>(to.data() + offset, from.data() + 1, count, 0.75, add);
    check(to == expected, "scale_into", offset, count);
  }

  const std::vector<T> values = draw<T>(offset + count, 1000, 0x1p100);  // Their squares overflow a float.
  double squares = 0;
  for (std::size_t i = offset; i < values.size(); ++i) squares += static_cast<double>(values[i]) * values[i];
  check(sum_of_squares(values.data() + offset, count) == squares, "sum_of_squares", offset, count);
}

void check_stream_into(std::size_t offset, std::size_t count) {
  const std::vector<float> from = draw<float>(count + 3, 100'000, 1.1);
  for (const float factor : {1.0F, 0.3F}) {
    std::vector<float> to(offset + count + 17, -7), expected = to;
    for (std::size_t i = 0; i < count; ++i) expected[offset + i] = from[i + 3] * factor;
    if (factor == 1) {
      stream_into(to.data() + offset, from.data() + 3, count * sizeof(float));
    } else {
      stream_into<true>(to.data() + offset, from.data() + 3, count * sizeof(float), factor);
    }
    check(to == expected, "stream_into", offset, count);
  }
}

}  // namespace

int main() {
#ifndef __OPTIMIZE__
  std::puts("This test must be built with optimisation.");  // The unexpected line fails it.
#endif
  for (std::size_t offset = 0; offset < 5; ++offset) {
    for (std::size_t count = 0; count < 70; ++count) {
      const std::size_t ranks = 1 + (offset + count) % 5;
      check_sum_into<float, float>(offset, count, ranks);
      check_sum_into<double, double>(offset, count, ranks);
      check_sum_into<std::int64_t, std::int64_t>(offset, count, ranks);
      check_sum_into<c10::BFloat16, float>(offset, count, ranks);
      check_scale_and_squares<float>(offset, count);
      check_scale_and_squares<double>(offset, count);
    }
  }
  const std::size_t threshold = streaming_bytes / sizeof(float);
  for (std::size_t offset = 0; offset < 17; ++offset) {
    for (const std::size_t count : {std::size_t{0}, threshold - 1, threshold, threshold + 21 + offset % 3})
      check_stream_into(offset, count);
  }
  std::printf("%d of %d cases are wrong\n", wrong, cases);
  return wrong == 0 ? 0 : 1;
}
