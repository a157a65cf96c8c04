// The policies under which ranks step apart.
#include "support.hpp"

TEST_CASE("any level that spans the world leaves the ranks in sync, unless a smaller one takes its turn") {
  const std::int64_t ranks = world().size();
  Probe<ls::HierarchicalSGD> probe(world(), ls::HierarchicalSGD{.levels = {{2, ranks}, {3, 1}, {8, ranks}}});
  for (int index = 0; index <= 8; ++index) {
    probe.trainer.step(rank() + 1.0, linear_loss);
    const bool equal = index == 0 || index == 2 || index == 4 || index == 8 || (ranks == 1 && index % 3 == 0);
    CHECK_MESSAGE(probe.trainer.in_sync() == equal, "after step ", index);
    if (equal) CHECK(probe.applied() == near((index + 1) * (static_cast<double>(ranks) + 1) / 2));
  }
}

TEST_CASE("buffers that an idle rank got from its group do not replace that group's later ones") {
  const std::int64_t ranks = world().size();
  Pair pair;
  const Tensor batches_seen = pair->register_buffer("batches_seen", torch::zeros({}));
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  const ls::HierarchicalSGD sync{.levels = {{2, 2 - ranks % 2}, {4, ranks}}};
  ls::Trainer<Pair, ls::HierarchicalSGD> trainer(world(), pair, optimizer, sync);
  trainer.fit(std::vector(rank() == 0 && ranks > 1 ? 0 : 5, 1.0), [&](Pair& p, double x) {
    batches_seen.add_(1);
    return p->w * x;
  });
  CHECK(batches_seen.item<double>() == 5);
}

TEST_CASE("StreamingDiLoCo starts anew from another policy's checkpoint, whatever it had in flight") {
  const SharedFolder folder;
  Probe<> plain;
  plain.trainer.step(100.0, linear_loss);
  plain.trainer.save(folder.path);

  const ls::StreamingDiLoCo<3> sync{.fragments = 1, .delay = 2, .mix = 0, .lr = 1, .momentum = 0};
  Probe<ls::StreamingDiLoCo<3>> probe(world(), sync);
  probe.trainer.fit(std::vector(3, 7.0), linear_loss);
  probe.trainer.load(folder.path);
  probe.trainer.policy<ls::StreamingDiLoCo<3>>().lr = 0.5;
  probe.trainer.fit(std::vector(4, 1.0), linear_loss);
  CHECK(probe.applied() == near(100 + 0.5 * 2));  // Step 5 merges the change of steps 2 and 3.
}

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
      if (step == 6) probe.pair->v.detach().add_(rank());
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
