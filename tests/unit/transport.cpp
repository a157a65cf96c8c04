// Steps over transports that record, that complete late, and that the user made.
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "lockstep/comm/job.hpp"
#include "support.hpp"

namespace transport {

using ls::detail::Collective;

/// Passes collectives on to the real world, but only when they are joined, as a GPU's stream might. Until then their
/// tensors hold rubbish, which spoils the result of whoever reads one early; a write to one is noticed too.
class Late final : public ls::detail::Transport {
 public:
  explicit Late(std::vector<std::string>& record) : record_(record) {}

  std::unique_ptr<ls::detail::Pending> submit(const Collective& collective) override {
    const std::array kinds{"all_reduce ", "reduce_scatter ", "all_gather "};
    record_.push_back(kinds.at(static_cast<std::size_t>(collective.kind)) + std::string(collective.label.what));
    return std::make_unique<Held>(collective);
  }

  bool overlaps() const override { return true; }

 private:
  struct Held final : ls::detail::Pending {
    explicit Held(const Collective& given)
        : collective(given), bounds(given.bounds.vec()), contents(given.flat.clone()) {
      collective.bounds = bounds;
      ls::detail::as_bytes(collective.flat).fill_(255);
    }

    void join() override {
      CHECK(ls::detail::as_bytes(collective.flat).eq(255).all().item<bool>());
      collective.flat.copy_(contents);
      job_of(world()).world().submit(collective).wait();
    }

    bool completed() override { return false; }

    Collective collective;
    std::vector<std::int64_t> bounds;
    Tensor contents;
  };

  std::vector<std::string>& record_;
};

struct LateWorld {
  LateWorld() { job_of(late).adopt(std::make_unique<Late>(record)); }
  struct Stub : c10d::Backend {
    Stub() : Backend(::rank(), world().size()) {}
    const std::string getBackendName() const override { return "late"; }
  };
  std::vector<std::string> record;
  ls::World late{c10::make_intrusive<Stub>()};
};

struct Veto {
  static constexpr ls::Hooks hooks{.before_update = true};
  static bool before_update(const ls::Step&) { return true; }
};

/// What each step sends must be what its plan lists beyond the rank itself, in that order.
template <class... Policies>
void check_plan_is_issued(auto... settings) {
  using ls::detail::Op, ls::detail::Scope;
  const std::map<Op, std::string> purposes{{Op::probe, "the first sweep's gradient reduction"},
                                           {Op::sweep, "the gradient reduction"},
                                           {Op::sweep_each, "the gradient reduction"},
                                           {Op::measure, "the gradient's norm"},
                                           {Op::vote, "the vote on the update"},
                                           {Op::hand_out, "the exchange of updated shares"},
                                           {Op::average, "the averaging of weights"}};
  LateWorld on;
  Probe<Policies...> probe(on.late, settings...);
  Probe<Policies...> real(world(), settings...);
  for (int step = 1; step <= 4; ++step) {
    on.record.clear();
    const double x = rank() + step;
    const ls::StepResult result = probe.trainer.step(x, linear_loss);
    real.trainer.step(x, linear_loss);

    std::vector<std::string> planned, issued;
    for (const auto& entry : probe.trainer.plan) {
      const ls::detail::Regime regime{.warmup = result.ranks > 1, .round_end = result.averaged};
      const bool shared = entry.scope == Scope::world || (entry.scope == Scope::sharing && result.ranks > 1);
      if (shared && regime.runs(entry.when)) planned.push_back(purposes.at(entry.op));
    }
    for (const std::string& line : on.record) issued.push_back(line.substr(line.find(' ') + 1));
    issued.erase(std::unique(issued.begin(), issued.end()), issued.end());
    CHECK(issued == planned);
  }
  CHECK(probe.applied() == real.applied());
}

struct Wide : nn::Module {
  Tensor first = register_parameter("first", torch::ones({4'000'000}));
  Tensor second = register_parameter("second", torch::ones({4'000'000}));
};

}  // namespace transport

TEST_SUITE("two ranks") {
  TEST_CASE("a step issues its plan's collectives, and touches no buffer before it is joined") {
    transport::check_plan_is_issued<>();
    transport::check_plan_is_issued<ls::SAM, ls::Compress<torch::kFloat16>>();
    transport::check_plan_is_issued<ls::GlobalSAM, ls::Sharded, ls::SyncEveryBatch, ls::ClipNorm, transport::Veto>(
        ls::ClipNorm{1});
    transport::check_plan_is_issued<ls::PostLocalSGD<2, 1>, transport::Veto>();
    transport::check_plan_is_issued<ls::DiLoCo<3>>();
  }

  TEST_CASE("a full bucket leaves while backward still runs, and only in the last pass") {
    transport::LateWorld on;
    auto wide = std::make_shared<transport::Wide>();
    torch::optim::SGD optimizer(wide->parameters(), 1.0);
    ls::Trainer<std::shared_ptr<transport::Wide>, ls::Accumulate<2>> trainer(on.late, wide, optimizer);
    on.record.clear();
    std::vector<std::size_t> sent_by_then;
    trainer.step(ls::Window{1.0 + rank(), 3.0 + rank()}, [&](auto& m, double x) {
      const Tensor inner = m->first * x;
      inner.register_hook([&](const Tensor&) { sent_by_then.push_back(on.record.size()); });
      return (inner * m->second).sum();
    });
    CHECK(sent_by_then == std::vector<std::size_t>{0, 1});
    CHECK(on.record.size() == 2);
    CHECK(weights_of(wide).eq(1 - 2.5).all().item<bool>());
  }

  TEST_CASE("a World over the user's own backend trains, by the calls that NCCL gets, and notices a mismatch") {
    auto options = c10d::ProcessGroupGloo::Options::create();
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
    const auto store = c10::make_intrusive<c10d::PrefixStore>("own", job_of(world()).monitor().store());
    const auto gloo = c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank(), 2, options);
    ls::World own(gloo, torch::kCPU);
    Probe<ls::Sharded> probe(own);
    probe.trainer.step(by_rank(1.0, 3.0), [](Pair& p, double x) { return (p->w + 2 * p->v) * x; });
    CHECK(weights_of(probe.pair).equal(torch::tensor({-2.0, -4.0}, torch::kFloat64)));
    CHECK_ERROR(rank() == 0 ? own.barrier() : void(own.sum(1)), "ranks disagree");
    CHECK_ERROR(own.barrier(), "the world has failed");
  }
}
