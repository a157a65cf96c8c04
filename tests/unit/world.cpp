// World's helpers.
#include "lockstep/gradients/trailer.hpp"
#include "support.hpp"

TEST_CASE("sums and means, of numbers and of tensors of any layout") {
  const int size = world().size();
  const int total = size * (size - 1) / 2;
  CHECK(world().sum(rank()) == total);
  CHECK(world().sum((std::int64_t{1} << 55) + 1) == size * ((std::int64_t{1} << 55) + 1));
  CHECK(world().mean(rank() + 0.5) == near(size / 2.0));
  CHECK(world().any(rank() == size - 1));
  CHECK_FALSE(world().any(false));

  // Long enough for several chunks, and of no convenient length.
  const Tensor ramp = torch::arange(3 * 50'021, torch::kFloat32).view({3, -1}).t();
  CHECK(world().sum(ramp + rank()).equal(ramp * size + total));
  CHECK(world().sum(torch::ones({2}, torch::kBool)).equal(torch::full({2}, size, torch::kInt64)));
  CHECK(world().mean(torch::full({}, 3, torch::kBFloat16)).equal(torch::full({}, 3, torch::kBFloat16)));
  CHECK(world().sum(torch::empty({0, 2})).sizes() == torch::IntArrayRef{0, 2});
  CHECK(same_on_all_ranks(world().sum(torch::rand({1001}) * (1 + rank()))));
}

TEST_CASE("gather and broadcast") {
  const auto tensors = world().gather(torch::full({rank(), 2}, rank(), torch::kInt16));
  const auto names = world().gather(std::string(rank(), '\n'));
  const auto numbers = world().gather(rank() + 0.5F);
  for (int r = 0; r < world().size(); ++r) {
    CHECK(tensors.at(r).equal(torch::full({r, 2}, r, torch::kInt16)));
    CHECK(names.at(r) == std::string(r, '\n'));
    CHECK(numbers.at(r) == r + 0.5F);
  }

  const int last = world().size() - 1;
  const Tensor strided = (torch::arange(200'000.0).view({2, -1}) + rank()).t();
  world().broadcast(strided, last);
  CHECK(strided.equal(torch::arange(200'000.0).view({2, -1}).t() + last));
  CHECK(world().broadcast((torch::arange(4) + rank()).expand({2, 4}), last)[1].equal(torch::arange(4) + last));
  CHECK(world().broadcast(rank(), last) == last);
  CHECK(world().broadcast(std::string(rank(), 'x'), last) == std::string(last, 'x'));
  CHECK_ERROR(world().broadcast(strided, last + 1), "in a world of");
}

TEST_CASE("traffic counts collectives and their payload") {
  const ls::Traffic traffic = traffic_of([] { world().sum(torch::ones({10})); });
  CHECK(traffic.collectives == (world().size() > 1 ? 1 : 0));
  CHECK(traffic.bytes == (world().size() > 1 ? 40 : 0));
}

TEST_CASE("the trailer is exact for whole numbers, and carries infinity") {
  ls::detail::Trailer trailer;
  const std::vector<double> numbers{0, -123456789012.0, 1e-20, 0x1p47 + 1, INFINITY};
  std::vector<double> sums = numbers;
  for (double& sum : sums) trailer.number(sum);
  const Tensor cells = torch::zeros({trailer.size()}, torch::kFloat32);
  trailer.copy_to(cells, 0);
  trailer.copy_from(cells * 32, 0);
  trailer.deliver();
  for (std::size_t i = 0; i < numbers.size(); ++i)
    CHECK(sums[i] == (numbers[i] == 1e-20 ? 32 * double{1e-20F} : 32 * numbers[i]));
}

TEST_CASE("a sum is no view, so it can be a gradient") {
  const Tensor ones = torch::ones({2, 3});
  for (const Tensor& sum :
       {world().sum(ones), world().mean(ones), world().all_reduce(ones), world().all_gather(ones).rows})
    CHECK_FALSE(sum.is_view());
}
