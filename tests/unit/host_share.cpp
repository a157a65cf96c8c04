// What a step costs beyond the model: ATen calls, which are launches on a GPU, and copies.
#include "../../examples/benchmarks/gpu/aten_calls.hpp"
#include "support.hpp"

namespace host_share_tests {

TEST_CASE("a step's own ATen calls do not grow with the number of tensors") {
  bench::for_each_mix(world(), [](const std::string& name, const auto& count) {
    const double few = count(3);
    CHECK_MESSAGE(few > 0, name);
    CHECK_MESSAGE(count(24) == few, name);
  });
}

TEST_CASE("channels-last weights are updated in place") {
  const auto trained = [](at::MemoryFormat format, int batches) {
    torch::manual_seed(0);
    nn::Conv2d net(nn::Conv2dOptions(3, 4, 2).bias(false));
    net->weight.set_data(net->weight.detach().to(torch::kFloat64).contiguous(format));
    const Tensor before = net->weight.detach();
    torch::optim::AdamW optimizer(net->parameters(), 0.1);
    using Accumulate = ls::Accumulate<ls::dynamic>;
    ls::Trainer<nn::Conv2d, Accumulate> trainer(world(), net, optimizer, Accumulate{batches});
    const ls::Window window{torch::randn({1, 3, 2, 2}, torch::kFloat64) + rank()};
    const auto loss = [](nn::Conv2d& n, const Tensor& x) { return n(x).square().sum(); };
    trainer.step(window, loss);
    trainer.step(window, loss);
    // The kernel's state has the order of the tensor that it changes, which would show a dense copy.
    const auto& state = static_cast<torch::optim::AdamWParamState&>(*optimizer.state().begin()->second);
    CHECK(state.exp_avg().strides() == before.strides());
    CHECK(net->weight.is_set_to(before));
    return weights_of(net);
  };
  for (const int batches : {1, 2})
    CHECK(distance(trained(at::MemoryFormat::ChannelsLast, batches), trained(at::MemoryFormat::Contiguous, batches)) <
          1e-12);
}

TEST_CASE("one rank with one batch a step holds no second gradient") {
  ls::World alone = ls::World::single();
  nn::Sequential net = mlp(torch::kFloat32);
  const Tensor weight = net->parameters()[0];
  torch::optim::AdamW optimizer(net->parameters(), 0.1);
  ls::Trainer<nn::Sequential, ls::ClipNorm> trainer(alone, net, optimizer, ls::ClipNorm{0.1});

  // The gradient that the optimizer gets is the memory that autograd made, and is gone before the next forward.
  const void* made = nullptr;
  c10::weak_intrusive_ptr<c10::StorageImpl> last{c10::intrusive_ptr<c10::StorageImpl>()};
  const auto loss = [&](nn::Sequential&, const Tensor& x) {
    CHECK(last.expired());
    return ls::LossSum{(weight * x).sum(), 3};
  };
  weight.register_hook([&](const Tensor& gradient) { made = gradient.const_data_ptr(); });
  for (int i = 0; i < 3; ++i) {
    trainer.step(torch::ones_like(weight), loss);
    CHECK(weight.grad().const_data_ptr() == made);
    last = weight.grad().storage().getWeakStorageImpl();
  }
}

}  // namespace host_share_tests
