// Group and Work. What ends a job is in programs/faults.cpp.
#include <thread>

#include "lockstep/comm/shm/transport.hpp"
#include "support.hpp"

namespace groups {

/// The ranks that are congruent to this one, highest first.
std::vector<int> strided(int stride) {
  std::vector<int> ranks;
  for (int r = world().size() - 1; r >= 0; --r) {
    if (r % stride == rank() % stride) ranks.push_back(r);
  }
  return ranks;
}

std::vector<ls::Group> several() {
  const int block = rank() / 2 * 2;
  const std::vector<int> neighbours = block + 1 < world().size() ? std::vector{block, block + 1} : std::vector{block};
  return {world().group(), world().group(strided(2)), world().group(neighbours), world().group({rank()})};
}

/// Whole numbers, so that every sum is exact.
Tensor ramp(std::int64_t count, int world_rank) {
  return (torch::arange(count, torch::kFloat64) % 1000 * (world_rank + 1)).to(world().device());
}

Tensor sum_of_ramps(const ls::Group& group, std::int64_t count) {
  Tensor sum = torch::zeros_like(ramp(count, 0));
  for (int member = 0; member < group.size(); ++member) sum += ramp(count, group.world_rank(member));
  return sum;
}

}  // namespace groups

TEST_CASE("a group is any set of ranks, numbered in the world's order") {
  const ls::Group group = world().group(groups::strided(2));
  CHECK(group.size() == (world().size() + 1 - rank() % 2) / 2);
  CHECK(group.rank() == rank() / 2);
  CHECK(group.world_rank(0) == rank() % 2);
  CHECK_ERROR(group.world_rank(group.size()), "in a group of");
  CHECK_ERROR(world().group({rank(), rank()}), "twice");
  CHECK_ERROR(world().group({rank(), world().size()}), "in a world of");
  CHECK_ERROR(world().group(std::vector<int>{}), "only its members may");
}

TEST_CASE("a group's collectives, with equal, unequal and empty parts") {
  using groups::ramp;
  for (const ls::Group& group : groups::several()) {
    const std::int64_t count = 50'004;  // Several chunks of shared memory, and a multiple of 1 to 4.
    const Tensor sum = groups::sum_of_ramps(group, count);
    const Tensor matrix = ramp(count, rank()).view({2, -1}).requires_grad_();
    group.all_reduce(matrix, "a matrix").wait();
    CHECK(matrix.view(-1).equal(sum));

    std::vector<std::int64_t> bounds{0};
    for (int member = 1; member < group.size(); ++member) bounds.push_back((member - 1) * 7'001);
    bounds.push_back(count);
    const Tensor parts = ramp(count, rank());
    group.reduce_scatter(parts, bounds, "unequal parts").wait();
    group.all_gather(parts, bounds, "unequal parts").wait();
    CHECK(parts.equal(sum));

    const Tensor whole = ramp(3 * group.size(), rank()).to(torch::kInt32);
    group.reduce_scatter(whole, "equal parts").wait();
    group.all_gather(whole, "equal parts").wait();
    CHECK(whole.equal(groups::sum_of_ramps(group, whole.numel()).to(torch::kInt32)));

    const Tensor shorts = ramp(6, rank()).to(torch::kInt16).view({3, 2});
    group.broadcast(shorts, group.size() - 1, "a rare type").wait();
    CHECK(shorts.view(-1).equal(ramp(6, group.world_rank(group.size() - 1)).to(torch::kInt16)));
    group.all_reduce(ramp(0, 0), "nothing").wait();
  }
}

TEST_CASE("a group's exchange involves two members only") {
  using groups::ramp;
  for (const ls::Group& group : groups::several()) {
    for (int round = 0; round < group.size(); ++round) {
      // Over the rounds this meets every member once, this one too. Member 0 sends nothing.
      const int peer = (round + group.size() - group.rank()) % group.size();
      const Tensor sent = ramp(group.rank() * 40'000, rank());
      const Tensor received = torch::zeros_like(ramp(peer * 40'000, 0));
      group.exchange(sent, received, peer, "unequal messages").wait();
      CHECK(received.equal(ramp(peer * 40'000, group.world_rank(peer))));
      CHECK(sent.equal(ramp(group.rank() * 40'000, rank())));

      const Tensor swapped = ramp(10, rank());
      const auto traffic = traffic_of([&] { group.exchange(swapped, swapped, peer, "a swap in place").wait(); });
      CHECK(swapped.equal(ramp(10, group.world_rank(peer))));
      if (world().backend() == "nccl") continue;  // Its comparisons of labels count too.
      CHECK(traffic.collectives == (peer == group.rank() ? 0 : 1));
      CHECK(traffic.bytes == traffic.collectives * 80);
    }
  }
}

TEST_CASE("a group's Works may be waited for in any order, twice or never") {
  const ls::Group group = world().group();
  std::vector<Tensor> tensors;
  std::vector<ls::Work> works;
  for (int i = 0; i < 5; ++i) {
    tensors.push_back(groups::ramp(1000 + i, rank()));
    works.push_back(group.all_reduce(tensors.back(), std::string("a purpose that does not last").c_str()));
  }
  static_cast<void>(group.all_reduce(groups::ramp(100'000, rank()), "dropped with its tensor"));
  CHECK(world().sum(1) == world().size());
  for (int i = 0; i < 10; ++i) ls::Work(works[(i + rank()) % 5]).wait();
  for (const Tensor& tensor : tensors) CHECK(tensor.equal(groups::sum_of_ramps(group, tensor.numel())));
  ls::Work().wait();
}

TEST_CASE("a group's Work goes on in the background, and lets go of its memory when it is finished") {
  Tensor tensor = groups::ramp(1000, rank()).cpu();
  const Tensor sum = groups::sum_of_ramps(world().group(), 1000).cpu();
  const auto eventually = [](const std::function<bool()>& holds) {
    for (int tries = 0; tries < 3000 && !holds(); ++tries) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return holds();
  };
  ls::Work work = world().group().all_reduce(tensor, "left in flight");
  world().barrier();
  CHECK(eventually([&] { return tensor.equal(sum); }));
  work.wait();
  CHECK(eventually([&] { return tensor.storage().use_count() == 1; }));
}

namespace groups {

/// Every collective that works in place, for a tensor with an element for each rank.
std::vector<std::function<void(const Tensor&)>> in_place() {
  const ls::Group all = world().group();
  return {[all](const Tensor& x) { all.all_reduce(x, "a test").wait(); },
          [all](const Tensor& x) { all.reduce_scatter(x, "a test").wait(); },
          [all](const Tensor& x) { all.all_gather(x, "a test").wait(); },
          [all](const Tensor& x) { all.all_to_all(x, "a test").wait(); },
          [all](const Tensor& x) { all.broadcast(x, 0, "a test").wait(); },
          [all](const Tensor& x) { all.exchange(x, x, all.size() - 1 - all.rank(), "a test").wait(); },
          [](const Tensor& x) { world().broadcast(x); },
          [](const Tensor& x) { world().broadcast(x.expand({2, -1})); }};
}

}  // namespace groups

TEST_CASE("a collective in place makes a graph that has saved its tensor an error") {
  for (const auto& collective : groups::in_place()) {
    const Tensor saved = groups::ramp(world().size(), rank());
    const Tensor product = (saved * torch::ones_like(saved).requires_grad_()).sum();
    collective(saved);
    CHECK_THROWS_WITH(product.backward(), doctest::Contains("modified by an inplace operation"));
  }
}

TEST_CASE("a collective in place takes an inference tensor outside its mode") {
  for (const auto& collective : groups::in_place()) {
    const Tensor plain = groups::ramp(world().size(), rank());
    const Tensor inferred = [&] {
      const c10::InferenceMode mode;
      return plain.clone();
    }();
    collective(plain);
    collective(inferred);
    CHECK(inferred[rank()].equal(plain[rank()]));
  }
}

TEST_CASE("a group refuses bad arguments, and collectives inside a loss") {
  const ls::Group group = world().group();
  const Tensor six = torch::ones({6});
  CHECK_ERROR(group.all_reduce(six.view({2, 3}).t(), "").wait(), "needs a contiguous tensor");
  CHECK_ERROR(group.all_reduce(Tensor(), "").wait(), "needs a defined, dense tensor");
  CHECK_ERROR(group.all_reduce(six.to(torch::kBool), "").wait(), "but got Bool[6]");
  CHECK_ERROR(group.all_gather(six, {0, 7}, "").wait(), "bounds that rise from 0");
  CHECK_ERROR(group.broadcast(six, -1, "").wait(), "names member -1");
  CHECK_ERROR(group.exchange(six, torch::ones({5}), group.rank(), "").wait(), "sends Float[6] into Float[5]");
  if (group.size() > 1) CHECK_ERROR(group.reduce_scatter(torch::ones({7}), "").wait(), "equal parts");

  ls::World alone = ls::World::single();
  Probe<> probe(alone);
  const auto loss = [&](Pair& pair, double x) {
    alone.group().all_reduce(six, "").wait();
    return pair->w * x;
  };
  CHECK_ERROR(probe.trainer.step(1.0, loss), "group.all_reduce() was called inside a loss");
}

TEST_CASE("a group holds no descriptor for shared memory that its owner has freed") {
  const auto descriptors = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); };
  const auto before = descriptors();
  {
    std::vector<Tensor> shared;
    for (int i = 0; i < 20; ++i) {
      shared.push_back(ls::detail::shared_zeros(8, torch::kFloat32).add_(i));
      world().group().all_reduce(shared.back(), "shared memory").wait();
      CHECK(shared.back().eq(i * world().size()).all().item<bool>());
    }
  }
  world().barrier();
  CHECK(descriptors() <= before + 2);  // Each of Gloo's two threads may still hold its last tensor.
}

TEST_CASE("all_to_all transposes the members' parts, and 8-bit integers add up") {
  const ls::Group group = world().group();
  const std::int64_t ranks = world().size();
  for (const std::int64_t part : {0, 3, 70'001}) {
    const Tensor sent = torch::arange(ranks * ranks * part, torch::kInt).view({ranks, ranks, part});
    const Tensor own = sent[rank()].clone();
    group.all_to_all(own, "parts").wait();
    CHECK(own.equal(sent.select(1, rank())));
  }
  if (ranks > 1) CHECK_ERROR(group.all_to_all(torch::ones(ranks + 1), "parts").wait(), "equal parts");

  for (const torch::Dtype type : {torch::kInt8, torch::kUInt8}) {
    const Tensor code = torch::arange(100 * ranks) % 11 - (type == torch::kInt8 ? 5 : 0);
    const Tensor summed = (code + rank()).to(type), scattered = summed.clone();
    group.all_reduce(summed, "codes").wait();
    group.reduce_scatter(scattered, "codes").wait();
    CHECK(summed.equal((ranks * code + ranks * (ranks - 1) / 2).to(type)));
    CHECK(scattered.view({ranks, -1})[rank()].equal(summed.view({ranks, -1})[rank()]));
  }
}

namespace group_tests {

struct Counting {
  static constexpr ls::Hooks hooks{.after_step = true};
  void after_step(const ls::Step& step) { own = step.own_count(); }
  double own = 0;
};

}  // namespace group_tests

TEST_CASE("a policy sees this rank's own count") {
  Probe<group_tests::Counting> probe;
  probe.trainer.step(std::vector<double>(2 + rank()), token_loss);
  CHECK(probe.trainer.policy<group_tests::Counting>().own == 2 + rank());
}
