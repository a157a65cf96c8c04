// The collectives that a step issues: their number, kind, size and order, as a c10d backend sees them.
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "late_backend.hpp"

namespace transport {

struct Veto {
  static constexpr ls::Hooks hooks{.before_update = true};
  static bool before_update(const ls::Step&) { return true; }
};

struct SecondShapeDiffers {
  static constexpr ls::Hooks hooks{.after_step = true};
  static void after_step(const ls::Step& step) {
    ls::Work first = step.all_ranks().all_reduce(torch::ones({6}), "both");
    step.all_ranks().all_reduce(torch::ones({2 + rank(), 3 - rank()}), "both").wait();
    first.wait();
  }
};

/// Its 64 KiB of weights are in one matrix.
template <class... Policies>
struct Run {
  explicit Run(ls::World& on, auto... settings) : trainer(on, layer, optimizer, settings...) {}

  static nn::Linear fresh_layer() {
    torch::manual_seed(1);
    return nn::Linear(nn::LinearOptions(128, 128).bias(false));
  }

  void step() {
    const Tensor x = torch::arange(2048.0F).square().mul(1 + rank() + trainer.steps()).sin().view({16, 128});
    trainer.step(ls::Window{x, x.cos()}, [](nn::Linear& l, const Tensor& rows) { return l(rows).square().mean(); });
  }

  nn::Linear layer = fresh_layer();
  torch::optim::SGD optimizer{layer->parameters(), 0.5};
  ls::Trainer<nn::Linear, ls::Accumulate<2>, Policies...> trainer;
};

/// Step after step must make these calls, and end with the weights that the job's own world gives.
template <class... Policies>
void check_calls(const std::vector<std::string>& by_step, auto... settings) {
  late::World on;
  Run<Policies...> recorded(on.world, settings...), real(world(), settings...);
  INFO(recorded.trainer.describe());
  for (const std::string& expected : by_step) {
    INFO("step ", real.trainer.steps() + 1);
    CHECK(on.calls_of([&] { recorded.step(); }) == expected);
    real.step();
  }
  recorded.trainer.synchronize();
  real.trainer.synchronize();
  CHECK(weights_of(recorded.layer).equal(weights_of(real.layer)));
}

/// Each weight fills most of a bucket.
struct Wide : nn::Module {
  Tensor first = register_parameter("first", torch::ones({4'000'000}));
  Tensor second = register_parameter("second", torch::ones({4'000'000}));
};

}  // namespace transport

TEST_SUITE("two ranks") {
  TEST_CASE("a global step issues exactly its collectives, and touches no buffer before it is joined") {
    using transport::check_calls, transport::Veto;
    const auto twice = [](const char* calls) { return std::vector<std::string>(2, calls); };
    check_calls<>(twice("all_reduce 64K"));
    check_calls<ls::SyncEveryBatch>(twice("all_reduce 64K, all_reduce 64K"));
    check_calls<ls::GlobalSAM, Veto>(twice("all_reduce 64K, all_reduce 64K, all_reduce"));
    check_calls<ls::Compress<torch::kBFloat16>>(twice("all_reduce 32K, all_reduce"));
    check_calls<ls::SAM, ls::Compress<torch::kFloat16>>(twice("all_reduce, all_reduce 32K, all_reduce"));
    check_calls<ls::Sharded>(twice("reduce_scatter 64K, all_reduce, all_gather 64K"));
    check_calls<ls::Sharded, ls::ClipNorm, Veto>(
        twice("reduce_scatter 64K, all_reduce, all_reduce, all_reduce, all_gather 64K"), ls::ClipNorm{1});
    // The counts go first. P and Q are each 128 x 4 floats.
    const char* const factors = "all_reduce, all_reduce 2K, all_reduce 2K";
    check_calls<ls::PowerSGD>({"all_reduce, all_reduce 64K", factors, factors}, ls::PowerSGD{.rank = 4, .warmup = 1});
  }

  TEST_CASE("a local step issues no collective, and an averaging exactly its own") {
    using transport::check_calls, transport::Veto;
    const char* const averaging = "all_reduce, all_reduce 64K";
    check_calls<ls::DiLoCo<2>>({"", averaging, "", averaging});
    check_calls<ls::PostLocalSGD<2, 1>, Veto>({"all_reduce 64K, all_reduce", averaging, "", averaging});
    check_calls<ls::HierarchicalSGD>({"all_reduce 64K", "", averaging, ""},
                                     ls::HierarchicalSGD{.levels = {{.period = 2, .group_size = 2}}, .warmup = 1});
    using Half = ls::Compress<torch::kBFloat16>;
    check_calls<ls::LocalSGD<2>, Half>({"", "all_reduce, all_reduce 32K", ""}, Half{.rounds = true});
    // The fragment is still in flight while the next step trains.
    using Streaming = ls::StreamingDiLoCo<3>;
    check_calls<Streaming>({"", "", "all_reduce 64K", "", "", "all_reduce 64K"}, Streaming{.fragments = 1, .delay = 2});
  }

  TEST_CASE("a full bucket leaves while the last backward still runs, also after a move there and back") {
    late::World on;
    auto wide = std::make_shared<transport::Wide>();
    torch::optim::SGD optimizer(wide->parameters(), 0.125);
    ls::Trainer<std::shared_ptr<transport::Wide>, ls::Accumulate<2>> trainer(on.world, wide, optimizer);
    double weight = 1;
    for (int step = 0; step < 2; ++step) {
      std::vector<std::size_t> sent_by_then;
      const auto loss = [&](std::shared_ptr<transport::Wide>& model, double x) {
        const Tensor inner = model->first * x;
        inner.register_hook([&](const Tensor&) { sent_by_then.push_back(on.backend->calls.size()); });
        return inner.dot(model->second);
      };
      on.calls_of([&] { trainer.step(ls::Window{1.0 + rank(), 3.0 + rank()}, loss); });
      CHECK(sent_by_then == std::vector<std::size_t>{0, 1});
      CHECK(on.backend->calls.size() == 2);
      weight -= 0.125 * 2.5 * weight;
      CHECK((wide->first.eq(weight) & wide->second.eq(weight)).all().item<bool>());
      wide->to(torch::kFloat64);
      wide->to(torch::kFloat32);
    }
  }

  TEST_CASE("over a backend that cannot tell collectives apart, each of a policy's is compared") {
    late::World on;
    Probe<transport::SecondShapeDiffers> probe(on.world);
    CHECK_ERROR(probe.trainer.step(1.0, linear_loss), "ranks disagree");
  }

  TEST_CASE("a World over the user's own backend trains, by the calls that NCCL gets, and notices a mismatch") {
    const SharedFolder folder;
    auto options = c10d::ProcessGroupGloo::Options::create();
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
    const auto store = c10::make_intrusive<c10d::FileStore>(folder.path / "store", 2);
    ls::World own(c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank(), 2, options), torch::kCPU);
    Probe<ls::Sharded> probe(own);
    probe.trainer.step(by_rank(1.0, 3.0), [](Pair& p, double x) { return (p->w + 2 * p->v) * x; });
    CHECK(weights_of(probe.pair).equal(torch::tensor({-2.0, -4.0}, torch::kFloat64)));
    CHECK_ERROR(rank() == 0 ? own.barrier() : void(own.sum(1)), "ranks disagree");
    CHECK_ERROR(own.barrier(), "the world has failed");
  }
}
