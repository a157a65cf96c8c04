// Cutting ranges and loaders into windows.
#include <range/v3/view/filter.hpp>
#include <range/v3/view/generate.hpp>
#include <range/v3/view/istream.hpp>
#include <range/v3/view/take.hpp>
#include <range/v3/view/take_exactly.hpp>
#include <sstream>

#include "support.hpp"

namespace windows {

auto unsized(const std::vector<double>& batches) {
  return batches | ranges::views::filter([](double) { return true; });
}

/// Steps once on each window, and returns their sizes.
std::vector<std::size_t> sizes_in(auto& trainer, auto&& windows) {
  std::vector<std::size_t> sizes;
  for (auto&& window : windows) {
    sizes.push_back(window.size());
    trainer.step(window, linear_loss);
  }
  return sizes;
}

using Sizes = std::vector<std::size_t>;

}  // namespace windows

TEST_SUITE("two ranks") {
  TEST_CASE("3 batches against 2: both end, and the last step has full weight") {
    const auto batches = by_rank<std::vector<double>>({1, 1, 6}, {3, 3});
    Probe<> sized, unsized;
    CHECK(traffic_of([&] { sized.trainer.fit(batches, linear_loss); }).collectives == 1 + 3);
    CHECK(traffic_of([&] { unsized.trainer.fit(windows::unsized(batches), linear_loss); }).collectives == 4 + 3);
    CHECK(sized.applied() == 2 + 2 + 6);
    CHECK(unsized.applied() == 2 + 2 + 6);
  }

  TEST_CASE("unsized ranges agree once a round, and the last round is padded") {
    Probe<ls::PostLocalSGD<4, 1>> probe;
    const std::vector<double> batches(by_rank(4, 1), 1.0);
    const auto sizes = windows::sizes_in(probe.trainer, probe.trainer.windows(windows::unsized(batches)));
    CHECK(sizes == by_rank<windows::Sizes>({1, 1, 1, 1, 0, 0}, {1, 0, 0, 0, 0, 0}));
    CHECK(probe.trainer.in_sync());
  }
}

TEST_CASE("nothing is read beyond the current window") {
  Probe<ls::Accumulate<3>> probe;
  int made = 0;
  auto endless = ranges::views::generate([&] { return 1.0 * ++made; });
  static_assert(ranges::view_<decltype(probe.trainer.windows(endless))>);
  CHECK(windows::sizes_in(probe.trainer, probe.trainer.windows(endless) | ranges::views::take(2)) ==
        windows::Sizes{3, 3});
  CHECK(made == 6);
  CHECK((*probe.trainer.windows(endless).begin())[0] == 7);

  std::istringstream stream("1 2 3 4");
  for (auto&& window : probe.trainer.windows(ranges::istream<double>(stream))) {
    CHECK(window[2] == 3);
    break;
  }
  double next = 0;
  stream >> next;
  CHECK(next == 4);
}

TEST_CASE("a view built on a generator, left early and begun again, neither repeats nor skips a batch") {
  namespace views = ranges::views;
  Probe<> probe;
  int made = 0;
  auto endless = views::generate([&] { return 1.0 * ++made; });
  const auto firsts = [&](auto view) {
    made = 0;
    std::vector<double> found(3);
    for (double& first : found) first = (*probe.trainer.windows(view).begin())[0];
    return found;
  };
  const auto twice = views::transform([](double x) { return 2 * x; });
  CHECK(firsts(endless | twice) == std::vector<double>{2, 4, 6});
  CHECK(firsts(endless | twice | twice | views::take(9)) == std::vector<double>{4, 8, 12});
  CHECK(firsts(endless | views::take_exactly(9)) == std::vector<double>{1, 2, 3});
  CHECK(firsts(views::generate_n([&] { return 1.0 * ++made; }, 9) | twice) == std::vector<double>{2, 4, 6});
}

TEST_CASE("an rvalue is owned, an lvalue is borrowed, and a second pass starts afresh") {
  Probe<ls::Accumulate<2>> probe;
  auto owned = probe.trainer.windows(std::vector<double>(3, 1.0));
  CHECK(owned.size() == 2);
  CHECK(windows::sizes_in(probe.trainer, owned) == windows::Sizes{2, 1});
  CHECK(windows::sizes_in(probe.trainer, owned) == windows::Sizes{2, 1});

  std::vector<std::unique_ptr<double>> uncopyable;
  uncopyable.push_back(std::make_unique<double>(5));
  const auto loss = [](Pair& pair, const std::unique_ptr<double>& x) { return pair->w * *x; };
  probe.trainer.fit(uncopyable, loss);
  probe.trainer.step(ls::Window{std::move(uncopyable[0]), std::make_unique<double>(7)}, loss);
  CHECK(probe.applied() == near(4 + 5 + 6));
}

TEST_CASE("a loader works by reference, by pointer and as a temporary") {
  Probe<ls::Accumulate<2>> probe;
  const auto make = [] {
    using Example = torch::data::TensorExample;
    auto data = torch::data::datasets::TensorDataset(torch::ones({5})).map(torch::data::transforms::Stack<Example>());
    return torch::data::make_data_loader(std::move(data), torch::data::DataLoaderOptions(2).workers(1));
  };
  const auto loss = [](Pair& pair, const torch::data::TensorExample& batch) {
    return ls::LossSum{(pair->w * batch.data).sum(), batch.data.size(0)};
  };
  const auto loader = make();
  CHECK(probe.trainer.fit(loader, loss).count == 5 * world().size());
  probe.trainer.fit(*loader, loss);
  probe.trainer.fit(make(), loss);
  CHECK(probe.trainer.steps() == 6);
  CHECK(probe.trainer.evaluate(loader, loss).loss.item<double>() == near(-6));
}
