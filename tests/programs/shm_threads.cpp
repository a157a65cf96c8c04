// The shared-memory protocol with threads for ranks, where ThreadSanitizer can follow it.
//
// The sanitizer goes by address, so it sees the barrier and all staged data, which the threads reach through one
// mapping. A peer's buffer is mapped a second time; for those, the sums are the check.
#include <atomic>
#include <cstdio>
#include <random>
#include <thread>

#include "lockstep/comm/shm/exchange.hpp"
#include "lockstep/support/kernels.hpp"

namespace {

using namespace lockstep::detail;

constexpr int ranks = 3;
constexpr std::size_t most = 3 * Exchange::staging_bytes / sizeof(float);

struct Strict final : Exchange::Observer {
  void mismatched() override { fail({"mismatched"}); }
  void lost(int rank) override { fail({"lost rank ", rank}); }
  void waiting() override {}
};

/// Returns how many values were wrong. All ranks draw the same requests.
long run_rank(const std::shared_ptr<Segment>& control, int rank) {
  Exchange exchange(control, rank, ranks, /*spin=*/rank == 0);
  Strict observer;
  const Segment shared(most * sizeof(float));
  std::vector<float> own(most);
  std::mt19937 random(1);
  long wrong = 0;
  for (std::uint64_t round = 0; round < 300; ++round) {
    const std::size_t count = random() % (round % 10 == 0 ? most : 200);
    const auto kind = random() % 3;
    const bool in_segment = (random() % 8 >> rank & 1U) != 0;
    std::vector<std::int64_t> bounds{0, static_cast<std::int64_t>(random() % (count + 1)),
                                     static_cast<std::int64_t>(random() % (count + 1)),
                                     static_cast<std::int64_t>(count)};
    std::sort(bounds.begin(), bounds.end());

    float* const data = in_segment ? reinterpret_cast<float*>(shared.data()) : own.data();
    const auto value = [&](int of, std::size_t i) { return static_cast<float>((i + round) % 1000 * (of + 1)); };
    for (std::size_t i = 0; i < count; ++i) data[i] = value(rank, i);
    exchange.run({.signature = round,
                  .data = reinterpret_cast<char*>(data),
                  .count = count,
                  .element_bytes = sizeof(float),
                  .segment = in_segment ? &shared : nullptr,
                  .sum = kind == 2 ? nullptr : sum_into<float>,
                  .bounds = kind == 0 ? std::span<const std::int64_t>() : bounds},
                 observer);
    for (int owner = 0; owner < ranks; ++owner) {
      if (kind == 1 && owner != rank) continue;
      for (auto i = bounds[owner]; i < bounds[owner + 1]; ++i)
        wrong += data[i] != (kind == 2 ? value(owner, i) : 6 * value(0, i));
    }
  }
  return wrong;
}

}  // namespace

int main() {
  const auto control = std::make_shared<Segment>(Exchange::control_bytes(ranks));
  Segment presence(control->address());
  for (int rank = 0; rank < ranks; ++rank) presence.mark(rank);
  std::atomic<long> wrong = 0;
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back([&, rank] { wrong += run_rank(control, rank); });
  for (std::thread& thread : threads) thread.join();
  std::printf("%ld wrong values\n", wrong.load());
  return wrong == 0 ? 0 : 1;
}
