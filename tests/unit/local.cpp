// LocalSGD, PostLocalSGD and DiLoCo.
#include "support.hpp"

TEST_SUITE("two ranks") {
  TEST_CASE("a rank that skips an update keeps the cadence, and local steps send nothing") {
    Probe<ls::LocalSGD<4>, ls::SkipNonFinite> probe;
    for (int step = 1; step <= 8; ++step) {
      ls::StepResult result;
      const double x = step == 2 && rank() == 1 ? NAN : 1;
      const auto collectives = traffic_of([&] { result = probe.trainer.step(x, linear_loss); }).collectives;
      CHECK(result.skipped == std::isnan(x));
      CHECK(result.averaged == (step % 4 == 0));
      CHECK(collectives == (step % 4 == 0 ? 2 : 0));
    }
    CHECK(probe.applied() == 7.5);
  }

  TEST_CASE("a layer that freezes in mid-round is averaged, and one that nobody updated is not") {
    Probe<ls::LocalSGD<4>> probe;
    for (int step = 1; step <= 8; ++step) {
      probe.pair->v.requires_grad_(step <= 2);
      if (step == 5) probe.pair->v.detach().add_(rank());
      probe.trainer.step(by_rank(1.0, 3.0), [](Pair& p, double x) { return (p->w + p->v) * x; });
      if (step == 4) CHECK(probe.pair->v.item<double>() == -4);
    }
    CHECK(probe.pair->v.item<double>() == -4 + rank());
  }

  TEST_CASE("synchronize averages now, and leaves the cadence alone") {
    Probe<ls::LocalSGD<3>> probe;
    probe.trainer.step(by_rank(1.0, 3.0), linear_loss);
    CHECK_FALSE(probe.trainer.in_sync());
    probe.trainer.synchronize();
    CHECK(probe.applied() == 2);
    CHECK_FALSE(probe.trainer.step(1.0, linear_loss).averaged);
    CHECK(probe.trainer.step(1.0, linear_loss).averaged);
  }

  TEST_CASE("post-local SGD is global through the warm-up, and averages from the step after it") {
    Probe<ls::PostLocalSGD<3, 2>> probe;
    for (int step = 1; step <= 7; ++step) {
      const ls::StepResult result = probe.trainer.step(by_rank(1.0, 3.0), linear_loss);
      CHECK(result.averaged == (step == 3 || step == 6));
      CHECK(result.ranks == (step <= 2 ? 2 : 1));
      CHECK(same_on_all_ranks(probe.pair->w) == (step <= 3 || step == 6));
    }
  }

  TEST_CASE("DiLoCo takes a Nesterov step along the averaged change") {
    Probe<ls::DiLoCo<2>> probe(world(), ls::DiLoCo<2>{.lr = 0.5, .momentum = 0.5});
    probe.trainer.fit(std::vector(2, by_rank(1.0, 3.0)), linear_loss);
    CHECK(probe.applied() == 0.5 * (4 + 0.5 * 4));
    probe.trainer.step(by_rank(1.0, 3.0), linear_loss);
    probe.trainer.synchronize();
    CHECK(probe.applied() == 3 + 0.5 * (2 + 0.5 * (0.5 * 4 + 2)));
  }
}
