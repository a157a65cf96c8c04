// The prefetcher's own stream, and the compat code that finds it.
#include <range/v3/view/generate_n.hpp>

#include "lockstep/compat/device_streams.hpp"
#include "unit/support.hpp"

TEST_CASE("prefetched batches are whole while the GPU is busy, though their source reuses its memory") {
  const at::Device device = world().device();
  REQUIRE(device.is_cuda());
  CHECK(ls::detail::pooled_stream_of(device) != ls::detail::current_stream_of(device));

  const Tensor reused = torch::empty({1 << 22}), busy = torch::ones({2048, 2048}, device);
  int made = 0;
  std::vector<Tensor> bounds;
  const auto make = [&] { return Tensor(reused.fill_(made++)); };
  for (const Tensor& batch : ls::prefetch(ranges::views::generate_n(make, 40), device)) {
    CHECK(batch.device() == device);
    const Tensor at_once = batch.min();
    for (int i = 0; i < 20; ++i) busy.mm(busy);
    bounds.push_back(torch::stack({at_once, batch.max()}));
  }
  CHECK(torch::stack(bounds).cpu().equal(torch::arange(40.0).unsqueeze(1).expand({40, 2})));
}
